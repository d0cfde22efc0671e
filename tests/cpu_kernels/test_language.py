"""The conversions and the loops that kernels are written with, against NumPy and ml_dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.cpu_kernels.ffi import Call, InPlace
from jaxinfer.cpu_kernels.functions import exp
from jaxinfer.cpu_kernels.isa import available
from jaxinfer.cpu_kernels.language import even_tiles, loop, scratch, vector_groups, vectors
from jaxinfer.errors import ModelError

NARROW = [np.float16, jnp.bfloat16, jnp.float8_e4m3fn]


@pytest.fixture(params=available(), ids=lambda isa: isa.name)
def run(request):
    return lambda *arguments: list(map(np.asarray, Call(request.param, *arguments).run()))


def convert(x, source, target, out):
    for part in vectors(x.shape[0]):
        out[part] = x[part].view(source).astype(target).view(out.dtype)


def converted(run, x, dtype):
    """As bits, which XLA leaves alone."""
    out = jax.ShapeDtypeStruct(x.shape, f"u{np.dtype(dtype).itemsize}")
    return run(convert, x.view(f"u{x.itemsize}"), x.dtype, np.dtype(dtype), out)[0].view(dtype)


def every_finite(dtype):
    size = np.dtype(dtype).itemsize
    values = np.arange(256**size).astype(f"u{size}").view(dtype)
    return values[np.isfinite(values.astype(np.float32))]


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_float_widens_exactly(run, dtype):
    values = every_finite(dtype)
    assert converted(run, values, np.float32).tobytes() == values.astype(np.float32).tobytes()


@pytest.mark.parametrize("dtype", NARROW)
def test_narrowing_rounds_ties_to_even_and_saturates(run, dtype):
    exact, largest = np.unique(every_finite(dtype).astype(np.float32)), float(jnp.finfo(dtype).max)
    exact = exact[np.abs(exact) > 1e-30]  # XLA flushes float32's subnormals
    ties = exact[:-1] / 2 + exact[1:] / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([exact, ties, *near, np.float32([np.inf, -np.inf, np.nan, 1e-20])])
    expected = x.clip(-largest, largest).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(converted(run, x, dtype).astype(np.float32), expected)


def test_exp_is_within_2_ulp(run):
    def kernel(x, out):
        for part in vectors(x.shape[0]):
            out[part] = exp(x[part])

    x = np.float32([*np.linspace(-87, 88, 100_001), -88, -np.inf, np.nan])
    (out,) = run(kernel, x, jax.ShapeDtypeStruct(x.shape, x.dtype))
    np.testing.assert_array_max_ulp(out[:-3], np.exp(x[:-3].astype(np.float64)).astype("f"), 2)
    np.testing.assert_array_equal(out[-3:], [0, 0, np.nan])


def count_visits(count, visits):
    for parts in vector_groups(count, 3):
        for part in parts:
            visits[0, part] += 1
    for first, size in even_tiles(count, 6):
        for n in loop(first, first + size):
            visits[1, n] += size


@pytest.mark.parametrize("kind", [int, np.int64], ids=["known", "unknown"])
@pytest.mark.parametrize(("count", "sizes"), [(0, []), (5, [5]), (67, [6] * 7 + [5] * 5)])
def test_loops_cover_a_row_once_and_touch_nothing_past_it(run, kind, count, sizes):
    (visits,) = run(count_visits, kind(count), InPlace(np.zeros((2, 100), np.int32)))
    assert visits[0].tolist() == [1] * count + [0] * (100 - count)
    assert visits[1].tolist() == [*np.repeat(sizes, sizes), *[0] * (100 - count)]


def test_python_cannot_branch_on_what_is_not_known_yet(run):
    with pytest.raises(TypeError, match="use `when` or `where`"):
        run(lambda n: n > 0 or None, np.int64(1))


def test_scratch_that_could_overflow_the_stack_is_refused(run):
    def kernel():
        scratch(np.float32, 1024, 1024)

    with pytest.raises(ModelError, match="too wide for the CPU kernels"):
        run(kernel)
