"""The published models' layers, in their own sizes, as XLA compiles them for an H100."""

import json
import re
from dataclasses import replace

import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import describe_target
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.programs import Programs
from tests.support.thunks import dumped, needs_cuda_plugin

pytestmark = needs_cuda_plugin


def _layers(other, attending="full_attention"):
    return {"layer_types": [other, attending]}


_WINDOWED, _INDEXED = _layers("sliding_attention"), _layers("linear_attention", "indexed_attention")
# What leaves a layer of each kind, and a kernel that those must use.
_PUBLISHED = {
    "gpt-oss-20b": ({"layer_types": None}, "attention"),
    "DeepSeek-V3": ({"first_k_dense_replace": 1, "n_routed_experts": 32}, "wide_attention"),
    "Kimi-K2-Instruct": ({"n_routed_experts": 32}, "wide_attention"),
    "GLM-4.7-Flash": ({}, "wide_attention"),
    "GLM-4.7": ({"first_k_dense_replace": 1}, "attention"),
    "MiniMax-M2.5": ({}, "attention"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ({"hybrid_override_pattern": "M*E"}, "delta_"),
    "NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": ({"layers_block_type": [*"M*E"]}, "delta_"),
    "Nemotron-H-56B-Base-8K": ({"hybrid_override_pattern": "M*-"}, "attention"),
    "granite-4.0-h-tiny": (_layers("mamba", "attention"), "delta_"),
    "granite-3.3-8b": ({}, "attention"),
    "gemma-3-4b-it": (_WINDOWED, "attention"),
    "gemma-4-12B-it": (_WINDOWED, "wide_attention"),
    "gemma-4-26B-A4B": (_WINDOWED, "wide_attention"),
    "Mixtral-8x7B-v0.1": ({}, "attention"),
    "Devstral-Small-2-24B-Instruct": ({}, "attention"),
    "Devstral-2-123B-Instruct": ({}, "attention"),
    "Qwen3-VL-30B-A3B-Instruct": ({}, "attention"),
    "Qwen3-Next-80B-A3B-Thinking": (_layers("linear_attention"), "delta_"),
    "qwen4-defaults": (_INDEXED, "delta_"),
    "qwen4_moe-defaults": (_INDEXED, "delta_"),
    "LFM2-8B-A1B": (_layers("conv") | {"num_dense_layers": 1}, "attention"),
    "Olmo-3.1-32B-Instruct": (_WINDOWED, "attention"),
    "SmolLM3-3B-Base": ({"no_rope_layer_interval": 2}, "attention"),
}
_PARTLY_ON_XLA = {"Nemotron-H-56B-Base-8K"}  # no kernel takes a state of 256
_WIDE_ROWS = {"GLM-4.7-Flash", "GLM-4.7", "gemma-4-12B-it", "Devstral-2-123B-Instruct"}


@pytest.fixture(params=_PUBLISHED)
def name(request):
    return request.param


@pytest.fixture
def config(data, name):
    if not (path := data / "configs" / f"{name}.json").exists():
        pytest.skip(f"the public test files lack {path.name}")
    return json.loads(path.read_text())


def plan_of(name, config, device, **engine):
    """With the towers that its config has."""
    bundle = random_bundle(name, config, "fp8")
    budgets = {its: 2**31 for its in ("vision", "audio") if config.get(f"{its}_config")}
    assert all(getattr(bundle.info, its) for its in budgets)
    kernels = "auto" if name in _PARTLY_ON_XLA else "pallas"
    return make_plan(bundle, Engine(kernels=kernels, **engine), device, budgets=budgets)


@pytest.mark.exhaustive
def test_the_whole_model_plans_with_all_of_its_context(name, config):
    context = config.get("text_config", config).get("max_position_embeddings", 131_072)
    device = replace(describe_target("h100"), memory=2**41)
    assert plan_of(name, config, device, max_context=context).max_context == context


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [4, 512])
def test_its_layers_compile(name, config, capfd, monkeypatch, tokens):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    changes, kernel = _PUBLISHED[name]
    config.get("text_config", config).update(changes, num_hidden_layers=2)
    plan = plan_of(name, config, describe_target("h100"))
    dump = dumped(lambda: Programs(plan).forward(Bucket(tokens, 4, 4)))
    report = "".join(capfd.readouterr())
    assert not dump.misplaced
    has_loops = changes is _INDEXED or name in _PARTLY_ON_XLA  # which no CUDA graph can hold
    assert has_loops or dump.outermost == ["kCommandBuffer"]
    assert kernel in dump.program.as_text()
    spilling = set(re.findall(r"properties for (\w+)\s.* [1-9]\d* bytes spill stores", report))
    if name in _WIDE_ROWS and spilling == {"merge_rows_mosaic_gpu_kernel"}:
        pytest.xfail("a prefill's merge of attention has too wide a row for the registers")
    assert not spilling
