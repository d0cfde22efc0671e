"""Running GPU kernels on a CPU, in Mosaic's interpreter with race detection."""

from contextlib import contextmanager
from unittest import mock

import jax
import pytest

HAS_INTERPRETER = jax.__version_info__[:2] >= (0, 12)  # earlier ones lack wgmma from registers
needs_interpreter = pytest.mark.skipif(
    not HAS_INTERPRETER, reason="needs jax 0.12: make test-pallas"
)


def shift_pairs(words, places):
    """The interpreter runs no inline Mosaic. Bits cross from word to word here as on a GPU."""
    pairs = words.view("uint32")
    return (pairs << places if places > 0 else pairs >> -places).view("uint16")


@contextmanager
def interpreting():
    """A race raises an error."""
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state
    from jax.experimental.pallas import mosaic_gpu as plgpu

    plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    try:
        with mock.patch("jaxinfer.pallas_kernels.hopper.shift_pairs", shift_pairs):
            yield
    finally:
        plgpu.set_gpu_interpret_mode(None)
        reset_gpu_interpret_mode_state()


def interpreted(work, *arguments):
    """For a child process."""
    from jaxinfer.runtime.executables import ExecutableCache

    ExecutableCache._store = lambda *_: None  # callbacks do not serialize
    with interpreting():
        return work(*arguments)
