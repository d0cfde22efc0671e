"""whisper-base against faster-whisper, in turns: on a recording, and on a minute of it repeated."""

import argparse
import statistics
import tempfile
import wave
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.cpu import models
from benchmarks.cpu.worker import Worker, ratio_by_round
from jaxinfer.multimodal.audio import RATE, read_audio
from jaxinfer.platform.machine import cpu_name, usable_cores


def repeated(recording: Path, minutes: int, folder: str) -> tuple[str, float]:
    """A WAV file of at least so many minutes, and its seconds.

    Each repeat has its own faint noise, or else the prefix cache would find whole windows again.
    """
    samples = np.concatenate(list(read_audio(recording, None)))
    times = max(1, -(-minutes * 60 * RATE // len(samples)))
    with wave.open(path := f"{folder}/{minutes}.wav", "w") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for seed in range(times):
            noise = np.random.default_rng(seed).integers(-1, 2, len(samples))
            file.writeframes((samples.clip(-1, 1) * (2**15 - 2) + noise).astype("<i2").tobytes())
    return path, times * len(samples) / RATE


def compare(workers: list[Worker], path: str, beams: int, rounds: int) -> list[str]:
    turns = [[worker.measure([path, beams]) for worker in workers] for _ in range(rounds)]
    ours, theirs = map(list, zip(*turns, strict=True))
    return [
        *(f"{statistics.median(run['seconds'] for run in runs):.2f}" for runs in (ours, theirs)),
        ratio_by_round(theirs, ours, "seconds"),
        " and ".join(f"{run['words']:.0f}" for run in turns[-1]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="of English speech")
    parser.add_argument("--rounds", type=int, default=9, help="a third as many for the minute")
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    ours, theirs = models.whisper(), models.whisper_for_ctranslate2()

    print(f"Seconds on {given.threads} threads of {cpu_name()}\n")
    print("| Weights | Audio | Beams | jaxinfer | faster-whisper | Ratio | Words |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        short, long, *longer = (repeated(given.recording, n, folder) for n in (0, 1, 20, 60))
        for kind in ("float32", "int8"):
            with (
                Worker("whisper_worker", ours, kind, given.threads) as own,
                Worker("faster_whisper_worker", theirs, kind, given.threads) as peer,
            ):
                compare([own, peer], short[0], 5, 1)  # brings the weights into memory
                for (path, seconds), beams in product([short, long], [1, 5]):
                    rounds = given.rounds if path == short[0] else -(-given.rounds // 3)
                    cells = " | ".join(compare([own, peer], path, beams, rounds))
                    print(f"| {kind} | {seconds:.0f} s | {beams} | {cells} |", flush=True)
        print(f"\n{peer.description}")
        with Worker("whisper_worker", ours, "int8", given.threads) as own:
            for path, seconds in longer:
                peak = own.measure([path, 1])["peak memory"] / 1e6
                print(f"jaxinfer's peak memory after {seconds:.0f} s in int8: {peak:.0f} MB")


if __name__ == "__main__":
    main()
