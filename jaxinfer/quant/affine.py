"""Weights stored as small integers with a scale for each group."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from jax import ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant import bitplanes


class Affine(Struct, frozen=True, tag="affine"):
    """`scale * code - min` in groups of columns, or `scale * (code - zero)` without mins.

    With several groups to a block, scales and mins have two levels, as in GGUF's k-quants:
    a float16 for the block times an int8 factor for the group.
    """

    bits: Literal[2, 3, 4, 5, 6, 8]
    group: int
    groups_per_block: int = 1
    has_min: bool = False

    @property
    def name(self) -> str:
        levels = f"x{self.groups_per_block}" if self.groups_per_block > 1 else ""
        return f"int{self.bits}-g{self.group}{levels}{'-min' if self.has_min else ''}"

    @property
    def block(self) -> int:
        return self.group * self.groups_per_block

    @property
    def zero(self) -> int:
        return 0 if self.has_min else 2 ** (self.bits - 1)

    def parts(self, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        rows, columns = shape
        levels = ["scale", "min"] if self.has_min else ["scale"]
        blocks = ShapeDtypeStruct((rows, columns // self.block), np.float16)
        groups = ShapeDtypeStruct((rows, columns // self.group), np.int8)
        parts = {f"{level}s": blocks for level in levels}
        if self.groups_per_block > 1:
            parts |= {f"{level}_factors": groups for level in levels}
        return parts | {"codes": ShapeDtypeStruct((rows, columns * self.bits // 32), np.uint32)}

    def levels(self, parts: Mapping[str, Any]) -> tuple[Any, Any]:
        """Each group's scale and its min (or None), in float32."""

        def per_group(level: str) -> Any:
            values = parts[f"{level}s"].view(np.float16).astype(np.float32)
            if self.groups_per_block == 1:
                return values
            factors = parts[f"{level}_factors"]
            return (values[..., None] * factors.reshape(*values.shape, -1)).reshape(factors.shape)

        return per_group("scale"), per_group("min") if self.has_min else None

    def decode(self, parts: Mapping[str, Any]) -> Any:
        scales, mins = self.levels(parts)
        codes = bitplanes.unpack(parts["codes"], self.bits).astype(np.float32)
        values = scales[..., None] * (codes.reshape(*scales.shape, self.group) - self.zero)
        return (values if mins is None else values - mins[..., None]).reshape(codes.shape)
