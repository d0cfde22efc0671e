"""Taking some of a tensor's rows and columns, with their values unchanged."""

from typing import Any, NamedTuple

import jax
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from jaxinfer.quant.affine import Affine
from jaxinfer.quant.tensor import Format, Tensor


class Piece(NamedTuple):
    """None is all, and a negative index is padding. Columns come in blocks of `divisible`."""

    rows: NDArray[Any] | None = None
    columns: NDArray[Any] | None = None


def divisible(format: Format) -> Format:
    """A group may be as long as a row. Repeating its levels lets it be cut."""
    if isinstance(format, Affine) and format.groups_per_block == 1 and format.group > 128:
        return replace(format, group=32 if format.group % 128 else 128)
    return format


def take(tensor: Tensor, piece: Piece) -> Tensor:
    """The parts may still be on disk. In every format, bytes of zero are a value of zero."""
    rows, columns = piece
    format = tensor.format if columns is None else divisible(tensor.format)
    shape = tuple(n if at is None else len(at) for n, at in zip(tensor.shape, piece, strict=False))
    parts = {}
    for name, like in format.parts(tensor.shape).items():
        part, wanted = tensor.parts[name], None
        if columns is not None and name != "row_scales":
            each = like.shape[1] * format.block // tensor.shape[1]
            blocks = columns[:: format.block, None] // format.block
            wanted = (blocks * each + np.arange(each)).ravel() // (like.shape[1] // part.shape[1])
        parts[name] = _read(part, rows, wanted)
    return Tensor(format, shape, parts)


def _read(part: Any, *indices: NDArray[Any] | None) -> Any:
    """Reads the span of the columns, but only the very rows."""
    if isinstance(part, jax.Array):
        for axis, at in enumerate(indices):
            if at is not None:
                past = np.where(at < 0, part.shape[axis], at)
                part = part.take(past, axis, mode="fill", fill_value=0)
        return part
    rows, columns = indices
    real = [None if at is None else at[at >= 0] for at in indices]
    spans = [slice(None) if at is None else _span(at) for at in real]
    is_scattered = real[0] is not None and (np.diff(real[0]) != 1).any()
    values = np.asarray(part[(real[0] if is_scattered else spans[0], spans[1])[: part.ndim]])
    if real[1] is not None and (np.diff(real[1]) != 1).any():
        values = values[:, real[1] - spans[1].start]
    return np.ascontiguousarray(_padded(_padded(values, rows, 0), columns, 1))


def _span(indices: NDArray[Any]) -> slice:
    return slice(int(indices.min()), int(indices.max()) + 1) if len(indices) else slice(0, 0)


def _padded(values: NDArray[Any], indices: NDArray[Any] | None, axis: int) -> NDArray[Any]:
    if indices is None or len(indices) == values.shape[axis]:
        return values
    out = np.zeros((*values.shape[:axis], len(indices), *values.shape[axis + 1 :]), values.dtype)
    out.swapaxes(0, axis)[indices >= 0] = values.swapaxes(0, axis)
    return out
