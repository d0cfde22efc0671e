"""The choice of GPU kernels, and their check in a real child process, in Mosaic's interpreter."""

import dataclasses
import json
from functools import partial

import pytest

import jaxinfer
from jaxinfer.config import Layer, read_config
from jaxinfer.config.schema import Engine
from jaxinfer.loader.planning import plan_for
from jaxinfer.ops import AttentionParams, DeltaHeads, Needs, select_backend
from jaxinfer.platform.device import find_device
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.self_check import faults, process
from tests.support.interpreter import interpreted, needs_interpreter

pytestmark = needs_interpreter

TINY = {"model_type": "qwen3", "vocab_size": 128, "hidden_size": 128, "intermediate_size": 128}
TINY |= {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"head_dim": 64, "max_position_embeddings": 96}


@pytest.fixture
def hopper():
    small = {"platform": "gpu", "compute_capability": "9.0", "multiprocessors": 1}
    return dataclasses.replace(find_device(0), **small)


@pytest.fixture
def plan(hopper, tmp_path, cold_cache):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    model = {"path": str(tmp_path), "random_weights": True, "quantize": "fp8"}

    def make(agree=dict, **engine):
        settings = read_config(Layer("test", {"model": model, "engine": engine})).settings
        return plan_for(settings, device=hopper, agree=agree)

    return make


@pytest.mark.exhaustive
def test_the_real_kernels_pass_in_a_child_and_only_once(plan, monkeypatch, caplog, compiler_work):
    outcomes, run_apart = [], faults.run_apart

    def run(trial, device):
        outcomes.append(run_apart(partial(interpreted, trial), device))
        return outcomes[-1]

    monkeypatch.setattr(faults, "run_apart", run)
    monkeypatch.setitem(process.SECONDS, process.Phase.RUNNING, 1200)  # interpreting is slow
    for rows in (1, 2):
        assert {"matmul", "attention"} <= set(plan(max_concurrency=rows).ops.kernels)
    assert outcomes == [("passed", "")]
    assert (caplog.text, compiler_work) == ("", [])


def test_a_kernel_that_failed_here_or_on_another_rank_is_not_used(plan, monkeypatch, caplog):
    monkeypatch.setattr(faults, "_check", lambda _, ops, __: "matmul" in ops.kernels and "wrong")
    assert {"matmul", "attention"} & set(plan().ops.kernels) == {"attention"}
    assert "Running matmul on plain XLA, which is slower: the matmul kernel failed" in caplog.text
    ops = plan(lambda ours: {**ours, "attention": "it hung"}).ops
    assert not {"matmul", "attention"} & set(getattr(ops, "kernels", ()))
    for engine in ({"kernels": "pallas"}, {"activations": "fp8"}):
        with pytest.raises(jaxinfer.Error, match=f"engine.{min(engine)}.*failed its check"):
            plan(**engine)


@pytest.mark.parametrize(
    ("needs", "kernel", "reason"),
    [
        (Needs(attention=[(80, AttentionParams(KV_FORMATS["bf16"], 1))]), "attention", "not 80"),
        (
            Needs(attention=[(64, AttentionParams(KV_FORMATS["float32"], 1))]),
            "attention",
            "float32 KV",
        ),
        (Needs(delta_rules=[(DeltaHeads(2, 2, 32, 32), 8192)]), "delta rule", "keys of 64"),
    ],
)
def test_a_shape_that_a_kernel_does_not_take_is_named(hopper, caplog, needs, kernel, reason):
    assert kernel not in select_backend(Engine(), hopper, needs).kernels
    assert f"Running {kernel} on plain XLA" in caplog.text
    assert reason in caplog.text
