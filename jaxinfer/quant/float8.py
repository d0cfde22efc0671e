"""Weights stored as FP8."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant.minifloats import from_e4m3


class Float8(Struct, frozen=True, tag="fp8"):
    """E4M3 codes times a float32 scale for each row, or for each group of a row's columns.

    A scale for a whole tensor, or for a block of several rows, is repeated for each row.
    """

    group: int | None = None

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
