"""The rotation of quantized KV: Sylvester's Hadamard matrix, made orthonormal.

The tensor cores turn each 64 columns, and sums and differences of those do the rest.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.hopper import iota

SIDE = 64


def write_matrix(matrix: Any) -> None:
    """Into a [SIDE, SIDE] operand of 16-bit floats."""
    parity = iota(matrix, 0) & iota(matrix, 1)
    for shift in (4, 2, 1):
        parity ^= parity >> shift
    matrix[...] = (1 - 2 * (parity & 1)).astype(jnp.float32).astype(matrix.dtype)
    plgpu.commit_smem()


def rotate(x: Array, matrix: Any) -> Array:
    """Each row of float32 [64, dim]."""

    def multiply(piece: Array, sums: Any) -> Array:
        high = piece.astype(matrix.dtype)  # two terms keep twice the bits
        for term in (high, (piece - high.astype(jnp.float32)).astype(matrix.dtype)):
            plgpu.wgmma(sums, term, matrix)
            plgpu.wgmma_wait(0)
        return sums[...]

    def turned(x: Array) -> Array:
        if x.shape[1] == SIDE:
            return pl.run_scoped(partial(multiply, x), plgpu.ACC((len(x), SIDE), jnp.float32))
        half = x.shape[1] // 2
        left, right = x[:, :half], x[:, half:]
        return jnp.concatenate([turned(left + right), turned(left - right)], axis=1)

    return turned(x) * x.shape[1] ** -0.5
