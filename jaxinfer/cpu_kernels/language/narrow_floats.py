"""Conversions of floats of under 32 bits, which LLVM would leave to slow library calls."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxinfer.cpu_kernels.language.values import Value

TYPES = _FLOAT16, _BFLOAT16, _E4M3 = tuple(
    map(np.dtype, [np.float16, jnp.bfloat16, jnp.float8_e4m3fn])
)


def widen(x: "Value") -> "Value":
    if x.dtype == _E4M3:  # its bits, moved into a float16, are the same value times 2^-8
        half = x.view(np.int8).astype(np.int16) << 7 & 0xBF80
        return half.view(np.float16).astype(np.float32) * 256
    bits = x.view(np.uint16).astype(np.int32)
    if x.dtype == _BFLOAT16:
        return (bits << 16).view(np.float32)
    size = bits & 0x7FFF
    normal = (size << 13) + ((size >= 0x7C00).select(224, 112).astype(np.int32) << 23)
    subnormal = (size * 2.0**-24).view(np.int32)
    return ((size < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).view(np.float32)


def narrow(x: "Value", dtype: np.dtype[Any]) -> "Value":
    """To the nearest, ties to even, saturating. A NaN stays one."""
    kind = jnp.finfo(dtype)
    size, dropped = abs(x).clip(0, float(kind.max)), 23 - kind.nmant
    bits = size.view(np.uint32) - ((kind.minexp + 126) << 23)
    code = (bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
    if dtype != _BFLOAT16:  # whose subnormals are float32's
        subnormal = (size / float(kind.smallest_subnormal)).rint()
        code = (size < float(kind.smallest_normal)).select(subnormal, code)
    sign = x.view(np.uint32) >> 31 << (kind.bits - 1)
    code = (x != x).select(2 ** (kind.bits - 1) - 1, code | sign)
    return code.astype(f"u{dtype.itemsize}").view(dtype)
