"""Rounding float matrices to the nearest values of a packed format."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinfer.quant import bitplanes
from jaxinfer.quant.affine import Affine
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.float8 import Float8
from jaxinfer.quant.minifloats import E2M1_MAX, E4M3_MAX, from_e4m3, to_e2m1, to_e4m3
from jaxinfer.quant.nvfp4 import NVFP4
from jaxinfer.quant.tensor import Format, Tensor

Values = Any  # float32
Parts = dict[str, Any]


def quantize(matrix: Tensor, format: Format) -> Tensor:
    """It stays on the host or the device, wherever it is."""
    if matrix.is_on_device:
        return _on_device(matrix, format)
    slabs = (matrix.take_rows(slice(r, r + 256)) for r in range(0, matrix.shape[0], 256))
    encode = _encoder(format, lambda: max(abs(slab.decode()).max() for slab in slabs))
    return Tensor.from_rows(format, matrix.shape, lambda r: encode(matrix.take_rows(r).decode()))


@partial(jax.jit, static_argnums=1)
def _on_device(matrix: Tensor, format: Format) -> Tensor:
    values = matrix.decode()
    return Tensor(format, matrix.shape, _encoder(format, abs(values).max)(values))


def has_encoder(format: Format) -> bool:
    if isinstance(format, Affine):
        return format == Affine(format.bits, format.group)
    return isinstance(format, NVFP4) or (isinstance(format, Float8) and not format.group)


def _encoder(format: Format, largest: Callable[[], Any]) -> Callable[[Values], Parts]:
    if not has_encoder(format):
        raise ValueError(f"there is no encoder for {format.name}")
    if isinstance(format, Affine):
        return lambda values: _symmetric(values, format)
    if isinstance(format, NVFP4):
        return partial(_nvfp4, tensor_scale=largest() / np.float32(E2M1_MAX * E4M3_MAX))
    return _fp8


def _divide(values: Any, scales: Any) -> Any:
    return values / numpy_for(values).where(scales == 0, np.float32(1), scales)


def _fp8(values: Values) -> Parts:
    scales = abs(values).max(axis=1, keepdims=True) / np.float32(E4M3_MAX)
    return {"row_scales": scales, "codes": to_e4m3(_divide(values, scales))}


def _nvfp4(values: Values, tensor_scale: np.float32) -> Parts:
    groups = values.reshape(len(values), -1, NVFP4.group)
    scales = to_e4m3(_divide(abs(groups).max(axis=2) / np.float32(E2M1_MAX), tensor_scale))
    codes = to_e2m1(_divide(groups, (from_e4m3(scales) * tensor_scale)[..., None]))
    return {
        "row_scales": numpy_for(values).full((len(values), 1), tensor_scale),
        "scales": scales,
        "codes": bitplanes.pack(codes.reshape(values.shape), 4),
    }


def _symmetric(values: Values, format: Affine) -> Parts:
    """The lowest code has no positive twin, so a group's extreme takes it, by the scale's sign."""
    xp, groups = numpy_for(values), values.reshape(len(values), -1, format.group)
    extremes = xp.take_along_axis(groups, abs(groups).argmax(axis=2)[..., None], axis=2)
    scales = (extremes / -format.zero).astype(np.float16)
    codes = (xp.rint(_divide(groups, scales)) + format.zero).clip(0, 2**format.bits - 1)
    packed = bitplanes.pack(codes.astype(np.uint8).reshape(values.shape), format.bits)
    return {"scales": scales[..., 0], "codes": packed}
