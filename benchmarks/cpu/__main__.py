"""Runs jaxinfer, its peers and the machine's limits in turns, and prints a Markdown table."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks.cpu import models, start
from benchmarks.cpu.peers import Model, Peer, peers
from benchmarks.cpu.worker import Figures, Work, Worker, ratio_by_round
from jaxinfer.platform.machine import cpu_name, usable_cores

# So many go on from a heat, of those that come so near its winner.
_FINALISTS, _IN_REACH = 3, 0.85


class Row(NamedTuple):
    key: str
    model: Model
    work: Work
    rounds: int  # the shorter, the more
    titles: dict[str, str]  # of the figures to show


RUN_CARD = Model("1.5B Q4_K_M", models.run_card_gguf, models.run_card_onnx, suits_openvino=True)
OTHERS = [
    Model("SmolLM2 Q4_K_M", partial(models.smollm_gguf, "Q4_K_M"), models.smollm_onnx),
    Model("SmolLM2 Q8_0", partial(models.smollm_gguf, "Q8_0"), suits_openvino=True),
    Model("SmolLM2 F16", partial(models.smollm_gguf, "F16"), arithmetic="float32"),
    Model("SmolLM2 bfloat16", models.smollm, arithmetic="float32"),
    Model("Qwen3.5-0.8B Q4_K_M", partial(models.shaped_gguf, "qwen3.5-0.8b")),
    Model("Experts Q4_K_M", partial(models.shaped_gguf, "small-experts")),
    Model("gpt-oss MXFP4", partial(models.converted_gguf, "gpt-oss-4-layers", "MXFP4")),
    Model("Nemotron Q8_0", partial(models.converted_gguf, "nemotron-7-layers", "Q8_0")),
]


def short_rows(model: Model) -> Iterator[Row]:
    yield Row("decode", model, Work(1, 64), 7, {"decode": "decode"})
    yield Row("prefill", model, Work(512, 1), 7, {"prefill": "prefill of 512"})


def long_rows(model: Model) -> Iterator[Row]:
    yield Row("batch", model, Work(1, 32, 8), 7, {"decode": "8 requests decoding"})
    titles = {"prefill": "prefill of 4,000", "decode": "decode after 4,000"}
    yield Row("long", model, Work(4000, 64), 7, titles)


def own(row: Row, threads: int) -> list[Peer]:
    """jaxinfer, the machine's limits, and for one row its server."""
    names = ["jaxinfer", "limits"] + ["http"] * (row[:2] == ("decode", RUN_CARD))
    return [Peer(n, "", partial(Worker, f"{n}_worker", row.model.path(), threads)) for n in names]


def race(
    row: Row, ours: Sequence[Peer], others: Sequence[Peer], worker_of: Callable[[Peer], Worker]
) -> Iterator[str]:
    """Every mode of every peer runs a heat, and those near the fastest then run in each round."""
    heat = {peer: worker_of(peer).measure(row.work) for peer in others}
    quick: list[Peer] = []
    for figure in row.titles:
        rates = {peer: run[figure] for peer, run in heat.items()}
        first = sorted(rates, key=rates.__getitem__, reverse=True)[:_FINALISTS]
        quick += [peer for peer in first if rates[peer] >= _IN_REACH * rates[first[0]]]
    runs: dict[Peer, list[Figures]] = {peer: [] for peer in [*ours, *quick]}
    for _ in range(row.rounds):
        for peer, figures in runs.items():
            figures.append(worker_of(peer).measure(row.work))

    def median(peer: Peer, figure: str) -> float:
        return statistics.median(run[figure] for run in runs.get(peer) or [heat[peer]])

    engine, limits, *server = (runs[peer] for peer in ours)
    for figure, title in row.titles.items():
        speed = partial(median, figure=figure)
        best = max(quick, key=speed)
        cells = [row.model.name, title, f"{speed(ours[0]):.1f}"]
        cells += [f"{speed(best):.1f}, {best.name}", ratio_by_round(engine, runs[best], figure)]
        yield " | ".join([*cells, share_of_limit(row, figure, engine, limits)])
        for peer in sorted(others, key=speed, reverse=True):
            print(f"{title}: {speed(peer):.1f}, {peer.name} {peer.mode}", file=sys.stderr)
    for figures in server:
        share = ratio_by_round(figures, engine, "decode")
        yield f"| top-p over HTTP | {median(ours[2], 'decode'):.1f} | greedy, no HTTP | {share} |"


def share_of_limit(row: Row, figure: str, engine: list[Figures], limits: list[Figures]) -> str:
    if figure == "prefill":
        kind, name, unit = "operations a second", row.model.arithmetic, "GOP/s"
    else:
        kind, name, unit = "bytes a second", "bandwidth", "GB/s"
    limit = statistics.median(run[name] for run in limits) / 1e9
    share = ratio_by_round(engine, [{kind: run[name]} for run in limits], kind)
    return f"{share} of {limit:.0f} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path, required=True, help="has llama-cpp-python")
    parser.add_argument(
        "--llama-bench", nargs=2, metavar=("NAME", "PATH"), action="append", default=[]
    )
    parser.add_argument("--model", type=Path, help="a GGUF to run in place of the usual models")
    parser.add_argument("--only", nargs="+", action="append", help="such as: 1.5B decode")
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    large = RUN_CARD
    if given.model:
        large = Model(given.model.name, given.model.absolute)
    rows = [*short_rows(large), *long_rows(large)]
    rows += [row for model in OTHERS for row in short_rows(model) if not given.model]
    rows = [
        row._replace(rounds=given.rounds or row.rounds)
        for row in rows
        if any({row.key, *row.model.name.split()} >= set(words) for words in given.only or [[]])
    ]

    print(f"On {given.threads} threads of {cpu_name()}\n")
    if ["start"] in (given.only or [["start"]]):
        files = {
            model.name: model.path() for model in ([large] if given.model else [OTHERS[0], large])
        }
        lines = start.table(files, given.threads, given.peer_python, given.rounds or 11)
        print(*lines, "", sep="\n", flush=True)
    if rows:
        compare(rows, given)


def compare(rows: Sequence[Row], given: argparse.Namespace) -> None:
    """In tokens a second."""
    print("| Model | Work | jaxinfer | Fastest peer | Ratio | Share of the limit |")
    print("|---" * 6 + "|", flush=True)
    notes = set[str]()
    for model, its_rows in groupby(rows, lambda row: row.model):
        with Workers() as workers:
            for row in its_rows:
                others = peers(model, row.work, given.threads, given.peer_python, given.llama_bench)
                for line in race(row, own(row, given.threads), list(others), workers.of):
                    print(f"| {line} |", flush=True)
            peak = workers.started["jaxinfer", ""].measure(Work(1, 1))["peak memory"] / 1e6
            notes |= {worker.description for worker in workers.started.values()}
            notes.add(f"jaxinfer's peak memory on {model.name}: {peak:.0f} MB")
    print("", *sorted(notes), sep="\n", file=sys.stderr)


class Workers(ExitStack):
    """Each stays loaded for all of a model's rows."""

    def __init__(self) -> None:
        super().__init__()
        self.started: dict[tuple[str, str], Worker] = {}

    def of(self, peer: Peer) -> Worker:
        if peer[:2] not in self.started:
            self.started[peer[:2]] = self.enter_context(peer.start())
        return self.started[peer[:2]]


if __name__ == "__main__":
    main()
