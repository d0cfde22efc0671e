"""The search for levels, and GPTQ's compensation."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.quant import NVFP4, Affine, Float8, Tensor
from jaxinfer.quant.gptq import Feedback, damped, quantize_with
from jaxinfer.quant.grids import nearest_units, scales_and_mins
from jaxinfer.quant.quantize import quantize, with_offsets
from tests.support.matrices import E2M1

SEARCHED = [Affine(3, 32), Affine(6, 32), with_offsets(2, 3), with_offsets(4, 6), NVFP4()]


def each(formats):
    return pytest.mark.parametrize("format", formats, ids=lambda format: format.name)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(x, format, importance=None):
    return np.asarray(quantize(Tensor.of_floats(x), format, importance).decode())


def correlated(tokens, columns, seed):
    mixing = normal(24, columns, seed=9) * np.exp(normal(columns, seed=8) / 2)
    return normal(tokens, 24, seed=seed) @ mixing + normal(tokens, columns, seed=seed + 1)


@pytest.mark.parametrize("bits", [3, 4, 5, 6, 8])
def test_no_group_loses_more_than_with_its_extreme_on_the_last_code(bits):
    x, zero = normal(600, 32), 2 ** (bits - 1)
    extremes = np.take_along_axis(x, abs(x).argmax(axis=1)[:, None], axis=1)
    scales = (extremes / -zero).astype(np.float16).astype(np.float32)
    plain = np.square(np.rint(x / scales).clip(-zero, zero - 1) * scales - x).sum(axis=1)
    searched = np.square(rounded(x, Affine(bits, 32)) - x).sum(axis=1)
    assert (searched <= plain * (1 + 1e-5)).all()
    assert searched.sum() < 0.92 * plain.sum()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_offsets_lose_less_in_fewer_bytes(bits):
    x, formats = normal(100, 512), [with_offsets(bits, 8), Affine(bits, 32)]
    packed = [quantize(Tensor.of_floats(x), format) for format in formats]
    losses = [np.square(its.decode() - x).sum() for its in packed]
    sizes = [sum(part.nbytes for part in its.parts.values()) for its in packed]
    assert losses[0] < losses[1]
    assert sizes[0] < sizes[1]


@each(SEARCHED)
def test_important_columns_lose_less(format):
    x, importance = normal(100, 192), np.where(np.arange(192) % 16, 1, 100).astype("f")
    plain, weighed = (np.square(rounded(x, format, its) - x) for its in (None, importance))
    assert (weighed @ importance).sum() < 0.8 * (plain @ importance).sum()


@each(SEARCHED)
def test_rows_of_zeros_or_of_one_sign_survive(format):
    x = np.stack([np.zeros(192), np.full(192, 0.37), np.full(192, -2.5), np.full(192, 1e-30)])
    x = x.astype(np.float32)
    np.testing.assert_allclose(rounded(x, format), x, rtol=0.07, atol=1e-29)


@each([Affine(3, 32), with_offsets(4, 6), NVFP4()])
def test_a_device_finds_what_the_host_does(format):
    x = normal(50, 192)
    assert np.isclose(rounded(jnp.asarray(x), format), rounded(x, format)).mean() > 0.995


def test_nvfp4_units_are_the_nearest_of_its_values():
    x = 4 * normal(5000)
    expected = E2M1[abs(x[:, None] - E2M1).argmin(axis=1)]
    np.testing.assert_array_equal(nearest_units(NVFP4(), x), expected)


@each([Affine(4, 32), with_offsets(3, 3), NVFP4(), Float8()])
def test_the_codes_are_those_of_gptq_as_it_was_published(format):
    """That works from the inverse of the Hessian, which it updates after each column."""
    x, inputs = normal(20, 96), correlated(400, 96, seed=1)
    feedback = Feedback.of(inputs)
    ours = quantize_with(feedback, Tensor.of_floats(x), format)

    hessian = inputs.T.astype(np.float64) @ inputs
    np.fill_diagonal(hessian, damped(hessian.diagonal(), len(inputs)))
    inverse, left, expected = np.linalg.inv(hessian), x.astype(np.float64), np.empty_like(x)
    scales, mins = scales_and_mins(format, ours.parts)
    for n in np.argsort(-hessian.diagonal()):
        group = n * scales.shape[1] // 96
        scale, minimum = scales[:, group], 0 if mins is None else mins[:, group]
        units = nearest_units(format, ((left[:, n] + minimum) / scale).astype(np.float32))
        expected[:, n] = scale * units - minimum
        left -= np.outer((left[:, n] - expected[:, n]) / inverse[n, n], inverse[n])
        inverse -= np.outer(inverse[:, n], inverse[n]) / inverse[n, n]
    assert np.isclose(ours.decode(), expected, atol=1e-6).mean() > 0.99


@each([Affine(4, 32), with_offsets(3, 3), NVFP4(), Float8()])
def test_compensation_lowers_the_error_on_other_inputs(format):
    x, unseen = normal(50, 192), correlated(500, 192, seed=3)
    ours = quantize_with(Feedback.of(correlated(2000, 192, seed=1)), Tensor.of_floats(x), format)
    errors = [np.square(unseen @ (its - x).T).sum() for its in (ours.decode(), rounded(x, format))]
    assert errors[0] < 0.4 * errors[1]


def test_a_column_that_the_text_leaves_idle_counts_by_its_prior():
    x, inputs, prior = normal(64, 64), normal(500, 64), np.ones(64, np.float32)
    inputs[:, 5], prior[5] = 0, 1e4

    def error(feedback):
        rounded = quantize_with(feedback, Tensor.of_floats(x), Affine(4, 32))
        return np.square(rounded.decode() - x)[:, 5].mean()

    assert error(Feedback.of(inputs, prior)) < 0.1 * error(Feedback.of(inputs))


@pytest.mark.parametrize("tokens", [0, 5])
def test_an_expert_that_saw_nothing_is_rounded_to_the_nearest(tokens):
    x, feedback = normal(8, 64), Feedback.of(np.zeros((tokens, 64), np.float32))
    ours = quantize_with(feedback, Tensor.of_floats(x), Affine(4, 32))
    np.testing.assert_allclose(ours.decode(), rounded(x, Affine(4, 32)), atol=1e-6)
