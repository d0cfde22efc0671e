"""`jaxinfer batch` against llama.cpp: short rows with a shared system prompt and a small schema."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.cpu.models import smollm_gguf
from benchmarks.cpu.worker import Figures, Worker, ratio_by_round, with_range
from jaxinfer.platform.machine import cpu_name, usable_cores

_SYSTEM = (
    "You label the reviews of an online shop. Read the review, and answer with one JSON object. "
    'Its "sentiment" is positive, negative or mixed. Its "topic" is what the review is mostly '
    'about: price, quality, delivery or service. Its "refund" is true only if the customer asks '
    "for their money back. Judge only by what the review says, and write nothing else."
)
_FIELDS = {
    "sentiment": {"enum": ["positive", "negative", "mixed"]},
    "topic": {"enum": ["price", "quality", "delivery", "service"]},
    "refund": {"type": "boolean"},
}
_SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": [*_FIELDS],
    "additionalProperties": False,
}
_THINGS = [
    "kettle",
    "lamp",
    "backpack",
    "keyboard",
    "blanket",
    "charger",
    "umbrella",
    "teapot",
    "jacket",
    "speaker",
]
_REMARKS = [
    "works just as described",
    "broke after two days",
    "came a week late",
    "costs far too much",
    "was a real bargain",
    "arrived in a crushed box",
    "feels solid and well made",
    "was replaced without a fuss",
]
_ENDINGS = [
    "I want my money back.",
    "I would buy it again.",
    "Nobody answers my emails.",
    "Thanks!",
]
_TRIAL_ROWS = 64


def write_rows(path: Path, count: int) -> Path:
    """Each begins with a number of its own, so that rows share only the system prompt."""
    luck = random.Random(0)
    with path.open("w") as file:
        for number in luck.sample(range(10**5), count):
            thing, remark, ending = map(luck.choice, (_THINGS, _REMARKS, _ENDINGS))
            review = f"{number:05}: The {thing} {remark}. {ending}"
            body = {
                "messages": [
                    {"role": "system", "content": _SYSTEM},
                    {"role": "user", "content": review},
                ],
                "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
                "temperature": 0,
                "max_tokens": 64,
            }
            row = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(row | {"body": body}), file=file)
    return path


def run_command(model: Path, rows: Path, threads: int) -> Figures:
    """The whole process, with its start."""
    (out := rows.with_suffix(".out")).unlink(missing_ok=True)
    command = ["-m", "jaxinfer", "batch", str(model), str(rows), str(out), f"--threads={threads}"]
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit("jaxinfer batch has failed")
    bodies = [json.loads(line)["response"]["body"] for line in out.read_text().splitlines()]
    for body in bodies:
        assert json.loads(body["choices"][0]["message"]["content"]).keys() == _FIELDS.keys()
    tokens = {
        name: sum(body["usage"][f"{name}_tokens"] for body in bodies) / len(bodies)
        for name in ("prompt", "completion")
    }
    return {"rows": len(bodies) / seconds, "memory": usage.ru_maxrss / 1024} | tokens


def best_peer(running: ExitStack, given: Any, model: Path, trial: Path) -> tuple[Worker, list[int]]:
    """With its fastest mode in a trial: sequences, flash attention, and a unified KV cache."""
    start = Worker("llama_cpp_batch_worker", model, given.threads, python=given.peer_python)
    peer = running.enter_context(start)
    if given.peer_mode:
        return peer, given.peer_mode
    speeds = {}
    for mode in product([8, 16, 32, 64], [0, 1], [0, 1]):
        speeds[mode] = peer.measure([str(trial), *mode])["rows"]
        print(f"llama.cpp in mode {mode}: {speeds[mode]:.1f} rows/s", file=sys.stderr)
    return peer, [*max(speeds, key=speeds.__getitem__)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path, required=True, help="has llama-cpp-python")
    parser.add_argument("--peer-mode", type=int, nargs=3, help="skips the trial of its modes")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--many-rows", type=int, default=10_000, help="for jaxinfer alone")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given, model = parser.parse_args(), smollm_gguf("Q4_K_M")
    print(f"{given.threads} threads of {cpu_name()}\n")
    print("| Runtime | Rows | Rows a second | Tokens of a prompt, and a reply | Peak MiB |")
    print("|---" * 5 + "|")

    def report(name: str, count: int, runs: list[Figures]) -> None:
        speed, last = with_range([run["rows"] for run in runs]), runs[-1]
        tokens = f"{last['prompt']:.1f}, {last['completion']:.1f}"
        print(f"| {name} | {count} | {speed} | {tokens} | {last['memory']:.0f} |", flush=True)

    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        trial, rows, many = (
            write_rows(folder / f"{n}.jsonl", count)
            for n, count in enumerate([_TRIAL_ROWS, given.rows, given.many_rows])
        )
        run_command(model, trial, given.threads)  # which fills the cache
        if given.rounds:
            peer, mode = best_peer(running, given, model, trial)
            ours, theirs = list[Figures](), list[Figures]()
            for _ in range(given.rounds):
                ours.append(run_command(model, rows, given.threads))
                theirs.append(peer.measure([str(rows), *mode]))
            report("jaxinfer", given.rows, ours)
            report(f"{peer.description}, mode {mode}", given.rows, theirs)
        if given.many_rows:
            report("jaxinfer", given.many_rows, [run_command(model, many, given.threads)])
        if given.rounds:
            print(f"\njaxinfer / llama.cpp: {ratio_by_round(ours, theirs, 'rows')}")


if __name__ == "__main__":
    main()
