"""The published models' layers, in their own sizes, as XLA compiles them for an H100."""

import json
import re

import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import describe_target
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.programs import Programs
from tests.support.thunks import dumped, needs_cuda_plugin

pytestmark = needs_cuda_plugin

_PUBLISHED = {
    "gpt-oss-20b": ({"layer_types": None}, "attention"),
    "DeepSeek-V3": ({"first_k_dense_replace": 1, "n_routed_experts": 32}, "wide_attention"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ({"hybrid_override_pattern": "M*E"}, "delta_"),
    "gemma-4-26B-A4B": ({"layer_types": ["sliding_attention", "full_attention"]}, "wide_attention"),
    "Kimi-K2-Instruct": ({"n_routed_experts": 32}, "wide_attention"),
    "MiniMax-M2.5": ({}, "attention"),
    "Mixtral-8x7B-v0.1": ({}, "attention"),
    "Qwen3-VL-30B-A3B-Instruct": ({}, "attention"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [4, 512])
@pytest.mark.parametrize("name", _PUBLISHED)
def test_a_published_config_plans_and_its_layers_compile(data, capfd, monkeypatch, name, tokens):
    """With pictures, if it takes any, and with every kernel in use."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    config, (changes, kernel) = (
        json.loads((data / "configs" / f"{name}.json").read_text()),
        _PUBLISHED[name],
    )
    config.get("text_config", config).update(changes, num_hidden_layers=2)
    bundle, settings = random_bundle(name, config, "fp8"), Engine(kernels="pallas")
    budgets = {"vision": 2**31} if bundle.info.vision else {}
    plan = make_plan(bundle, settings, describe_target("h100"), budgets=budgets)
    dump = dumped(lambda: Programs(plan).forward(Bucket(tokens, 4, 4)))
    report = "".join(capfd.readouterr())
    assert not dump.misplaced
    assert dump.outermost == ["kCommandBuffer"]
    assert kernel in dump.program.as_text()
    assert not re.findall(r"properties for (\w+)\s.* ([1-9]\d*) bytes spill stores", report)
