"""Times each feature and its baseline in turns, and prints a Markdown table."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.cpu.worker import with_range
from benchmarks.features import encoders, fronts, python, speech
from benchmarks.features.comparison import Comparison
from jaxinfer.platform.machine import cpu_name, usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, nargs="?", help="of English speech")
    parser.add_argument("--only", nargs="+", metavar="GROUP")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    groups: dict[str, Callable[[], Iterator[Comparison]]] = {
        "decoding": python.decoding,
        "prompts": python.prompts,
        "drafts": python.drafts,
        "formats": python.formats,
        "protocols": fronts.protocols,
        "cli": fronts.command_line,
        "bart": encoders.summaries,
        "pictures": encoders.pictures,
        "vad": speech.voice_detection,
    }
    if given.recording:
        groups["whisper"] = partial(speech.whisper, given.recording)
        groups["parakeet"] = partial(encoders.conformer, given.recording)
    if unknown := set(given.only or ()) - groups.keys():
        parser.error(f"--only takes {', '.join(groups)}, not {unknown.pop()}")

    print(f"On {usable_cores()} cores of {cpu_name()}\n")
    print("| Feature | Size | ms | Baseline | Time over the baseline's |")
    print("|---" * 5 + "|", flush=True)
    for group in given.only or groups:
        for feature, size, baseline, ours, theirs in groups[group]():
            pairs = [(ours(), theirs()) for _ in range(1 + given.rounds)][1:]  # the first compiles
            ms = 1e3 * statistics.median(own for own, _ in pairs)
            ratio = with_range([own / other for own, other in pairs])
            print(f"| {feature} | {size} | {ms:.0f} | {baseline} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
