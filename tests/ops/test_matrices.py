from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxinfer.ops import Gated, Normed
from jaxinfer.quant import NVFP4, Affine, Float8, Floats
from tests.support.matrices import CONVERTED, E4M3, FORMATS, VARIANTS, arranged, random_matrix

each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def operands(ops, format, x, values):
    """The operands after the rounding that this back end declares, so the bound can be tight."""
    if getattr(ops, "operands", None) == "bfloat16":
        return (a.astype(np.float32).astype(jnp.bfloat16).astype(np.float64) for a in (x, values))
    precision = ops.precision(format) if hasattr(ops, "isa") else "float32"
    if precision == "bfloat16":
        x = x.astype(jnp.bfloat16)
    elif precision != "float32":
        chunks, most = x.reshape(len(x), -1, 32), 127 * (128 if precision == "int16" else 1)
        scale = np.abs(chunks).max(axis=2, keepdims=True) / np.float32(most)
        scaled = chunks.astype(np.float64) * (1 / np.maximum(scale, 1e-30))  # as in a fused product
        x = (np.rint(scaled) * scale).reshape(x.shape)
    return x.astype(np.float64), values


def decodes_to_float16(ops, format):
    return hasattr(ops, "tuning") and not isinstance(format, Floats)


def assert_product(ops, format, actual, x, values, result_rounding=0):
    if decodes_to_float16(ops, format):  # x, scales and weights each round by up to 2^-11
        bound = 4e-3 * np.sqrt(x.astype(np.float64) ** 2 @ values.T**2)
    else:
        x, values = operands(ops, format, x, values)
        bound = 2e-6 * np.abs(x) @ np.abs(values).T + 1e-30
    bound += result_rounding * np.abs(x @ values.T)
    np.testing.assert_array_less(np.abs(np.asarray(actual) - x @ values.T), bound)


@pytest.mark.exhaustive(
    when=lambda ops, format, bucket: (
        (
            (ops, bucket) == ("mosaic-small", 300)
            and format.name not in ("fp8", "nvfp4", "int4-g32x8-min")
        )
        or (format in VARIANTS and (ops, bucket) not in [("avx2-fast", 7), ("mosaic-small", 1)])
    )
)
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


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "columns"), CONVERTED, ids=lambda x: getattr(x, "name", x))
@pytest.mark.parametrize("tokens", [3, 70])
def test_each_format_that_a_conversion_makes(ops, format, columns, tokens):
    matrix, values = random_matrix(format, (75, columns))
    x = np.random.default_rng(1).standard_normal((tokens, columns), np.float32)
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(tokens))
    assert_product(ops, format, out, x, values)


@pytest.mark.parametrize(
    "format",
    [
        Affine(2, 64, scale_type="bfloat16"),
        Affine(3, 256, has_min=True, scale_type="float32"),
        Affine(4, 16, has_min=True),
        Affine(5, 96, has_min=True, zero_points=True),
        Affine(6, 64, 3, has_min=True),
        Affine(8, 32, 4, has_min=True, nibble_factors=True),
        Affine(4, 8),
    ],
    ids=lambda format: format.name,
)
def test_any_affine_format_has_a_cpu_kernel_and_is_held_at_its_own_size(ops, format):
    if not hasattr(ops, "isa"):
        pytest.skip("the GPU kernels take the formats that converters make")
    matrix, values = random_matrix(format, (64, 768))
    weight, x = arranged(ops, matrix), np.random.default_rng(1).standard_normal((5, 768), "f")
    assert weight.parts["panels"].bytes == sum(part.nbytes for part in matrix.parts.values())
    (out,) = jax.jit(ops.project)(x, [weight], np.int32(5))
    assert_product(ops, format, out, x, values)


@pytest.mark.parametrize("format", FORMATS[2:12], ids=lambda format: format.name)
def test_a_token_has_the_very_same_product_in_any_batch(ops, format):
    if not hasattr(ops, "isa"):
        pytest.skip("only the CPU kernels promise that")
    weight, project = arranged(ops, random_matrix(format, (7, 768))[0]), jax.jit(ops.project)
    x = np.random.default_rng(1).standard_normal((61, 768), np.float32)
    (whole,) = project(x, [weight], np.int32(61))
    for count in (1, 2, 3):
        np.testing.assert_array_equal(
            project(x, [weight], np.int32(count))[0][:count], whole[:count]
        )


@pytest.mark.parametrize("tokens", [1, 11])
def test_a_head_of_eight_bits_loses_little_to_the_rounding_of_its_input(ops, tokens):
    if not hasattr(ops, "isa"):
        pytest.skip("only the CPU kernels round to int8")
    (matrix, values), head = random_matrix(Affine(8, 32), (70, 256)), ops.for_logits()
    x = np.random.default_rng(1).standard_normal((tokens, 256), np.float32)
    x[:, ::32] = 50
    (out,) = jax.jit(head.project)(x, [arranged(head, matrix)], np.int32(tokens))
    assert_product(head, matrix.format, out, x, values)
    np.testing.assert_allclose(out, x @ values.T, rtol=0, atol=0.05)  # int8 would be off by 3


