import jax
import numpy as np
import pytest
from scipy.special import expit, ndtr

from jaxinfer.ops import Gated, Normed
from jaxinfer.quant import Tensor
from tests.support.matrices import arranged


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected, count):
    np.testing.assert_allclose(np.asarray(actual)[:count], expected[:count], rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 7), (40, 577), (9, 3, 24)])
def test_rms_norm(ops, shape):
    x, weight, count = normal(*shape), normal(shape[-1], seed=1), shape[0] - 1
    wide = x.astype(np.float64)
    expected = wide / np.sqrt((wide**2).mean(axis=-1, keepdims=True) + 0.01) * weight
    out = jax.jit(ops.rms_norm, static_argnums=2)(x, weight, 0.01, np.int32(count))
    assert_close(out, expected, count)


def through_identity(ops, x, count, bias=None):
    """What `project` makes of its input."""
    if getattr(ops, "operands", None) == "bfloat16":
        pytest.skip("it rounds the result, and shares this code with the float32 reference")
    identity = arranged(
        ops, Tensor.of_floats(np.eye(jax.tree.leaves(x)[0].shape[1], dtype=np.float32))
    )
    return jax.jit(lambda w: ops.project(x, [w], np.int32(count), [bias]))(identity)[0]


@pytest.mark.parametrize("shape", [(2, 5), (30, 1001)])
@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid"])
def test_a_gated_input(ops, shape, activation):
    gate, up, count = 4 * normal(*shape), normal(*shape, seed=1), shape[0] - 1
    gate[0, :4] = [-1e4, -90, 90, 1e4]
    x = gate.astype(np.float64)
    gelu = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    expected = {"silu": x * expit(x), "gelu": gelu, "sigmoid": expit(x)}[activation] * up
    assert_close(through_identity(ops, Gated(gate, up, activation), count), expected, count)


def test_a_normed_input_and_a_bias(ops):
    x, weight, bias = normal(9, 77), normal(77, seed=1), normal(77, seed=2)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=1, keepdims=True) + 0.01) * weight
    assert_close(through_identity(ops, Normed(x, weight, 0.01), 8, bias), expected + bias, 8)


@pytest.mark.parametrize("shape", [(3, 1, 2), (50, 3, 80), (4, 9, 64)])
def test_rotate(ops, shape):
    x, half, count = normal(*shape), shape[2] // 2, shape[0] - 1
    angles = 3 * normal(shape[0], half, seed=1)
    turned = (x[..., :half] + 1j * x[..., half:].astype(np.float64)) * np.exp(1j * angles[:, None])
    whole, first = jax.jit(ops.rotate)(
        [x, x[:, :1]], np.cos(angles), np.sin(angles), np.int32(count)
    )
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    assert_close(whole, expected, count)
    assert_close(first, expected[:, :1], count)


@pytest.mark.parametrize("shape", [(4, 7), (40, 577)])
def test_layer_norm_of_a_sum(ops, shape):
    xs, (weight, bias) = [normal(*shape, seed=n) + 1 for n in range(3)], normal(2, shape[1])
    x, count = np.sum(xs, axis=0, dtype=np.float64), shape[0] - 1
    expected = (x - x.mean(axis=1)[:, None]) / np.sqrt(x.var(axis=1)[:, None] + 0.01) * weight
    for shift in (None, bias):
        out = jax.jit(ops.layer_norm, static_argnums=3)(xs, weight, shift, 0.01, np.int32(count))
        assert_close(out - (0 if shift is None else shift), expected, count)


def test_exact_gelu(ops):
    x, factors = 4 * normal(9, 101), normal(9, 101, seed=1)
    x[0, :4] = [-1e4, -90, 90, 1e4]
    expected = x * ndtr(x.astype(np.float64))
    assert_close(jax.jit(ops.gelu)(x, None, np.int32(8)), expected, 8)
    assert_close(jax.jit(ops.gelu)(x, factors, np.int32(8)), expected * factors, 8)
