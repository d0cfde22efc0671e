"""The rotation of quantized KV: Sylvester's Hadamard matrix, made orthonormal.

Each 64 columns of the result are a sum and difference of all 64s, turned by the tensor cores.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.layouts import iota, load

SIDE = 64


def write_matrix(gpu: Architecture, matrix: Any) -> None:
    """Into a [SIDE, SIDE] operand of 16-bit floats, or for smaller heads a narrower one."""
    parity = iota(matrix, 0) & iota(matrix, 1)
    for shift in (4, 2, 1):
        parity ^= parity >> shift
    matrix[...] = (1 - 2 * (parity & 1)).astype(jnp.float32).astype(matrix.dtype)
    gpu.commit()


def rotated(gpu: Architecture, rows: Any, matrix: Any, piece: Any) -> Array:
    """SIDE of the columns that rotating [64, dim] in shared memory gives, in float32."""
    dim, side = rows.shape[1], matrix.shape[1]
    matrix = matrix.at[:side]
    x = load(rows.at[:, :side]).astype(jnp.float32)
    for n in range(1, dim // side):
        other = load(rows.at[:, n * side : (n + 1) * side]).astype(jnp.float32)
        both = n & piece  # of two bits, as a head has up to four pieces
        x += other * jnp.float32(1 - 2 * ((both ^ both >> 1) & 1))
    high = x.astype(matrix.dtype)  # two terms keep twice the bits
    low = (x - high.astype(jnp.float32)).astype(matrix.dtype)
    return gpu.add_product(gpu.product(high, matrix), low, matrix) * dim**-0.5
