"""How the keys and values of one page are stored."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import ShapeDtypeStruct

PAGE_TOKENS = 64


@dataclass(frozen=True)
class KVFormat:
    name: str
    dtype: str

    def block(self, kv_heads: int, head_dim: int) -> ShapeDtypeStruct:
        """Unsigned integers, as XLA:CPU widens a whole bfloat16 arena to update one row of it."""
        storage = jnp.dtype(f"uint{8 * jnp.dtype(self.dtype).itemsize}")
        return ShapeDtypeStruct((2, kv_heads, PAGE_TOKENS, head_dim), storage)


KV_FORMATS = {f.name: f for f in [KVFormat("float32", "float32"), KVFormat("bf16", "bfloat16")]}