def test_a_count_beyond_the_tokens_is_taken_as_all_of_them(ops):
    if not hasattr(ops, "isa"):
        pytest.skip("only the CPU kernels could write past their results")
    (matrix, values), x = random_matrix(Affine(4, 32), (64, 64)), np.ones((2, 64), np.float32)
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(10**9))
    assert_product(ops, matrix.format, out, x, values)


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


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_normed_sum_and_a_gated_input_reach_weights_of_any_format(ops, tokens):
    if hasattr(ops, "isa") and not ops.exact:
        pytest.skip("it readies inputs with the same code as the exact kernels")
    sizes = [(NVFP4(), 64), (Floats("bfloat16"), 1), (Float8(), 64), (Floats("bfloat16"), 64)]
    pairs = [random_matrix(format, (rows, 384), rows) for format, rows in sizes]
    x, y = np.random.default_rng(1).standard_normal((2, tokens, 384), np.float32)
    wide, weights = x.astype(np.float64), [arranged(ops, matrix) for matrix, _ in pairs]
    normed = (wide + y) / np.sqrt(((wide + y) ** 2).mean(axis=1, keepdims=True) + 0.5) * y[0]
    is_exact = getattr(ops, "exact", False) or getattr(ops, "operands", "") == "float32"
    for given, plain in [(Normed(x, y[0], 0.5, y), normed), (Gated(x, y), wide * expit(wide) * y)]:
        outs = jax.jit(partial(ops.project, given))(weights, np.int32(tokens - 1))
        for out, (_, values) in zip(outs, pairs, strict=True):
            bound = (1e-5 if is_exact else 0.02) * np.sqrt(plain**2 @ values.T**2)
            np.testing.assert_array_less(np.abs(out - plain @ values.T)[:-1], bound[:-1])


@pytest.mark.parametrize("format", [Float8(None, True), Float8(128, True)], ids=lambda f: f.name)
def test_a_long_step_has_fp8_inputs_if_they_are_declared(ops, format):
    """The inputs are E4M3 values times a power of two, or a little more than those."""
    if not (hasattr(ops, "tuning") and ops.tuning.gpu.has_fp8):
        pytest.skip("only the GPU kernels round to FP8, since Ada")
    random, (matrix, values) = np.random.default_rng(1), random_matrix(format, (70, 384))
    rounded = random.choice(E4M3[np.abs(E4M3) < 448], (40, 384))
    rounded *= (scales := 2.0 ** random.integers(-9, 9, (40, 1)))
    x = (1.02 * rounded).astype(np.float32)
    x[:, :1] = rounded[:, :1] = 448 * scales
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(40))
    assert_product(ops, format, out, rounded, values)


def test_a_long_step_may_round_wide_results_to_16_bits(ops):
    matrix, values = random_matrix(Float8(), (1024, 128))
    x = np.random.default_rng(1).standard_normal((392, 128), np.float32)
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(100))
    assert_product(ops, Float8(), out[:100], x[:100], values, 2**-8 * hasattr(ops, "tuning"))


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_gpu_with_multiprocessors_to_spare_splits_the_columns(ops, tokens):
    if not hasattr(ops, "tuning"):
        pytest.skip("only the GPU kernels do so")
    ops = replace(
        ops, tuning=replace(ops.tuning, multiprocessors=4, block_columns=1024, decode_stages=2)
    )
    matrix, values = random_matrix(Float8(128), (64, 1920))
    x = np.random.default_rng(1).standard_normal((tokens, 1920), np.float32)
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(tokens))
    assert_product(ops, matrix.format, out, x, values)


def test_matrices_that_are_joined_give_their_own_products(ops):
    formats = [Floats("bfloat16"), Floats("float32"), Float8(), Floats("float32")]
    pairs = {str(n): random_matrix(f, (5 + n, 64), n) for n, f in enumerate(formats)}
    store = ops.store({n: (m.format, m.shape) for n, (m, _) in pairs.items()}, {}, [list(pairs)])
    arrays = store.fill([(n, pairs[n][0]) for n in "3120"], jax.devices()[0])
    x = np.random.default_rng(1).standard_normal((3, 64), np.float32)
    for names in ("0123", "3"):
        outs = jax.jit(
            lambda held, names=names: ops.project(
                x, [store.open(held)[n] for n in names], np.int32(3)
            )
        )(arrays)
        for out, (matrix, values) in zip(outs, map(pairs.get, names), strict=True):
            assert_product(ops, matrix.format, out, x, values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_only(ops, bad):
    matrix, _ = random_matrix(FORMATS[3], (16, 64))
    x = np.ones((2, 64), np.float32)
    x[0, 37] = bad
    (out,) = jax.jit(ops.project)(x, [arranged(ops, matrix)], np.int32(2))
    assert not np.isfinite(out[0]).any()
    assert np.isfinite(out[1]).all()


@pytest.mark.exhaustive(when=lambda ops, format: format in VARIANTS and ops != "avx2-fast")
@each_format
def test_embed(ops, format):
    matrix, values = random_matrix(format, (75, 512))
    ids = np.array([74, 0, 17, 17, 32, 999], np.int32)
    out = jax.jit(ops.embed)(arranged(ops, matrix), ids, np.int32(5))
    if isinstance(format, Floats):
        _, values = operands(ops, format, values, values)
    rounding = 2**-10 * np.abs(values).max() if decodes_to_float16(ops, format) else 0
    np.testing.assert_allclose(np.asarray(out)[:5], values[ids[:5]].astype("f"), 0, rounding)
