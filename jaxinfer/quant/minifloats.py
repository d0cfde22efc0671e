"""The 8-bit and 4-bit floats E4M3 and E2M1, as unsigned codes. For NumPy, JAX and kernels alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

E4M3_MAX, E2M1_MAX = 448.0, 6.0
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def from_e4m3(codes: Any) -> Any:
    return codes.astype(np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)


def to_e4m3(values: Any) -> Any:
    """To the nearest, ties to even, saturating."""
    return values.clip(-E4M3_MAX, E4M3_MAX).astype(jnp.float8_e4m3fn).view(np.uint8)


def _from_e4m3_by_bits(codes: Any) -> Any:
    codes = codes.astype(np.uint16)
    return ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 2**8


def _to_e4m3_by_bits(values: Any) -> Any:
    """Of float32. Three bits of its fraction remain, or below 2^-6 a multiple of 2^-9."""
    size = jnp.minimum(abs(values), E4M3_MAX)
    bits, signs = size.view(np.int32), values.view(np.int32) >> 24 & 0x80
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    codes = jnp.where(size < 2**-6, jnp.rint(size * 2**9).astype(np.int32), normal)
    return (jnp.where(values == values, codes, 0x7F) | signs).astype(np.uint8)


class Conversions(NamedTuple):
    narrow: Callable[[Any], Any]
    widen: Callable[[Any], Any]


E4M3 = Conversions(to_e4m3, from_e4m3)
E4M3_BY_BITS = Conversions(_to_e4m3_by_bits, _from_e4m3_by_bits)  # for a GPU without FP8


def from_e2m1(codes: Any) -> Any:
    """The code's bits fit a float16 of the same value times 2^-14, subnormals included."""
    codes = codes.astype(np.uint16)
    return ((codes & 8) << 12 | (codes & 7) << 9).view(np.float16).astype(np.float32) * 2**14


def to_e2m1(values: Any) -> Any:
    """To the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, ties to the even code, saturating."""
    size = abs(values)
    steps = [size > edge for edge in (0.25, 1.25, 2.5, 5)] + [size >= e for e in (0.75, 1.75, 3.5)]
    signs = (values < 0).astype(np.uint16) << 3  # a GPU kernel cannot add bytes
    return sum((step.astype(np.uint16) for step in steps), signs).astype(np.uint8)
