"""Random matrices in each format, with their values worked out independently, in float64."""

from functools import partial

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Table, Tensor, bitplanes
from jaxinfer.quant.quantize import with_offsets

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
    Float8(32),
    NVFP4(),
    Affine(4, 32, has_min=True),
    Affine(5, 32, has_min=True),
    Affine(2, 16, 16, has_min=True, nibble_factors=True),
    Affine(3, 16, 16),
    Affine(5, 32, 8, has_min=True),
    Table("iq4_nl"),
    Table("iq4_xs"),
    Table("mxfp4"),
    Affine(4, 16, has_min=True, zero_points=True),
    Affine(4, 32, scale_type="float32"),
    Affine(4, 128, has_min=True, zero_points=True),
    Affine(8, 16, scale_type="float32"),
    Affine(8, 64, has_min=True, scale_type="float32", zero_points=True),
    Affine(8, 128, scale_type="bfloat16"),
]
# These differ from those above only in their tables and widths, so few of their cases always run.
VARIANTS = [
    Affine(3, 32),
    Affine(6, 32),
    Affine(2, 256),
    Affine(5, 32, 8, has_min=True, nibble_factors=True),
    Table("iq2_xs"),
    Table("iq3_xxs"),
    Table("iq1_s"),
]
FORMATS += VARIANTS
# Each width of code and each size of block that the quantizer makes, and each table of a lattice.
# Where its block allows, the number of columns is no multiple of 128.
CONVERTED = [(Affine(bits, 32), 352) for bits in (2, 3, 5, 6)]
CONVERTED += [
    (with_offsets(bits, groups), 3 * 32 * groups)
    for groups, bits in enumerate([2, 4, 3, 5, 6, 2, 4, 3], start=3)
]
CONVERTED += [
    (Table(name), 512) for name in ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq3_xxs", "iq3_s")
]

# By the upper half of each table, from the `gguf` package, in the units of its scales.
_LATTICES = {
    "iq2_xxs": np.pad(gguf.quants.IQ2_XXS.grid_map, (0, 5), "edge") / 8,
    "iq2_xs": np.pad(gguf.quants.IQ2_XS.grid_map, (0, 5), "edge") / 8,
    "iq3_xxs": np.array(gguf.quants.IQ3_XXS.grid_map) / 4,
    "iq3_s": np.array(gguf.quants.IQ3_S.grid_map),
    "iq1_s": np.array(gguf.quants.IQ3_S.grid_map) / 8,
    "iq1_m": np.array(gguf.quants.IQ3_S.grid_map) / 8,
}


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

    bits = 4 if isinstance(format, Table) else format.bits
    codes = random.integers(2**bits, size=shape, dtype=np.uint8)
    codes[-1] = 2**bits - 1  # the largest sums
    parts, layout = {"codes": bitplanes.pack(codes, bits)}, format.parts(shape)

    def draw(name, values):
        """Stores a part, and gives its value for each weight."""
        parts[name] = values(size=layout[name].shape).astype(layout[name].dtype)
        return parts[name].astype(np.float64).repeat(columns // layout[name].shape[1], axis=1)

    def level(name, size):
        if f"{name}_factors" not in layout:
            return draw(f"{name}s", partial(random.normal, 0, size))
        blocks = draw(f"{name}s", partial(random.normal, 0, size / 64))
        limit = 32 if isinstance(format, Table) else 128
        return blocks * draw(f"{name}_factors", partial(random.integers, -limit, limit))

    if format == Table("mxfp4"):
        values = E2M1[codes] * 2 ** (draw("scales", partial(random.integers, 120, 130)) - 127)
    elif (upper := _LATTICES.get(format.name)) is not None:
        values = level("scale", 1 / upper[-1]) * np.concatenate([-upper[::-1], upper])[codes]
    elif isinstance(format, Table):
        values = level("scale", 1 / 128) * np.array(gguf.quants.IQ4_NL.kvalues)[codes]
    elif format.nibble_factors:
        high, low = np.divmod(draw("factors", partial(random.integers, 256)), 16)
        sizes = np.array([0.04, 0.06])  # smaller for more codes, which then still reach below zero
        scale = draw("scales", partial(random.uniform, *sizes / 2 ** (bits - 2)))
        minimum = draw("mins", partial(random.uniform, *sizes))
        values = scale * low * codes - minimum * high
    elif format.zero_points:
        values = level("scale", 2**-bits) * (
            codes - draw("zeros", partial(random.integers, 2**bits))
        )
    elif format.has_min:
        values = level("scale", 2**-bits) * codes - level("min", 1)
    else:
        values = level("scale", 2**-bits) * (codes - 2.0 ** (bits - 1))
    return Tensor(format, shape, parts), values


def arranged(ops, matrix, shape=None):
    store = ops.store({"matrix": (matrix.format, shape or matrix.shape)}, {})
    arrays = store.fill([("matrix", matrix)], jax.devices()[0])
    assert [(a.shape, a.dtype) for a in arrays] == [(a.shape, a.dtype) for a in store.arrays]
    return store.open(arrays)["matrix"]
