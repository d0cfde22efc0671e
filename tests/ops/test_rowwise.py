import jax
import numpy as np
import pytest
from scipy.special import expit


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


@pytest.mark.parametrize("shape", [(2, 5), (30, 1001)])
def test_swiglu(ops, shape):
    gate, up, count = 4 * normal(*shape), normal(*shape, seed=1), shape[0] - 1
    gate[0, :4] = [-1e4, -90, 90, 1e4]
    expected = gate * expit(gate.astype(np.float64)) * up
    assert_close(jax.jit(ops.swiglu)(gate, up, np.int32(count)), expected, count)


@pytest.mark.parametrize("shape", [(3, 1, 2), (50, 3, 80), (4, 9, 64)])
def test_rotate(ops, shape):
    x, half, count = normal(*shape), shape[2] // 2, shape[0] - 1
    angles = 3 * normal(shape[0], half, seed=1)
    turned = (x[..., :half] + 1j * x[..., half:].astype(np.float64)) * np.exp(1j * angles[:, None])
    out = jax.jit(ops.rotate)(x, np.cos(angles), np.sin(angles), np.int32(count))
    assert_close(out, np.concatenate([turned.real, turned.imag], axis=-1), count)
