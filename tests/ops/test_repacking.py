"""Packing on a device gives what packing on the host does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.ops.pallas import words
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Tensor
from jaxinfer.quant.quantize import quantize

VALUES = np.random.default_rng(0).standard_normal((210, 288)).astype(jnp.bfloat16)
VALUES[3] = 0


@pytest.mark.parametrize("format", [Affine(4, 32), Affine(8, 32), Float8(), NVFP4()], ids=repr)
def test_quantizing(format):
    host, device = (quantize(Tensor.of_floats(x), format) for x in (VALUES, jnp.array(VALUES)))
    assert device.is_on_device and not host.is_on_device
    expected, found = host.decode(), np.asarray(device.decode())
    # XLA divides by a constant through its reciprocal, so a tie may round the other way.
    assert np.isclose(found, expected, rtol=1e-6).mean() > 0.995
    np.testing.assert_allclose(abs(found - VALUES), abs(expected - VALUES), atol=1e-5)


@pytest.mark.parametrize(
    ("format", "capability"),
    [(its, (9, 0)) for its in (Floats("bfloat16"), Affine(4, 32), Float8(), NVFP4())]
    + [(NVFP4(), (12, 0))],
    ids=repr,
)
def test_the_gpu_kernels_layout(format, capability):
    floats = Tensor.of_floats(VALUES)
    parts = (floats if isinstance(format, Floats) else quantize(floats, format)).parts
    arrange = partial(words.arrange, gpu=Architecture(capability))
    experts = Tensor(format, (3, 70, 288), parts)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(arrange)(experts), arrange(experts))
