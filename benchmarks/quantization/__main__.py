"""Quantizes SmolLM2 to the size of each of llama-quantize's presets, and compares the results.

Models and figures are kept in .tools/models, so a run goes on where the last one ended. Remove
those named jaxinfer-* after a change to the quantizer.
"""

import argparse
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.cpu.models import FOLDER, made, smollm
from benchmarks.quantization import measures, peer
from benchmarks.quantization.plot import Point, draw
from jaxinfer.checkpoint.writer import write_checkpoint
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.quantizing.quantizer import Quantizer
from jaxinfer.loader.quantizing import Recipe
from jaxinfer.platform.storage import digest

SIZES, KINDS = ["135M", "360M", "1.7B"], ["Q3_K_M", "Q4_K_M", "Q5_K_M"]


class Contest:
    """Of both quantizers on one model, with the calibration text or with no data."""

    def __init__(self, size: str, calibration: Path | None, tokens: int, text: Path) -> None:
        self.size, self._calibration = size, calibration
        self._source = read_source(str(smollm(size)))
        self._weights = sum(math.prod(its.shape) for its in self._source.tensors.values())
        content = calibration.read_text() if calibration else None
        recipe = Recipe(None, content, tokens, text.read_text())
        self._windows, self._measured = recipe.windows(self._source)

    @cached_property
    def _quantizer(self) -> Quantizer:
        return Quantizer(self._source, [window[:-1] for window in self._windows], FOLDER)

    def theirs(self, kind: str) -> Path:
        return peer.gguf(self.size, kind, self._calibration)

    def ours(self, kind: str) -> Path:
        def make(path: Path) -> None:
            bits = 8 * measures.weight_bytes(peer.gguf(self.size, kind, None)) / self._weights
            write_checkpoint(self._quantizer.to_bits(bits), path, lambda _: None)

        text = self._calibration.stem if self._calibration else "no-data"
        return made(f"jaxinfer-{self.size}-{text}-{kind}".lower(), make)

    def point(self, model: Path) -> Point:
        def measure(path: Path) -> None:
            bits = 8 * measures.weight_bytes(model) / self._weights
            path.write_text(json.dumps([bits, measures.mean_kl(model, self.size, self._measured)]))

        kept = made(f"{model.name}-{digest(self._measured)[:8]}.json", measure)
        bits, kl = json.loads(kept.read_text())
        return Point(self.size, model.is_dir(), bool(self._calibration), bits, kl)


def _arguments() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text to calibrate on")
    parser.add_argument("text", type=Path, help="a text of another kind, to measure on")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=1024, help="to measure on, up to 2048")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--no-speed", action="store_true", help="on a machine that is not idle")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    return parser.parse_args()


def main() -> None:
    given, points = _arguments(), list[Point]()
    calibration = peer.excerpt(given.calibration, given.calibration_tokens)
    text = peer.excerpt(given.text, given.tokens + 1)
    print("| Model | Preset | Bits | Its KL | Ours | With imatrix | Ours, calibrated | Decode |")
    print("|---" * 8 + "|")
    for size in given.sizes:
        both = [Contest(size, its, given.calibration_tokens, text) for its in (None, calibration)]
        for kind in given.kinds:
            row = [its.point(make(kind)) for its in both for make in (its.theirs, its.ours)]
            assert all(point.bits <= row[0].bits for point in row)
            cells = [size, kind, f"{row[0].bits:.2f}", *(f"{point.kl:.4f}" for point in row), ""]
            if not given.no_speed:
                rate, ratio = measures.decode_ratio(both[0].ours(kind), both[0].theirs(kind))
                cells[-1] = f"{ratio:.2f} ({rate:.0f} tokens/s)"
            print("|", " | ".join(cells), "|", flush=True)
            points += row
    if given.plot:
        draw(points, given.plot)


if __name__ == "__main__":
    main()
