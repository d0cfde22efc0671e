"""Random matrices in each format, with their values worked out independently, in float64."""

import jax.numpy as jnp
import numpy as np

from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Tensor, bitplanes

FORMATS = [
    Floats("float32"),
    Floats("float16"),
    Floats("bfloat16"),
    Affine(4, 32),
    Affine(5, 32),
    Affine(8, 32),
    Affine(4, 32, 8, has_min=True),
    Affine(6, 16, 16),
    Float8(),
    Float8(128),
    NVFP4(),
]


def minifloat(exponent_bits, mantissa_bits):
    """The value of each code, from the OCP specification's formula."""
    exponent, mantissa = np.divmod(
        np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits
    )
    bias = 2 ** (exponent_bits - 1) - 1
    size = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([size, -size])


E4M3, E2M1 = minifloat(4, 3), minifloat(2, 1)


def random_matrix(format, shape, seed=0):
    random = np.random.default_rng(seed)
    if isinstance(format, Floats):
        values = random.standard_normal(shape).astype(jnp.dtype(format.dtype))
        values[0, :2] = [3e-6, -5e-7]  # subnormal in float16
        return Tensor.of_floats(values), values.astype(np.float64)

    rows, columns = shape
    if isinstance(format, Float8):
        codes = (random.integers(127, size=shape) | random.integers(2, size=shape) << 7).astype(
            "u1"
        )
        scales = random.uniform(1e-3, 1e-2, (rows, columns // (format.group or columns))).astype(
            "f"
        )
        parts = {"scales" if format.group else "row_scales": scales, "codes": codes}
        return Tensor(format, shape, parts), E4M3[codes] * scales.repeat(format.group or columns, 1)
    if isinstance(format, NVFP4):
        codes = random.integers(16, size=shape, dtype=np.uint8)
        scales = random.integers(127, size=(rows, columns // 16), dtype=np.uint8)
        row_scales = random.choice(np.float32([2**-9, 2**-8]), (rows, 1))
        parts = {"row_scales": row_scales, "scales": scales, "codes": bitplanes.pack(codes, 4)}
        return Tensor(format, shape, parts), E2M1[codes] * E4M3[scales].repeat(16, 1) * row_scales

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
