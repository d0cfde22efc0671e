"""Running GPU kernels on a CPU, in Mosaic's interpreter with race detection."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

HAS_INTERPRETER = jax.__version_info__[:2] >= (0, 12)  # earlier ones lack wgmma from registers
needs_interpreter = pytest.mark.skipif(
    not HAS_INTERPRETER, reason="needs jax 0.12: make test-pallas"
)


def shift_pairs(words, places):
    """The interpreter runs no inline Mosaic. Bits cross from word to word here as on a GPU."""
    pairs = words.view("uint32")
    return (pairs << places if places > 0 else pairs >> -places).view("uint16")


def widen_nibbles(words, byte):
    """As PTX defines `cvt.f16x2.e2m1x2`: the byte's low half gives the first number."""
    own = words.view("uint32") >> 8 * byte
    codes = jnp.stack([own & 15, own >> 4 & 15], axis=-1).reshape(words.shape)
    return codes.astype("uint4").view("float4_e2m1fn").astype("float16")


def copy_rows(source, target, rows):
    def copy(index):
        target[index] = source[index]

    pl.when(rows >= source.shape[0])(lambda: copy(...))
    pl.when(rows < source.shape[0])(lambda: pl.loop(0, rows)(copy))


def mma(sums, left, right):
    """The interpreter has no rule for it."""
    return sums + jnp.matmul(left.astype("f"), right.astype("f"), precision="highest")


def copy_in(by_tma, source, target, barrier=None, **options):
    """Nor does it run `cp.async`, which here ends at once."""
    if barrier is not None:
        return by_tma(source, target, barrier, **options)
    target[...] = source[...]


def call_on_host(*arguments, callback, **_):
    """JAX's own first puts each argument on a device, which takes longer than the call."""
    return [np.asarray(result) for result in callback(*map(np.array, arguments))]


def to_int(x):
    """The interpreter's own refuses the NumPy arrays that it then gets."""
    return x if isinstance(x, jax.core.Tracer) else int(x)


@contextmanager
def interpreting():
    """A race raises an error."""
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state
    from jax.experimental.pallas import mosaic_gpu as plgpu

    plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    jax.config.update("jax_disable_most_optimizations", True)  # each program runs once or twice
    try:
        with (
            mock.patch.multiple(
                "jaxinfer.pallas_kernels.inline",
                shift_pairs=shift_pairs,
                widen_nibbles=widen_nibbles,
                as_left_operand=lambda tile: tile,
                copy_rows=copy_rows,
            ),
            mock.patch.multiple(
                plgpu,
                mma=mma,
                copy_gmem_to_smem=partial(copy_in, plgpu.copy_gmem_to_smem),
                wait_gmem_to_smem=lambda later: None,
            ),
            mock.patch("jax._src.callback.io_callback_impl", call_on_host),
            mock.patch("jax._src.pallas.mosaic_gpu.interpret.shared_memory._to_int", to_int),
        ):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
        plgpu.set_gpu_interpret_mode(None)
        reset_gpu_interpret_mode_state()


def interpreted(work, *arguments):
    """For a child process."""
    from jaxinfer.runtime.executables import ExecutableCache

    ExecutableCache._store = lambda *_: None  # callbacks do not serialize
    with interpreting():
        return work(*arguments)
