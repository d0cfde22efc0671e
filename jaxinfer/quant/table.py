"""Weights stored as 4-bit indices into a fixed table, with a scale for each group."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from jax import ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant import bitplanes
from jaxinfer.quant.affine import times_factors
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.minifloats import DOUBLED_E2M1

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Table(Struct, frozen=True, tag="table"):
    """`scale * values[code]`.

    A scale is a float16 (iq4_nl), a float16 for 256 columns times a 6-bit factor (iq4_xs), or a
    power of two held in one byte (mxfp4).
    """

    name: Literal["iq4_nl", "iq4_xs", "mxfp4"]

    group: ClassVar[int] = 32

    @property
    def values(self) -> tuple[int, ...]:
        return DOUBLED_E2M1 if self.name == "mxfp4" else _IQ4

    @property
    def block(self) -> int:
        return 256 if self.name == "iq4_xs" else self.group

    def parts(self, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        rows, columns = shape
        scale_type = np.uint8 if self.name == "mxfp4" else np.float16
        parts = {"scales": ShapeDtypeStruct((rows, columns // self.block), scale_type)}
        if self.block > self.group:
            parts["scale_factors"] = ShapeDtypeStruct((rows, columns // self.group), np.int8)
        return parts | {"codes": ShapeDtypeStruct((rows, columns // 8), np.uint32)}

    def levels(self, parts: Mapping[str, Any]) -> tuple[Any, None]:
        """Each group's scale in float32 and, unlike `Affine`, never a min."""
        if self.name == "mxfp4":  # 2^(byte - 128), of which the first two are subnormal
            byte = parts["scales"].astype(np.uint32)
            bits = (byte >= 2) * (byte - 1 << 23) + (byte < 2) * (byte + 1 << 21)
            return bits.view(np.float32), None
        scales = parts["scales"].view(np.float16).astype(np.float32)
        two_levels = self.block > self.group
        return times_factors(scales, parts["scale_factors"]) if two_levels else scales, None

    def decode(self, parts: Mapping[str, Any]) -> Any:
        scales, _ = self.levels(parts)
        codes = bitplanes.unpack(parts["codes"], 4)
        table = numpy_for(codes).array(self.values, np.float32)
        values = table[codes].reshape(*scales.shape, self.group)
        return (scales[..., None] * values).reshape(codes.shape)
