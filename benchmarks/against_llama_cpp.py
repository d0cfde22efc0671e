"""jaxinfer and a natively built llama.cpp on one GGUF, in turns, each in a process of its own."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from jaxinfer.machine import cpu_name, usable_cores

Figures = dict[str, Any]


def last_json_line(*command: object) -> Figures:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def run_ours(model: Path, work: Figures) -> Figures:
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in work.items() if k != "threads"]
    flags += ["--repeat=1", "--json", f"--set=engine.threads={work['threads']}"]
    return last_json_line(sys.executable, "-m", "jaxinfer", "bench", model, *flags)


def run_peer(python: Path, model: Path, work: Figures) -> Figures:
    """The better of flash attention on and off, for each figure."""
    script = Path(__file__).with_name("llama_cpp_peer.py")
    on, off = (
        last_json_line(python, script, model, json.dumps(work | {"flash_attention": flash}))
        for flash in (True, False)
    )
    return {key: max(on[key], off[key]) for key in on}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    sizes = {"prompt_tokens": 512, "tokens": 128, "depth": 1, "requests": 1}
    sizes["threads"] = usable_cores()
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    arguments = parser.parse_args()
    model, work = arguments.model.absolute(), {name: getattr(arguments, name) for name in sizes}

    ours, peer = [], []
    for _ in range(arguments.rounds):
        ours.append(run_ours(model, work))
        peer.append(run_peer(arguments.peer_python, model, work))

    print(f"{model.name} on {cpu_name()}: {work}\n{ours[0]['kernels']}\n{peer[0]['build']}\n")
    print(f"{'tokens/s':<10}{'jaxinfer':>10}{'llama.cpp':>11}{'ratio':>8}  each round's")
    for phase in ("prefill", "decode"):
        a, b = ([run[f"{phase}_tokens_per_s"] for run in runs] for runs in (ours, peer))
        rounds = " ".join(f"{x / y:.2f}" for x, y in zip(a, b, strict=True))
        x, y = statistics.median(a), statistics.median(b)
        print(f"{phase:<10}{x:>10.1f}{y:>11.1f}{x / y:>8.2f}  {rounds}")
    print(f"\ndecode reads {statistics.median(run['decode_gb_per_s'] for run in ours):.1f} GB/s")
    peak = max(run["peak_memory_bytes"] for run in ours)
    allowed = 1.3 * model.stat().st_size + ours[0]["kv_bytes"] + 600e6
    print(f"peak memory {peak / 1e6:.0f} MB; 1.3 x GGUF + KV + 600 MB is {allowed / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
