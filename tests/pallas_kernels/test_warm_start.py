"""What a warm start on a GPU takes from the cache, with a CPU in the GPU's place."""

import pickle

import pytest

from benchmarks.gpu.sizes import TINY_MODELS
from jaxinfer.checkpoint.bundle import Stamp
from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.ops.store import OnHost
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.packed_weights import PackedWeights
from jaxinfer.runtime.planner import make_plan
from tests.support.interpreter import needs_interpreter

pytestmark = needs_interpreter


@pytest.mark.parametrize("packing", [None, "fp8", "nvfp4"])
def test_a_stored_plan_finds_the_weights_that_were_packed(tmp_path, packing):
    from jaxinfer.ops.pallas.backend import PallasKernels

    def load(store, pack):
        arrays = PackedWeights(store, Stamp(tmp_path, ""), None, 0).load(pack, device.handle)
        return [(x.shape, x.dtype, x.tobytes()) for x in arrays]

    bundle, device = random_bundle("tiny", TINY_MODELS["experts"][0], packing), find_device(0)
    plan = make_plan(bundle, Engine(), device, select=lambda *_: PallasKernels())
    on_host = plan.weights.with_on_host([name for name in bundle.tensors if "experts" in name])
    ops, kv, store, on_host = pickle.loads(pickle.dumps((plan.ops, plan.kv, plan.weights, on_host)))
    assert (ops, kv) == (plan.ops, plan.kv)
    assert any(isinstance(like, OnHost) for like in on_host.arrays)
    packed = load(plan.weights, lambda: plan.weights.pack(bundle.read_tensors()))
    assert load(store, None) == packed
