"""The number formats of the KV cache. Each head of each token is quantized by itself."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxinfer.quant.minifloats import (
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    Conversions,
    to_e2m1,
)

PAGE_TOKENS = 64
PLANE_WORDS = 8  # a quantized token is stored in planes of this many 16-bit words


@dataclass(frozen=True)
class Encoding:
    """How the keys, or the values, are quantized."""

    codes: Literal["int8", "fp8", "nvfp4"]
    rotated: bool  # by a Hadamard matrix, which spreads outliers over the whole head

    def groups(self, dim: int) -> int:
        """How many scales a head has."""
        return {"int8": -(-dim // 64), "fp8": 1, "nvfp4": dim // 16}[self.codes]

    def code_words(self, dim: int) -> int:
        return dim // 4 if self.codes == "nvfp4" else dim // 2

    def scale_words(self, dim: int) -> int:
        return self.groups(dim) // 2 if self.codes == "nvfp4" else self.groups(dim)

    def rotate(self, x: Array) -> Array:
        """Its own inverse."""
        return jnp.matmul(x, _hadamard(x.shape[-1]), precision="highest") if self.rotated else x

    def quantize(self, x: Array) -> tuple[Array, Array]:
        """A uint8 code for each number, and each group's scale: float16, or an E4M3 code."""
        groups = self.rotate(x).reshape(*x.shape[:-1], self.groups(x.shape[-1]), -1)
        codes, scales = self.quantize_part(groups, jnp.abs(groups).max(axis=-1))
        return codes.reshape(x.shape), scales

    def quantize_part(
        self, part: Array, largest: Array, e4m3: Conversions = E4M3
    ) -> tuple[Array, Array]:
        """The same for a last axis within one group, rotated. GPU kernels run this too."""

        def divided_by(scale: Array) -> Array:
            return _divide(part, lax.broadcast_in_dim(scale, part.shape, range(scale.ndim)))

        if self.codes == "nvfp4":
            scale = e4m3.narrow(jnp.maximum(_divide(largest, E2M1_MAX), 2**-9))
            return to_e2m1(divided_by(e4m3.widen(scale))), scale
        scale = _divide(largest, E4M3_MAX if self.codes == "fp8" else 127).astype(jnp.float16)
        scaled = divided_by(jnp.where(scale == 0, 1, scale).astype(jnp.float32))
        if self.codes == "fp8":
            return e4m3.narrow(scaled), scale
        return (jnp.rint(scaled).clip(-127, 127) + 128).astype(jnp.uint8), scale


def _divide(a: Array, b: Array | float) -> Array:
    """A compiler may multiply by a reciprocal instead. Rounding off three bits restores a tie."""
    quotient = a / b
    bits = quotient.view(jnp.int32)
    rounded = (bits + 3 + (bits >> 3 & 1)) & -8
    return jnp.where(jnp.isnan(quotient), quotient, rounded.view(jnp.float32))


@cache
def _hadamard(dim: int) -> Any:
    """Sylvester's, made orthonormal."""
    parity = np.bitwise_count(np.arange(dim)[:, None] & np.arange(dim)) % 2
    return (np.where(parity, -1, 1) / np.sqrt(dim)).astype(np.float32)


@dataclass(frozen=True)
class FloatKV:
    name: str
    dtype: str

    def supports(self, head_dim: int) -> bool:
        return True

    def block(self, kv_heads: int, head_dim: int) -> ShapeDtypeStruct:
        """Unsigned integers, as XLA:CPU widens a whole bfloat16 array to update one row of it."""
        storage = jnp.dtype(f"uint{8 * jnp.dtype(self.dtype).itemsize}")
        return ShapeDtypeStruct((kv_heads, 2, PAGE_TOKENS, head_dim), storage)


@dataclass(frozen=True)
class QuantizedKV:
    name: str
    keys: Encoding
    values: Encoding

    def supports(self, head_dim: int) -> bool:
        return head_dim >= 32 and head_dim.bit_count() == 1

    def block(self, kv_heads: int, head_dim: int) -> ShapeDtypeStruct:
        words = sum(
            e.code_words(head_dim) + e.scale_words(head_dim) for e in (self.keys, self.values)
        )
        planes = -(-words // PLANE_WORDS)
        return ShapeDtypeStruct((kv_heads, planes, PAGE_TOKENS, PLANE_WORDS), jnp.uint16)


KVFormat = FloatKV | QuantizedKV

_ALL: list[KVFormat] = [
    FloatKV("float32", "float32"),
    FloatKV("bf16", "bfloat16"),
    QuantizedKV("int8", Encoding("int8", rotated=True), Encoding("int8", rotated=False)),
    QuantizedKV("fp8", Encoding("fp8", rotated=True), Encoding("fp8", rotated=False)),
    QuantizedKV("k8v4", Encoding("fp8", rotated=True), Encoding("nvfp4", rotated=True)),
    QuantizedKV("nvfp4", Encoding("nvfp4", rotated=True), Encoding("nvfp4", rotated=True)),
]
KV_FORMATS = {format.name: format for format in _ALL}
