"""The rotation of quantized KV: Sylvester's Hadamard matrix, made orthonormal.

Each 64 columns of the result are a sum and difference of all 64s, turned by the tensor cores.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.hopper import iota, load

SIDE = 64


def write_matrix(matrix: Any) -> None:
    """Into a [SIDE, SIDE] operand of 16-bit floats."""
    parity = iota(matrix, 0) & iota(matrix, 1)
    for shift in (4, 2, 1):
        parity ^= parity >> shift
    matrix[...] = (1 - 2 * (parity & 1)).astype(jnp.float32).astype(matrix.dtype)
    plgpu.commit_smem()


def rotated(rows: Any, matrix: Any, piece: int) -> Array:
    """SIDE of the columns that rotating [64, dim] in shared memory gives, in float32."""
    dim = rows.shape[1]
    x = load(rows.at[:, :SIDE]).astype(jnp.float32)
    for n in range(1, dim // SIDE):
        other = load(rows.at[:, n * SIDE : (n + 1) * SIDE]).astype(jnp.float32)
        x = x - other if (n & piece).bit_count() % 2 else x + other

    def multiply(sums: Any) -> Array:
        high = x.astype(matrix.dtype)  # two terms keep twice the bits
        for term in (high, (x - high.astype(jnp.float32)).astype(matrix.dtype)):
            plgpu.wgmma(sums, term, matrix)
            plgpu.wgmma_wait(0)
        return sums[...]

    return pl.run_scoped(multiply, plgpu.ACC((len(x), SIDE), jnp.float32)) * dim**-0.5
