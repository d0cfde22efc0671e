"""Arithmetic on indices in few operations. A program has it in every layer, and compiles each."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def divide(x: Array, by: int) -> tuple[Array, Array]:
    """`divmod` of what is not negative. The results are unsigned, so indexing never wraps them."""
    x, divisor = x.astype(jnp.uint32), np.uint32(by)
    return lax.div(x, divisor), lax.rem(x, divisor)
