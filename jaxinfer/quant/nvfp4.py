"""Weights stored as NVFP4."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from jax import ShapeDtypeStruct
from msgspec import Struct

from jaxinfer.quant import bitplanes
from jaxinfer.quant.minifloats import DOUBLED_E2M1, from_e2m1, from_e4m3


class NVFP4(Struct, frozen=True, tag="nvfp4"):
    """E2M1 codes, times an E4M3 scale for each 16 columns, times a float32 scale for the row."""

    name: ClassVar[str] = "nvfp4"
    group: ClassVar[int] = 16
    block: ClassVar[int] = bitplanes.CHUNK
    values: ClassVar[tuple[int, ...]] = DOUBLED_E2M1

    def parts(self, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        rows, columns = shape
        return {
            "row_scales": ShapeDtypeStruct((rows, 1), np.float32),
            "scales": ShapeDtypeStruct((rows, columns // self.group), np.uint8),
            "codes": ShapeDtypeStruct((rows, columns // 8), np.uint32),
        }

    def levels(self, parts: Mapping[str, Any]) -> tuple[Any, None]:
        """As for a `Table`: each group's scale for `values`, without the row's."""
        return from_e4m3(parts["scales"]) / 2, None

    def decode(self, parts: Mapping[str, Any]) -> Any:
        scales = from_e4m3(parts["scales"]) * parts["row_scales"]
        values = from_e2m1(bitplanes.unpack(parts["codes"], 4)).reshape(*scales.shape, self.group)
        return (values * scales[..., None]).reshape(len(scales), -1)
