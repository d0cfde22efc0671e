"""Weights stored as plain floating-point numbers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from msgspec import Struct


class Floats(Struct, frozen=True, tag="floats"):
    dtype: Literal["float32", "float16", "bfloat16"]

    block: ClassVar[int] = 1

    @staticmethod
    def of(dtype: Any) -> "Floats":
        return Floats(dtype.name)

    @property
    def name(self) -> str:
        return self.dtype

    def parts(self, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        return {"values": ShapeDtypeStruct(shape, jnp.dtype(self.dtype))}

    def decode(self, parts: Mapping[str, Any]) -> Any:
        """The values may also arrive as unsigned integers with the same bits."""
        return parts["values"].view(jnp.dtype(self.dtype)).astype(jnp.float32)
