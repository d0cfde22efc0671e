"""A weight: its format, and the arrays that the format keeps."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxinfer.platform.machine import usable_cores
from jaxinfer.quant.affine import Affine
from jaxinfer.quant.float8 import Float8
from jaxinfer.quant.floats import Floats
from jaxinfer.quant.nvfp4 import NVFP4
from jaxinfer.quant.table import Table

# Each has a `name`, a `block` of columns that a row is a multiple of, `parts` and `decode`.
# A part called "row_scales" multiplies whole rows, so kernels may leave it until after a product.
Format = Floats | Affine | Float8 | NVFP4 | Table


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tensor:
    """A vector, or a matrix of [outputs, inputs]. Every part has a row for each of its rows.

    A back end may see a matrix as [experts, outputs, inputs], with the same parts.
    Once a back end has arranged a tensor for its kernels, only that back end can read the parts.
    """

    format: Format = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    parts: dict[str, Any]
    # Where it begins in its parts, if a back end has joined it with other matrices.
    first_row: int = field(default=0, metadata={"static": True})

    @staticmethod
    def of_floats(values: Any) -> "Tensor":
        return Tensor(Floats.of(values.dtype), values.shape, {"values": values})

    @staticmethod
    def from_rows(
        format: Format,
        shape: tuple[int, ...],
        encode: Callable[[slice], dict[str, Any]],
        weights_at_once: int = 2**19,
    ) -> "Tensor":
        """Fills the parts a few rows at a time, so that `encode` never widens a whole matrix."""
        parts = {name: np.empty(p.shape, p.dtype) for name, p in format.parts(shape).items()}

        def fill(rows: slice) -> None:
            for name, part in encode(rows).items():
                parts[name][rows] = part

        in_slabs(shape[0], max(1, weights_at_once // shape[1]), fill)
        return Tensor(format, shape, parts)

    @property
    def is_on_device(self) -> bool:
        return any(isinstance(part, jax.Array) for part in self.parts.values())

    def decode(self) -> Any:
        """The values, in float32."""
        return self.format.decode(self.parts)

    def take_rows(self, rows: Any) -> "Tensor":
        parts = {name: part[rows] for name, part in self.parts.items()}
        return Tensor(self.format, (len(next(iter(parts.values()))), *self.shape[1:]), parts)

    def flattened(self, multiple: int) -> "Tensor":
        """As a matrix of `flat_shape`. The padding repeats a row."""
        shape = flat_shape(self.shape, multiple)
        if len(self.shape) < 3 or not self.shape[1] % multiple:
            return Tensor(self.format, shape, self.parts)
        experts, rows, _ = self.shape
        within = np.arange(shape[0] // experts).clip(max=rows - 1)
        chosen = (rows * np.arange(experts)[:, None] + within).ravel()
        return Tensor(self.format, shape, self.take_rows(chosen).parts)


def flat_shape(shape: tuple[int, ...], multiple: int) -> tuple[int, ...]:
    """Experts as one matrix, in which each begins at a multiple of rows. Other shapes stay."""
    if len(shape) < 3:
        return shape
    return shape[0] * (shape[1] + -shape[1] % multiple), shape[2]


def in_slabs(rows: int, step: int, work: Callable[[slice], None]) -> None:
    """Calls `work` for each `step` rows, on all cores, as NumPy lets other threads run."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(work, [slice(at, min(at + step, rows)) for at in range(0, rows, step)]))


def total_bytes(arrays: Iterable[Any]) -> int:
    """Of arrays, or of descriptions of arrays."""
    return sum(int(array.size) * array.dtype.itemsize for array in arrays)
