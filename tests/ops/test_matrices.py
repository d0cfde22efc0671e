import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.ops.cpu import CpuKernels
from jaxinfer.quant import NVFP4, Affine, Float8, Floats
from tests.support.matrices import FORMATS, arranged, random_matrix

each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def operands(ops, format, x, values):
    """The operands after the rounding that this back end declares, so the bound can be tight."""
    if getattr(ops, "operands", None) == "bfloat16":
        return (a.astype(np.float32).astype(jnp.bfloat16).astype(np.float64) for a in (x, values))
    if isinstance(ops, CpuKernels) and not ops.exact and not isinstance(format, Floats | Float8):
        chunks = x.reshape(len(x), -1, 32)
        scale = np.abs(chunks).max(axis=2, keepdims=True) / np.float32(127)
        x = (np.rint(chunks * (1 / np.maximum(scale, 1e-30))) * scale).reshape(x.shape)
    return x.astype(np.float64), values


def decodes_to_float16(ops, format):
    return hasattr(ops, "tuning") and not isinstance(format, Floats)


def assert_product(ops, format, actual, x, values):
    if decodes_to_float16(ops, format):  # x, scales and weights each round by up to 2^-11
        bound = 4e-3 * np.sqrt(x.astype(np.float64) ** 2 @ values.T**2)
    else:
        x, values = operands(ops, format, x, values)
        bound = 2e-6 * np.abs(x) @ np.abs(values).T + 1e-30
    np.testing.assert_array_less(np.abs(np.asarray(actual) - x @ values.T), bound)


@each_format
@pytest.mark.parametrize(
    ("rows", "columns", "bucket", "counts"),
    [
        (7, 256, 7, [0, 1, 2, 3, 4, 5, 6, 7]),
        (203, 1280, 1, [1]),
        (7, 1280, 2, [2]),
        (203, 768, 300, [13, 300]),
    ],
)
def test_project(ops, format, rows, columns, bucket, counts):
    matrix, values = random_matrix(format, (rows, columns))
    weight, project = arranged(ops, matrix), jax.jit(ops.project)
    x = np.random.default_rng(1).standard_normal((bucket, columns), np.float32)
    x[2:3, :64] = 0
    if not decodes_to_float16(ops, format):  # whose bound is for errors of independent sign
        x[1:2] = 1  # the largest int8 sums
    for count in counts:
        padded = np.where(np.arange(bucket)[:, None] < count, x, np.nan)
        (out,) = project(padded, [weight], np.int32(count))
        if count:
            assert_product(ops, format, np.asarray(out)[:count], x[:count], values)


@pytest.mark.parametrize("format", [Affine(4, 32), Float8(), NVFP4()], ids=lambda f: f.name)
def test_several_weights_of_an_odd_width_and_activations_of_any_size(ops, format):
    pairs = [random_matrix(format, (rows, 576), rows) for rows in (130, 64, 200)]
    x = (np.random.default_rng(1).standard_normal((3, 576)) * [[1e-2], [1], [2e5]]).astype("f")
    outs = jax.jit(ops.project)(x, [arranged(ops, matrix) for matrix, _ in pairs], np.int32(3))
    for out, (_, values) in zip(outs, pairs, strict=True):
        assert_product(ops, format, out, x, values)


def test_one_call_takes_weights_of_different_formats_and_sizes(ops):
    pairs = [random_matrix(format, (40 + 30 * i, 256), i) for i, format in enumerate(FORMATS[2:7])]
    x = np.random.default_rng(1).standard_normal((5, 256), np.float32)
    outs = jax.jit(ops.project)(x, [arranged(ops, matrix) for matrix, _ in pairs], np.int32(5))
    for out, (matrix, values) in zip(outs, pairs, strict=True):
        assert_product(ops, matrix.format, out, x, values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_only(ops, bad):
    matrix, _ = random_matrix(FORMATS[3], (16, 64))
    x = np.ones((2, 64), np.float32)
    x[0, 37] = bad
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(2))
    assert not np.isfinite(out[0]).any()
    assert np.isfinite(out[1]).all()


@each_format
def test_embed(ops, format):
    matrix, values = random_matrix(format, (75, 512))
    ids = np.array([74, 0, 17, 17, 32, 999], np.int32)
    out = jax.jit(ops.embed)(arranged(ops, matrix), ids, np.int32(5))
    if isinstance(format, Floats):
        _, values = operands(ops, format, values, values)
    rounding = 2**-10 * np.abs(values).max() if decodes_to_float16(ops, format) else 0
    np.testing.assert_allclose(np.asarray(out)[:5], values[ids[:5]].astype("f"), 0, rounding)
