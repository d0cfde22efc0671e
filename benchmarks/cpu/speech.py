"""whisper-base against faster-whisper, in turns: on a recording, and on minutes of it repeated."""

import argparse
import statistics
import sys
import tempfile
import wave
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.cpu import models
from benchmarks.cpu.worker import Figures, Worker, ratio_by_round
from jaxinfer.machine import cpu_name, usable_cores
from jaxinfer.media.audio import RATE, read_audio

PEERS = ["MKL", "oneDNN"]  # CTranslate2's libraries for products


def repeated(recording: Path, minutes: int, folder: str) -> tuple[str, float]:
    """A WAV file of at least so many minutes, and its seconds."""
    samples = np.concatenate(list(read_audio(recording, None)))
    times = max(1, -(-minutes * 60 * RATE // len(samples)))
    with wave.open(path := f"{folder}/{minutes}.wav", "w") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for _ in range(times):
            file.writeframes((samples.clip(-1, 1) * (2**15 - 1)).astype("<i2").tobytes())
    return path, times * len(samples) / RATE


def cells(runs: dict[str, list[Figures]]) -> list[str]:
    def seconds(name: str) -> float:
        return statistics.median(run["seconds"] for run in runs[name])

    both = "jaxinfer", (peer := min(PEERS, key=seconds))
    return [
        *(f"{seconds(name):.2f}" for name in both),
        ratio_by_round(runs[peer], runs["jaxinfer"], "seconds"),
        " and ".join(f"{runs[name][-1]['words']:.0f}" for name in both),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="of English speech")
    parser.add_argument("--rounds", type=int, default=9, help="a third as many for the minutes")
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    ours, theirs = models.whisper(), models.whisper_for_ctranslate2()

    print(f"Seconds on {given.threads} threads of {cpu_name()}\n")
    print("| Weights | Audio | Beams | jaxinfer | faster-whisper | Ratio | Words |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        short, long, longest = (repeated(given.recording, n, folder) for n in (0, 2, 30))
        for kind in ("float32", "int8"):
            with ExitStack() as stack:
                workers = {"jaxinfer": Worker("whisper_worker", ours, kind, given.threads)}
                for name in PEERS:
                    workers[name] = Worker(
                        "faster_whisper_worker", theirs, kind, given.threads, name
                    )
                for worker in workers.values():
                    stack.enter_context(worker)
                for (path, seconds), beams in product([short, long], [1, 5]):
                    runs: dict[str, list[Figures]] = {name: [] for name in workers}
                    for _ in range(given.rounds if path == short[0] else -(-given.rounds // 3)):
                        for name, worker in workers.items():
                            runs[name].append(worker.measure([path, beams]))
                    row = [kind, f"{seconds:.0f} s", str(beams), *cells(runs)]
                    print(f"| {' | '.join(row)} |", flush=True)
                print(*(worker.description for worker in workers.values()), file=sys.stderr)
        with Worker("whisper_worker", ours, "int8", given.threads) as worker:
            for path, seconds in (long, longest):
                peak = worker.measure([path, 1])["peak memory"] / 1e6
                print(f"jaxinfer's peak memory after {seconds:.0f} s in int8: {peak:.0f} MB")


if __name__ == "__main__":
    main()
