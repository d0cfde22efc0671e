"""Weights stored as small integers with a scale for each group."""

from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant import bitplanes


class Affine(Struct, frozen=True, omit_defaults=True, tag="affine"):
    """`scale * code - min` in groups of columns, or `scale * (code - zero)` without mins.

    With several groups to a block, scales and mins have two levels, as in GGUF's k-quants:
    a float16 for the block times an int8 factor for the group.
    """

    bits: Literal[2, 3, 4, 5, 6, 8]
    group: int
    groups_per_block: int = 1
    has_min: bool = False
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"
    zero_points: bool = False  # a min is the scale times a byte, the code that stands for 0
    nibble_factors: bool = False  # a group's two factors share a byte, the scale's in its low half

    @property
    def name(self) -> str:
        levels = f"x{self.groups_per_block}" if self.groups_per_block > 1 else ""
        offset = "-zp" if self.zero_points else "-min" if self.has_min else ""
        scales = "" if self.scale_type == "float16" else f"-{self.scale_type}"
        return f"int{self.bits}-g{self.group}{levels}{offset}{'4' * self.nibble_factors}{scales}"

    @property
    def block(self) -> int:
        return max(self.group * self.groups_per_block, bitplanes.CHUNK)

    @property
    def zero(self) -> int:
        return 0 if self.has_min else 2 ** (self.bits - 1)

    def parts(self, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        rows, columns = shape
        levels = ["scale", "min"] if self.has_min and not self.zero_points else ["scale"]
        groups = (rows, columns // self.group)
        blocks = (rows, groups[1] // self.groups_per_block)
        parts = {f"{n}s": ShapeDtypeStruct(blocks, jnp.dtype(self.scale_type)) for n in levels}
        if self.zero_points:
            parts["zeros"] = ShapeDtypeStruct(groups, np.uint8)
        elif self.nibble_factors:
            parts["factors"] = ShapeDtypeStruct(groups, np.uint8)
        elif self.groups_per_block > 1:
            parts |= {f"{level}_factors": ShapeDtypeStruct(groups, np.int8) for level in levels}
        return parts | {"codes": ShapeDtypeStruct((rows, columns * self.bits // 32), np.uint32)}

    def levels(self, parts: Mapping[str, Any]) -> tuple[Any, Any]:
        """Each group's scale and its min (or None), in float32."""

        def per_group(level: str, nibble: int) -> Any:
            values = parts[f"{level}s"].view(jnp.dtype(self.scale_type)).astype(np.float32)
            if self.nibble_factors:
                return times_factors(values, parts["factors"] >> 4 * nibble & 15)
            if self.groups_per_block > 1:
                return times_factors(values, parts[f"{level}_factors"])
            return values

        scales = per_group("scale", 0)
        if self.zero_points:
            return scales, scales * parts["zeros"]
        return scales, per_group("min", 1) if self.has_min else None

    def decode(self, parts: Mapping[str, Any]) -> Any:
        scales, mins = self.levels(parts)
        codes = bitplanes.unpack(parts["codes"], self.bits).astype(np.float32)
        groups = codes.reshape(*scales.shape, self.group)
        if self.zero_points:  # subtracted first, as a min can need more bits than a float32 has
            return (scales[..., None] * (groups - parts["zeros"][..., None])).reshape(codes.shape)
        values = scales[..., None] * (groups - self.zero)
        return (values if mins is None else values - mins[..., None]).reshape(codes.shape)


def times_factors(blocks: Any, factors: Any) -> Any:
    """Each block's level times the factors of its groups."""
    if blocks.shape == factors.shape:  # a CPU kernel reads one group at a time
        return blocks * factors
    return (blocks[..., None] * factors.reshape(*blocks.shape, -1)).reshape(factors.shape)
