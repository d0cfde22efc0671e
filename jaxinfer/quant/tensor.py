"""A weight: its format, and the arrays that the format keeps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxinfer.quant.affine import Affine
from jaxinfer.quant.floats import Floats

Format = Floats | Affine


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tensor:
    """A vector, or a matrix of [outputs, inputs]. Every part has a row for each of its rows.

    Once a back end has arranged a tensor for its kernels, only that back end can read the parts.
    """

    format: Format = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    parts: dict[str, Any]

    @staticmethod
    def of_floats(values: Any) -> "Tensor":
        return Tensor(Floats.of(values.dtype), values.shape, {"values": values})

    @staticmethod
    def from_rows(
        format: Format, shape: tuple[int, ...], encode: Callable[[slice], dict[str, Any]]
    ) -> "Tensor":
        """Fills the parts a few rows at a time, so that `encode` never widens a whole matrix."""
        parts = {name: np.empty(p.shape, p.dtype) for name, p in format.parts(shape).items()}
        step = max(1, 2**20 // shape[1])
        for start in range(0, shape[0], step):
            rows = slice(start, min(start + step, shape[0]))
            for name, part in encode(rows).items():
                parts[name][rows] = part
        return Tensor(format, shape, parts)

    def decode(self) -> Any:
        """The values, in float32."""
        return self.format.decode(self.parts)

    def take_rows(self, rows: Any) -> "Tensor":
        parts = {name: part[rows] for name, part in self.parts.items()}
        return Tensor(self.format, (len(next(iter(parts.values()))), *self.shape[1:]), parts)


def total_bytes(arrays: Iterable[Any]) -> int:
    """Of arrays, or of descriptions of arrays."""
    return sum(int(array.size) * array.dtype.itemsize for array in arrays)
