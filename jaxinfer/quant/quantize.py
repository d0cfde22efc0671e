"""Rounding float matrices to a packed format."""

from functools import partial
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxinfer.quant.affine import Affine
from jaxinfer.quant.float8 import Float8
from jaxinfer.quant.grids import (
    Encodable,
    Parts,
    Values,
    codes_of,
    divide,
    nearest_units,
    scales_and_mins,
)
from jaxinfer.quant.nvfp4 import NVFP4
from jaxinfer.quant.search import search_levels
from jaxinfer.quant.tensor import Format, Tensor

CACHED_WEIGHTS = 2**17  # the search passes over its values many times, so it takes few at once


def quantize(matrix: Tensor, format: Format, importance: Values | None = None) -> Tensor:
    """It stays on the host or the device, wherever it is. `importance` is that of each column."""
    if not has_encoder(format):
        raise ValueError(f"there is no encoder for {format.name}")
    if matrix.is_on_device:
        return _on_device(matrix, format, importance)
    largest = largest_in(matrix, format)

    def encode(rows: slice) -> Parts:
        return _encode(matrix.take_rows(rows).decode(), format, importance, largest)

    return Tensor.from_rows(format, matrix.shape, encode, CACHED_WEIGHTS)


@partial(jax.jit, static_argnums=1)
def _on_device(matrix: Tensor, format: Encodable, importance: Values | None) -> Tensor:
    values = matrix.decode()
    return Tensor(format, matrix.shape, _encode(values, format, importance, abs(values).max()))


def has_encoder(format: Format) -> TypeGuard[Encodable]:
    if isinstance(format, Affine):
        bits, group, count = format.bits, format.group, format.groups_per_block
        return format in (Affine(bits, group), with_offsets(bits, count, group))
    return isinstance(format, NVFP4) or (isinstance(format, Float8) and not format.group)


def with_offsets(bits: Any, groups_per_block: int, group: int = 32) -> Affine:
    """A byte for each group holds its scale and its min, as factors of those of its block."""
    return Affine(bits, group, groups_per_block, has_min=True, nibble_factors=True)


def largest_in(matrix: Tensor, format: Format) -> Any:
    """What `search_levels` needs to know of the whole of a matrix on the host."""
    return largest_magnitude(matrix) if isinstance(format, NVFP4) else None


def largest_magnitude(matrix: Tensor) -> Any:
    """NaN, if any value is."""
    slabs = (matrix.take_rows(slice(r, r + 256)) for r in range(0, matrix.shape[0], 256))
    return np.max([abs(slab.decode()).max() for slab in slabs])


def _encode(values: Values, format: Encodable, importance: Values | None, largest: Any) -> Parts:
    levels = search_levels(values, format, importance, largest)
    scales, mins = scales_and_mins(format, levels)
    groups = values.reshape(*scales.shape, -1)
    raised = groups if mins is None else groups + mins[..., None]
    units = nearest_units(format, divide(raised, scales[..., None]))
    return levels | {"codes": codes_of(format, units.reshape(values.shape))}
