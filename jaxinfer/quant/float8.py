"""Weights stored as FP8, and the rounding of their inputs."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant.minifloats import E4M3_MAX, from_e4m3


class Float8(Struct, frozen=True, tag="fp8"):
    """E4M3 codes times a float32 scale for each row, or for each group of a row's columns.

    A scale for a whole tensor, or for a block of several rows, is repeated for each row.
    """

    group: int | None = None
    fp8_inputs: bool = False  # whether a back end with FP8 products may use `round_inputs`

    @property
    def name(self) -> str:
        return f"fp8-g{self.group}" if self.group else "fp8"

    @property
    def block(self) -> int:
        return self.group or 1

    def parts(self, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        rows, columns = shape
        scales = ShapeDtypeStruct((rows, columns // (self.group or columns)), np.float32)
        codes = ShapeDtypeStruct(shape, np.uint8)
        return {"scales" if self.group else "row_scales": scales, "codes": codes}

    def decode(self, parts: Mapping[str, Any]) -> Any:
        scales, codes = parts["scales" if self.group else "row_scales"], parts["codes"]
        return (from_e4m3(codes).reshape(*scales.shape, -1) * scales[..., None]).reshape(
            codes.shape
        )


def round_inputs(x: Array) -> tuple[Array, Array]:
    """E4M3 values [tokens, columns] and float32 scales [tokens, 1], whose product is near `x`."""
    x = x.astype(np.float32)
    scales = jnp.abs(x).max(axis=-1, keepdims=True) / E4M3_MAX
    scales = jnp.maximum(scales, np.finfo(np.float32).tiny)  # padding is all zeros
    return (x / scales).clip(-E4M3_MAX, E4M3_MAX).astype(jnp.float8_e4m3fn), scales
