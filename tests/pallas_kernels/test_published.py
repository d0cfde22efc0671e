"""The published models' layers, in their own sizes, as XLA compiles them for an H100."""

import json
from dataclasses import replace

import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import describe_target
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.programs import Programs
from tests.support.h100 import without_spills
from tests.support.thunks import dumped, needs_cuda_plugin

pytestmark = needs_cuda_plugin


_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
# What leaves a layer of each kind, and a kernel that those must use.
_PUBLISHED = {
    "gpt-oss-20b": ({"layer_types": None}, "attention"),
    "DeepSeek-V3": ({"first_k_dense_replace": 1, "n_routed_experts": 32}, "wide_attention"),
    "Kimi-K2-Instruct": ({"n_routed_experts": 32}, "wide_attention"),
    "MiniMax-M2.5": ({}, "attention"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ({"hybrid_override_pattern": "M*E"}, "delta_"),
    "gemma-4-26B-A4B": (_WINDOWED, "wide_attention"),
    "Mixtral-8x7B-v0.1": ({}, "attention"),
    "Qwen3-VL-30B-A3B-Instruct": ({}, "attention"),
}


@pytest.fixture(params=_PUBLISHED)
def name(request):
    return request.param


@pytest.fixture
def config(data, name):
    return json.loads((data / "configs" / f"{name}.json").read_text())


def plan_of(name, config, device, **engine):
    """With the towers that its config has."""
    bundle = random_bundle(name, config, "fp8")
    budgets = {its: 2**31 for its in ("vision", "audio") if config.get(f"{its}_config")}
    assert all(getattr(bundle.info, its) for its in budgets)
    return make_plan(bundle, Engine(kernels="pallas", **engine), device, budgets=budgets)


@pytest.mark.exhaustive
def test_the_whole_model_plans_with_all_of_its_context(name, config):
    context = config.get("text_config", config).get("max_position_embeddings", 131_072)
    device = replace(describe_target("h100"), memory=2**41)
    assert plan_of(name, config, device, max_context=context).max_context == context


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [4, 512])
def test_its_layers_compile(name, config, capfd, tokens):
    changes, kernel = _PUBLISHED[name]
    config.get("text_config", config).update(changes, num_hidden_layers=2)
    plan = plan_of(name, config, describe_target("h100"))
    with without_spills(capfd):
        dump = dumped(lambda: Programs(plan).forward(Bucket(tokens, 4, 4)))
    assert not dump.misplaced
    assert dump.outermost == ["kCommandBuffer"]
    assert kernel in dump.program.as_text()
