"""The GPU check's random weights, as the kernels read them."""

import jax
import numpy as np
import pytest

from benchmarks.gpu.sizes import TINY_MODELS
from benchmarks.gpu.weights import Tiled
from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.planner import make_plan
from tests.support.interpreter import needs_interpreter

pytestmark = needs_interpreter


@pytest.mark.parametrize("packing", [None, "fp8", "nvfp4"])
def test_tiled_weights_fill_the_store_with_distinct_rows_of_the_usual_spread(packing):
    from jaxinfer.ops.pallas.backend import PallasKernels

    bundle, device = random_bundle("tiny", TINY_MODELS["experts"][0], packing), find_device(0)
    plan = make_plan(bundle, Engine(), device, select=lambda *_: PallasKernels())
    arrays = Tiled(plan).fill((), device.handle)
    assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in plan.weights.arrays]
    table, ids = plan.weights.open(arrays)["embed_tokens.weight"], np.arange(1000)
    rows = np.asarray(jax.jit(plan.ops.embed)(table, ids, np.int32(1000)))
    assert 0.008 < rows.std(axis=1).min() < rows.std(axis=1).max() < 0.04
    assert len(np.unique(rows, axis=0)) > 990
