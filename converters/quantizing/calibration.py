"""Quantizing each matrix for the inputs that it gets from a text, with earlier ones quantized."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from jax import Array

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.quantizing.formats import Formats, Importances, in_formats, in_range
from jaxinfer.converters.quantizing.layerwise import (
    ALL,
    Layerwise,
    Named,
    Products,
    Share,
    Windows,
    on_the_host,
    product,
)
from jaxinfer.errors import ModelError
from jaxinfer.platform.console import progress
from jaxinfer.quant import Tensor
from jaxinfer.quant.gptq import Feedback, quantize_with, stacked
from jaxinfer.quant.quantize import quantize


class _Calibrating(Products):
    """What it has quantized waits in a file, as a checkpoint is written in another order."""

    def __init__(
        self, bundle: Bundle, formats: Formats, importances: Importances, file: IO[bytes]
    ) -> None:
        super().__init__(bundle)
        self._importances = importances
        self._formats, self._file, self._places = formats, file, dict[str, int]()

    def multiply(self, x: Array, weights: Sequence[Named], shares: Sequence[Share]) -> list[Array]:
        self.calibrate(x, weights, shares)
        return [product(x, its, self.read(its.name), shares) for its in weights]

    def calibrate(self, x: Array, weights: Sequence[Named], shares: Sequence[Share]) -> None:
        due = [w for w in weights if w.name in self._formats and w.name not in self._places]
        if not due:
            return
        if not np.isfinite(inputs := np.asarray(x)).all():
            raise ModelError(f"the inputs of {due[0].name} are not finite")
        matrices = {w: in_range(w.name, self.bundle.read_whole(w.name)) for w in due}
        done = {weight.name: list[Tensor]() for weight in due}
        # Activations alone do not show how much hangs on a text's first token.
        known = [self._importances[w.name] for w in due if w.name in self._importances]
        prior = np.mean([its / np.median(its) for its in known], axis=0) if known else 1
        for share in shares:
            feedback = Feedback.of(inputs[share.tokens], prior)
            for weight, matrix in matrices.items():
                own, format = matrix.take_rows(share.rows(weight)), self._formats[weight.name]
                done[weight.name].append(quantize_with(feedback, own, format))
        for name, experts in done.items():
            self._places[name] = self._file.seek(0, 2)
            for _, part in sorted(stacked([expert.parts for expert in experts]).items()):
                np.save(self._file, part)

    def read(self, name: str) -> Tensor:
        """A matrix that no product has met, such as a table, is rounded to the nearest."""
        if name not in self._formats:
            return self.bundle.read_whole(name)
        if name not in self._places:
            return quantize(in_range(name, self.bundle.read_whole(name)), self._formats[name])
        format, shape = self._formats[name], self.bundle.tensors[name].shape
        self._file.seek(self._places[name])
        return Tensor(
            format, shape, {part: np.load(self._file) for part in sorted(format.parts(shape))}
        )


def calibrated(
    bundle: Bundle, formats: Formats, importances: Importances, windows: Windows, scratch: Path
) -> Bundle:
    """The work is done when its tensors are read, and takes their size again in `scratch`."""

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        with tempfile.TemporaryFile(dir=scratch) as file:
            products = _Calibrating(bundle, formats, importances, file)
            with on_the_host():
                _run(Layerwise(bundle), products, windows)
            yield from ((name, products.read(name)) for name in bundle.tensors)

    return in_formats(bundle, formats, read_tensors)


def _run(runner: Layerwise, products: _Calibrating, windows: Windows) -> None:
    with progress("Calibrating", runner.depth + 1) as advance:
        hidden, step = runner.hidden(products, windows, advance)
        normed = step.ops.evaluate(runner.model.normed(hidden, step), step.count)
        products.calibrate(normed, [runner.head], ALL)
