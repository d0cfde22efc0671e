"""The values that a format offers each group: `scale * unit - min`, for the units of its codes."""

from typing import Any

import numpy as np

from jaxinfer.quant import bitplanes
from jaxinfer.quant.affine import Affine
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.float8 import Float8
from jaxinfer.quant.minifloats import E2M1_MAX, from_e4m3, to_e2m1, to_e4m3
from jaxinfer.quant.nvfp4 import NVFP4

Encodable = Affine | Float8 | NVFP4
Values = Any  # float32
Parts = dict[str, Any]

_EXPONENT_BITS = 0x7F800000


def scales_and_mins(format: Encodable, levels: Parts) -> tuple[Values, Values | None]:
    """[rows, groups], from the parts besides the codes."""
    if isinstance(format, Affine):
        return format.levels(levels)
    if isinstance(format, NVFP4):
        return from_e4m3(levels["scales"]) * levels["row_scales"], None
    return levels["row_scales"], None


def divide(values: Values, scales: Values) -> Values:
    """A scale of zero makes any unit as good as another."""
    return values / numpy_for(scales).where(scales == 0, np.float32(1), scales)


def nearest_units(format: Encodable, x: Values) -> Values:
    xp = numpy_for(x)
    if isinstance(format, Affine):
        return xp.rint(x).clip(-format.zero, 2**format.bits - 1 - format.zero)
    if isinstance(format, Float8):
        return from_e4m3(to_e4m3(x))
    x = x.clip(-E2M1_MAX, E2M1_MAX)  # E2M1 takes two steps from each power of two to the next
    step = (xp.maximum(abs(x), 1).view(np.int32) & _EXPONENT_BITS).view(np.float32) / 2
    return xp.rint(x / step) * step


def codes_of(format: Encodable, units: Values) -> Any:
    """The part that holds units [rows, columns]."""
    if isinstance(format, Affine):
        return bitplanes.pack((units + format.zero).astype(np.uint8), format.bits)
    return bitplanes.pack(to_e2m1(units), 4) if isinstance(format, NVFP4) else to_e4m3(units)
