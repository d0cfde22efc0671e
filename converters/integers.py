"""Integer weights with a scale for each group, as GPTQ, AWQ, compressed-tensors and ONNX have."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import TensorInfo
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.quant import Affine, Floats, Tensor, bitplanes

Bytes = NDArray[np.uint8]


class Integers(NamedTuple):
    """`scales * (codes - zeros)`. Levels are [rows, groups], and the last group may be short."""

    codes: Callable[[slice], Bytes]  # of some rows, one to a byte
    scales: NDArray[Any]
    zeros: Bytes | None  # otherwise the middle code stands for 0


def integer_weight(
    name: str,
    shape: tuple[int, int],
    read: Callable[[], Integers],
    *,
    bits: int,
    group: int,
    scale_type: np.dtype[Any],
    zero_points: bool,
    indices: NDArray[Any] | None,  # the group of each column
) -> Weight:
    """A group of more than 128 columns, or a short one, becomes several with the same levels."""
    columns = shape[1]
    size = math.gcd(group, columns, 128)
    if bits not in (4, 8):
        raise ModelError(f"{name} has {bits}-bit weights; jaxinfer reads 4-bit and 8-bit ones")
    if size < 16 or columns % bitplanes.CHUNK:
        raise ModelError(
            f"{name} has rows of {columns} in groups of {group}; "
            "jaxinfer needs multiples of 32 and of 16"
        )
    format = Affine(
        4 if bits == 4 else 8,
        size,
        has_min=zero_points,
        scale_type=Floats.of(scale_type).dtype,
        zero_points=zero_points,
    )
    order = None if indices is None else _order(name, indices, columns, group)

    def read_tensor() -> Tensor:
        codes, scales, zeros = read()
        levels = {"scales": scales} | ({} if zeros is None else {"zeros": zeros})
        groups = np.arange(0, columns, size) // group

        def encode(rows: slice) -> dict[str, Any]:
            words = bitplanes.pack(codes(rows)[:, slice(columns) if order is None else order], bits)
            return {key: level[rows][:, groups] for key, level in levels.items()} | {"codes": words}

        return Tensor.from_rows(format, shape, encode)

    return Weight(TensorInfo(format, shape), read_tensor, order)


def _order(name: str, indices: NDArray[Any], columns: int, group: int) -> NDArray[Any] | None:
    """Activation order scatters a group's columns. This gathers them, and inputs must follow."""
    plain = np.arange(columns) // group
    if np.array_equal(indices, plain):
        return None
    if not np.array_equal(np.sort(indices, axis=None), plain):
        raise ModelError(f"the g_idx of {name} does not make groups of {group} columns")
    return np.argsort(indices, axis=None, kind="stable")


def unpack(words: NDArray[Any], bits: int) -> Bytes:
    """The codes in each row of little-endian words, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)
