"""Rounding float matrices to the nearest values of a packed format."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.quant import bitplanes
from jaxinfer.quant.affine import Affine
from jaxinfer.quant.float8 import Float8
from jaxinfer.quant.minifloats import E2M1_MAX, E4M3_MAX, from_e4m3, to_e2m1, to_e4m3
from jaxinfer.quant.nvfp4 import NVFP4
from jaxinfer.quant.tensor import Format, Tensor

Values = NDArray[np.float32]
Parts = dict[str, NDArray[Any]]


def quantize(matrix: Tensor, format: Format) -> Tensor:
    encode = _encoder(matrix, format)
    return Tensor.from_rows(format, matrix.shape, lambda r: encode(matrix.take_rows(r).decode()))


def has_encoder(format: Format) -> bool:
    if isinstance(format, Affine):
        return format == Affine(format.bits, format.group)
    return isinstance(format, NVFP4) or (isinstance(format, Float8) and not format.group)


def _encoder(matrix: Tensor, format: Format) -> Callable[[Values], Parts]:
    if not has_encoder(format):
        raise ValueError(f"there is no encoder for {format.name}")
    if isinstance(format, Affine):
        return lambda values: _symmetric(values, format)
    if isinstance(format, NVFP4):
        slabs = (matrix.take_rows(slice(r, r + 256)) for r in range(0, matrix.shape[0], 256))
        largest = max(np.abs(slab.decode()).max() for slab in slabs)
        return lambda values: _nvfp4(values, largest / np.float32(E2M1_MAX * E4M3_MAX))
    return _fp8


def _divide(values: Any, scales: Any) -> Any:
    return values / np.where(scales == 0, np.float32(1), scales)


def _fp8(values: Values) -> Parts:
    scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(E4M3_MAX)
    return {"row_scales": scales, "codes": to_e4m3(_divide(values, scales))}


def _nvfp4(values: Values, tensor_scale: np.float32) -> Parts:
    groups = values.reshape(len(values), -1, NVFP4.group)
    scales = to_e4m3(_divide(np.abs(groups).max(axis=2) / np.float32(E2M1_MAX), tensor_scale))
    codes = to_e2m1(_divide(groups, (from_e4m3(scales) * tensor_scale)[..., None]))
    return {
        "row_scales": np.full((len(values), 1), tensor_scale),
        "scales": scales,
        "codes": bitplanes.pack(codes.reshape(values.shape), 4),
    }


def _symmetric(values: Values, format: Affine) -> Parts:
    """The lowest code has no positive twin, so a group's extreme takes it, by the scale's sign."""
    groups = values.reshape(len(values), -1, format.group)
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(axis=2)[..., None], axis=2)
    scales = (extremes / -format.zero).astype(np.float16)
    codes = (np.rint(_divide(groups, scales)) + format.zero).clip(0, 2**format.bits - 1)
    packed = bitplanes.pack(codes.astype(np.uint8).reshape(values.shape), format.bits)
    return {"scales": scales[..., 0], "codes": packed}
