"""all-MiniLM-L6-v2 against sentence-transformers and ONNX Runtime: 1,000 passages, and a query."""

import argparse
import json
import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.cpu.worker import Figures, Worker, ratio_by_round
from jaxinfer.platform.machine import cpu_name, usable_cores

_PASSAGES = 1000
_TORCH = [("sentence-transformers", 8)]  # which beats its default of 32
_ONNX = [("ONNX Runtime", batch) for batch in (8, 256)]
_PEERS = {"float32": _TORCH + _ONNX, "bfloat16": _TORCH, "int8": _ONNX}


def passages_of(text: str) -> list[str]:
    """Of 45 words in the median, and from a few to hundreds."""
    words, luck = text.split(), random.Random(0)
    spans = ((luck.randrange(len(words)), luck.lognormvariate(3.8, 0.7)) for _ in range(_PASSAGES))
    return [" ".join(words[start : start + 1 + int(length)]) for start, length in spans]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose, from which passages are cut")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    print(f"Milliseconds on {given.threads} threads of {cpu_name()}\n")
    print("| Precision | Work | jaxinfer | Peer, and its batch | Ratio |\n" + "|---" * 5 + "|")
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(passages_of(given.text.read_text())), file=file, flush=True)
        for precision, peers in _PEERS.items():
            with ExitStack() as running:
                workers = [
                    running.enter_context(
                        Worker("embedding_worker", name, precision, given.threads, batch, file.name)
                    )
                    for name, batch in [("jaxinfer", 0), *peers]
                ]
                turns = [[its.measure([_PASSAGES]) for its in workers] for _ in range(given.rounds)]
            runs = {its.description: [turn[n] for turn in turns] for n, its in enumerate(workers)}
            _report(precision, runs.pop(workers[0].description), runs)


def _report(precision: str, ours: list[Figures], peers: dict[str, list[Figures]]) -> None:
    for work in ("passages", "query"):
        times = {
            name: 1e3 * statistics.median(run[work] for run in runs)
            for name, runs in ({"": ours} | peers).items()
        }
        for name in sorted(peers, key=times.__getitem__):
            ratio = ratio_by_round(peers[name], ours, work)
            cells = precision, work, f"{times['']:.2f}", f"{times[name]:.2f}, {name}", ratio
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
