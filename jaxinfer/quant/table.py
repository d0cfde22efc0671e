"""Weights stored as 4-bit indices into a fixed table, with a scale for each group."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant import bitplanes
from jaxinfer.quant.affine import times_factors
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.minifloats import DOUBLED_E2M1


def _mirrored(*sizes: int) -> tuple[int, ...]:
    """A table from its upper half, whose last entry is repeated if it is short."""
    upper = (*sizes, *[sizes[-1]] * (8 - len(sizes)))
    return (*(-size for size in reversed(upper)), *upper)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ3, _IQ2 = _mirrored(4, 12, 20, 28, 36, 44, 52, 62), _mirrored(8, 25, 43)
_ODD = _mirrored(*range(1, 16, 2))


class _Kind(NamedTuple):
    values: tuple[int, ...]
    group: int = 32
    block: int = 256
    gain: float = 1  # a power of two on every scale, which keeps the values whole


_KINDS = {
    "iq4_nl": _Kind(_IQ4, block=32),
    "iq4_xs": _Kind(_IQ4),
    "mxfp4": _Kind(DOUBLED_E2M1, block=32),
    "iq3_s": _Kind(_ODD),
    "iq3_xxs": _Kind(_IQ3, gain=1 / 4),
    "iq2_xs": _Kind(_IQ2, group=16, gain=1 / 8),
    "iq2_xxs": _Kind(_IQ2, gain=1 / 8),
    "iq1_m": _Kind(_ODD, group=16, gain=1 / 8),
    "iq1_s": _Kind(_ODD, gain=1 / 8),
}


class Table(Struct, frozen=True, tag="table"):
    """`scale * values[code]`.

    A scale is a float16 (iq4_nl), a power of two held in one byte (mxfp4), or else a float16 for
    256 columns times a factor for the group.
    """

    name: Literal[
        "iq4_nl", "iq4_xs", "mxfp4", "iq3_s", "iq3_xxs", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"
    ]

    @property
    def values(self) -> tuple[int, ...]:
        return _KINDS[self.name].values

    @property
    def group(self) -> int:
        return _KINDS[self.name].group

    @property
    def block(self) -> int:
        return _KINDS[self.name].block

    @property
    def is_mirrored(self) -> bool:
        """Whether its lower half is the upper one negated, as for IQ1, IQ2 and IQ3."""
        return self.values == _mirrored(*self.values[8:])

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
        scales, gain = parts["scales"].view(np.float16).astype(np.float32), _KINDS[self.name].gain
        scales = scales if gain == 1 else scales * gain
        two_levels = self.block > self.group
        return times_factors(scales, parts["scale_factors"]) if two_levels else scales, None

    def decode(self, parts: Mapping[str, Any]) -> Any:
        scales, _ = self.levels(parts)
        codes = bitplanes.unpack(parts["codes"], 4)
        table = numpy_for(codes).array(self.values, np.float32)
        values = table[codes].reshape(*scales.shape, self.group)
        return (scales[..., None] * values).reshape(codes.shape)
