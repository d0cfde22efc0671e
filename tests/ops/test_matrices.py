import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.ops.cpu import CpuKernels
from jaxinfer.quant import Float8, Floats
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


def assert_product(ops, format, actual, x, values):
    x, values = operands(ops, format, x, values)
    bound = 2e-6 * np.abs(x) @ np.abs(values).T + 1e-30
    np.testing.assert_array_less(np.abs(np.asarray(actual) - x @ values.T), bound)


@each_format
@pytest.mark.parametrize(("rows", "columns"), [(7, 256), (203, 768)])
def test_project(ops, format, rows, columns):
    matrix, values = random_matrix(format, (rows, columns))
    weight, project = arranged(ops, matrix), jax.jit(ops.project)
    x = np.random.default_rng(1).standard_normal((103, columns), np.float32)
    x[0], x[2, :64] = 1, 0
    for count in [0, 1, 2, 3, 4, 5, 6, 7, 13, 103]:
        padded = np.where(np.arange(103)[:, None] < count, x, np.nan)
        (out,) = project(padded, [weight], np.int32(count))
        if count:
            assert_product(ops, format, np.asarray(out)[:count], x[:count], values)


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
    np.testing.assert_array_equal(np.asarray(out)[:5], values[ids[:5]].astype(np.float32))
