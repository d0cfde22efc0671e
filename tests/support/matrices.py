"""Random matrices in each format, with their values worked out independently, in float64."""

import jax.numpy as jnp
import numpy as np

from jaxinfer.quant import Affine, Floats, Tensor, bitplanes

FORMATS = [
    Floats("float32"),
    Floats("float16"),
    Floats("bfloat16"),
    Affine(4, 32),
    Affine(5, 32),
    Affine(8, 32),
    Affine(4, 32, 8, has_min=True),
    Affine(6, 16, 16),
]


def random_matrix(format, shape, seed=0):
    random = np.random.default_rng(seed)
    if isinstance(format, Floats):
        values = random.standard_normal(shape).astype(jnp.dtype(format.dtype))
        values[0, :2] = [3e-6, -5e-7]  # subnormal in float16
        return Tensor.of_floats(values), values.astype(np.float64)

    rows, columns = shape
    codes = random.integers(2**format.bits, size=shape, dtype=np.uint8)
    codes[-1] = 2**format.bits - 1  # the largest sums
    parts = {"codes": bitplanes.pack(codes, format.bits)}

    def level(name, size):
        blocks = size * random.standard_normal((rows, columns // format.block))
        parts[f"{name}s"] = blocks.astype(np.float16)
        values = parts[f"{name}s"].astype(np.float64).repeat(format.block, axis=1)
        if format.groups_per_block == 1:
            return values
        factors = random.integers(-128, 128, (rows, columns // format.group), dtype=np.int8)
        parts[f"{name}_factors"] = factors
        return values * factors.repeat(format.group, axis=1)

    size = 1 if format.groups_per_block == 1 else 1 / 64
    scale = level("scale", size / 2**format.bits)
    offset = level("min", size) if format.has_min else scale * 2 ** (format.bits - 1)
    return Tensor(format, shape, parts), scale * codes - offset


def arranged(ops, matrix):
    parts = ops.arrange(matrix)
    promised = ops.layout(matrix.format, matrix.shape)
    assert {k: (v.shape, v.dtype) for k, v in parts.items()} == {
        k: (v.shape, v.dtype) for k, v in promised.items()
    }
    return Tensor(matrix.format, matrix.shape, parts)
