"""Runs each row's contenders in turns, and prints the medians as a Markdown table."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks.cpu import models
from benchmarks.cpu.worker import Figures, Work, Worker, ratio_by_round
from jaxinfer.platform.machine import cpu_name, usable_cores


class Model(NamedTuple):
    name: str
    gguf: Callable[[], Path]
    onnx: Callable[[], Path] | None = None  # its twin in int4


class Row(NamedTuple):
    key: str
    model: Model
    work: Work
    rounds: int  # the shorter, the more
    titles: dict[str, str]  # of the figures to show


RUN_CARD = Model("1.5B Q4_K_M", models.run_card_gguf, models.run_card_onnx)
SMOLLMS = [
    Model(f"SmolLM2 {kind}", partial(models.smollm_gguf, kind), onnx)
    for kind, onnx in [("Q4_K_M", models.smollm_onnx), ("Q8_0", None), ("F16", None)]
]
SHAPED = [
    Model("Qwen3.5-0.8B Q4_K_M", partial(models.shaped_gguf, "qwen3.5-0.8b")),
    Model("Experts Q4_K_M", partial(models.shaped_gguf, "small-experts")),
]
PEERS = ["llama.cpp", "llama.cpp with flash attention", "onnxruntime-genai"]


def short_rows(model: Model) -> Iterator[Row]:
    yield Row("decode", model, Work(1, 64), 11 if model is RUN_CARD else 15, {"decode": "decode"})
    yield Row(
        "prefill", model, Work(512, 1), 3 if model is RUN_CARD else 7, {"prefill": "prefill of 512"}
    )


def long_rows(model: Model) -> Iterator[Row]:
    yield Row("batch", model, Work(1, 32, 8), 3, {"decode": "8 requests decoding"})
    titles = {"prefill": "prefill of 4,000", "decode": "decode after 4,000"}
    yield Row("long", model, Work(4000, 64), 2, titles)


def start(model: Model, name: str, threads: int, peer_python: Path) -> Worker:
    if name.startswith("llama.cpp"):
        return Worker(
            "llama_cpp_worker", model.gguf(), threads, "flash" in name, python=peer_python
        )
    if name == "onnxruntime-genai" and model.onnx:
        return Worker("onnxruntime_worker", model.onnx(), threads)
    if name == "bandwidth":
        return Worker("bandwidth_worker", threads)
    return Worker(f"{name}_worker", model.gguf(), threads)


def contenders(row: Row) -> list[str]:
    peers = PEERS if row.model.onnx else PEERS[:2]
    limits = ["bandwidth"] * (row.key == "decode") + ["http"] * (row[:2] == ("decode", RUN_CARD))
    return ["jaxinfer", *limits, *peers]


def table_lines(row: Row, runs: dict[str, list[Figures]]) -> Iterator[str]:
    def median(name: str, figure: str) -> float:
        return statistics.median(run[figure] for run in runs[name]) if name in runs else 0

    def ratio(above: str, below: str, figure: str) -> str:
        return ratio_by_round(runs[above], runs[below], figure)

    for figure, title in row.titles.items():
        ours, *peers = (median(name, figure) for name in ["jaxinfer", *PEERS])
        rates = [f"{rate:.1f}" if rate else "" for rate in (ours, max(peers[:2]), peers[2])]
        best = ratio("jaxinfer", PEERS[peers.index(max(peers))], figure)
        yield " | ".join([row.model.name, title, *rates, best])
    if "http" in runs:
        share = ratio("http", "jaxinfer", "decode")
        yield f"| top-p over HTTP, against greedy | {median('http', 'decode'):.1f} | | | {share}"
    if "bandwidth" in runs:
        ours, limit = (median(name, "bytes a second") / 1e9 for name in ("jaxinfer", "bandwidth"))
        share = ratio("jaxinfer", "bandwidth", "bytes a second")
        yield f"| GB/s read, against a bare loop's {limit:.1f} | {ours:.1f} | | | {share}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path, required=True, help="has llama-cpp-python")
    parser.add_argument("--model", type=Path, help="a GGUF to run in place of the usual models")
    parser.add_argument("--only", nargs="+", default=[], help="such as: 1.5B decode, or Q8_0")
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    large = Model(given.model.name, given.model.absolute) if given.model else RUN_CARD
    rows = [*short_rows(large), *long_rows(large)]
    rows += [row for model in SHAPED + SMOLLMS for row in short_rows(model) if not given.model]
    rows = [row for row in rows if {row.key, *row.model.name.split()} >= set(given.only)]

    print(f"Tokens a second on {given.threads} threads of {cpu_name()}\n")
    print("| Model | Work | jaxinfer | llama.cpp | onnxruntime-genai | Ratio to the faster |")
    print("|---" * 6 + "|", flush=True)
    notes = {}
    for model, its_rows in groupby(rows, lambda row: row.model):
        with ExitStack() as stack:
            workers: dict[str, Worker] = {}
            for row in its_rows:
                runs: dict[str, list[Figures]] = {name: [] for name in contenders(row)}
                for name in runs.keys() - workers.keys():
                    worker = start(model, name, given.threads, given.peer_python)
                    workers[name] = stack.enter_context(worker)
                    notes[name.split()[0]] = worker.description
                for _ in range(given.rounds or row.rounds):
                    for name, figures in runs.items():
                        figures.append(workers[name].measure(row.work))
                for line in table_lines(row, runs):
                    print(f"| {line} |", flush=True)
            peak = runs["jaxinfer"][-1]["peak memory"] / 1e6
            notes[model.name] = f"jaxinfer's peak memory on {model.name}: {peak:.0f} MB"
    print("", *sorted(notes.values()), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main()
