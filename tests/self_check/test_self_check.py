"""The check of the GPU kernels, on stand-ins that run on a CPU."""

import json
import os
import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from jaxinfer.checkpoint.bundle import TensorInfo
from jaxinfer.config import Layer, read_config
from jaxinfer.converters.random_weights import with_random_values
from jaxinfer.layers.weights import modules
from jaxinfer.loader.planning import plan_for
from jaxinfer.ops.reference import Reference
from jaxinfer.platform.device import find_device
from jaxinfer.quant import NVFP4, Affine, Float8
from jaxinfer.self_check import faults, process
from jaxinfer.self_check.miniature import WEIGHT_BYTES, Subject
from jaxinfer.self_check.process import Outcome, Phase, Verdict, run_apart, run_here
from jaxinfer.self_check.trial import try_kernels
from tests.conftest import ROOT
from tests.support.backends import Faulty, acting
from tests.support.matrices import FORMATS
from tests.support.tiny import FLAGSHIPS, HYBRIDS, SIZES

SHAPES = ROOT / "configs" / "shapes"
DENSE = SIZES | {"model_type": "qwen3", "head_dim": 32, "hidden_size": 256}
TOWER = {"depth": 5, "hidden_size": 512, "num_heads": 4, "intermediate_size": 64}
SEEING = DENSE | {"model_type": "qwen3_vl"}
SEEING["vision_config"] = TOWER | {"out_hidden_size": 256, "deepstack_visual_indexes": [1, 3]}


def subject_of(config, folder=None, **values):
    if isinstance(config, dict):
        (folder / "config.json").write_text(json.dumps(config))
    model = {"model.path": str(folder or config), "model.random_weights": True}
    values = model | {key.replace("__", "."): value for key, value in values.items()}
    settings = read_config(Layer("test", values | {"engine.kernels": "reference"})).settings
    plan = plan_for(settings, device=replace(find_device(0), memory=2**42))
    return Subject.of(plan, settings.engine, dict.fromkeys(plan.encoders.towers, 2**30))


def tried(subject, fault):
    return run_here(partial(try_kernels, subject, Faulty(fault=fault)), find_device(0))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return subject_of(DENSE, tmp_path_factory.mktemp("dense"), model__quantize="fp8")


@pytest.mark.parametrize(
    ("name", "values", "layers"),
    [
        ("llama-3.3-70b", {}, 1),
        ("qwen3.6-35b-a3b", {"model__quantize": "nvfp4"}, 2),
        ("qwen3.5-27b", {"speculative__backend": "mtp"}, 2),
        ("glm-5.3-flash", {}, 3),
        ("qwen3.8-flash-next", {}, 3),
    ],
)
def test_a_miniature_of_a_large_model_has_each_kind_of_layer_and_fits(name, values, layers):
    subject = subject_of(SHAPES / f"{name}.json", **values)
    plan = subject.plan(find_device(0), Reference("bfloat16"))

    def kinds(tensors):
        return {
            (".".join(w for w in n.split(".") if not w.isdigit()), t.format) for n, t in tensors
        }

    assert kinds(plan.bundle.tensors.items()) == kinds(subject.tensors.items())
    assert len(plan.model.layers) == layers
    assert plan.weight_bytes < 1.01 * WEIGHT_BYTES
    assert plan.weight_bytes + plan.kv.bytes < 0.6 * process.POOL_BYTES


def test_a_miniature_keeps_a_layer_for_each_format(tmp_path):
    subject = subject_of(DENSE | {"num_hidden_layers": 6, "intermediate_size": 256}, tmp_path)
    odd = {"layers.2.mlp.up_proj.weight": NVFP4(), "layers.4.mlp.up_proj.weight": NVFP4()}
    odd["layers.5.mlp.down_proj.weight"] = Affine(4, 32, 8, True)
    odd = {name: TensorInfo(format, (256, 256)) for name, format in odd.items()}
    plan = replace(subject, tensors=subject.tensors | odd).plan(find_device(0), Reference())
    packed = {n: t for n, t in plan.bundle.tensors.items() if t.format.name != "bfloat16"}
    assert set(packed) == {"layers.1.mlp.up_proj.weight", "layers.2.mlp.down_proj.weight"}
    assert set(packed.values()) == set(odd.values())


def test_a_conformers_stand_in_has_its_formats():
    formats = {Affine(4, 32), Affine(8, 128, zero_points=True, has_min=True)}
    plan = Subject.of_formats(formats).plan(find_device(0), Reference())
    assert formats < {tensor.format for tensor in plan.bundle.tensors.values()}


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_random_weights_have_a_usable_spread_in_each_format(format):
    bundle = with_random_values(None, {"weight": TensorInfo(format, (256, 768))})
    values = dict(bundle.read_tensors())["weight"].decode()
    assert 0.01 < values.std() < 0.05
    assert abs(values.mean()) < 0.2 * values.std()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("scale", "prefill 512 are off by"),
        ("last row", "for one token"),
        ("greedy", "wrong tokens"),
    ],
)
def test_wrong_results_fail(dense, fault, reason):
    verdict, given = tried(dense, fault)
    assert (verdict, reason in given) == (Verdict.FAILED, True), given


@pytest.mark.exhaustive
def test_fp8_inputs_are_tried_too(dense):
    rounding = {n: t for n, t in dense.tensors.items() if "proj.weight" in n}
    rounding = {n: TensorInfo(Float8(fp8_inputs=True), t.shape) for n, t in rounding.items()}
    subject = replace(dense, tensors=dense.tensors | rounding)
    assert tried(subject, "") == Outcome(Verdict.PASSED)
    assert tried(subject, "fp8").verdict is Verdict.FAILED


@pytest.mark.exhaustive
def test_a_towers_attention_is_tried(tmp_path):
    subject = subject_of(SEEING, tmp_path, model__vision=True)
    assert tried(subject, "tower").verdict is Verdict.FAILED
    assert tried(subject, "") == Outcome(Verdict.PASSED)


def _family(name):
    kind, sizes = (HYBRIDS | FLAGSHIPS)[name]
    return SIZES | {"model_type": kind} | sizes


_STACK = {"layers": 3, "attention_heads": 2, "ffn_dim": 64}
_READING = {f"{side}coder_{name}": n for side in ("en", "de") for name, n in _STACK.items()}
_READING |= {"d_model": 64, "vocab_size": 5000}
_SENSES = {"vision_config": {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}}
_SENSES["audio_config"] = _SENSES["vision_config"] | {"nemo_conv_channels": 32}
_SENSES["vision_config"] |= {"num_key_value_heads": 2}
_BOTH = {"model__vision": True, "model__audio": True}
KINDS = {
    "qwen3_5_moe": (
        _family("qwen3_5_moe") | {"mtp_num_hidden_layers": 1},
        {"speculative__backend": "mtp", "engine__kv_dtype": "nvfp4"},
    ),
    "gemma4": ({"model_type": "gemma4", "text_config": _family("gemma4")} | _SENSES, _BOTH),
    "phi4": (DENSE | {"model_type": "phi4_multimodal"} | _SENSES, _BOTH),
    "gemma3": (_family("gemma3"), {}),
    "lfm2": (_family("lfm2"), {"speculative__backend": "ngram"}),
    "gpt2": ({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "vocab_size": 300}, {}),
    "bart": (_READING | {"model_type": "bart"}, {}),
    "whisper": (_READING | {"model_type": "whisper", "vocab_size": 51865}, {}),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_sound_kernels_pass_on_each_kind_of_model(tmp_path, kind):
    config, values = KINDS[kind]
    assert tried(subject_of(config, tmp_path, **values), "") == Outcome(Verdict.PASSED)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["draft", "dflash2"])
def test_sound_kernels_pass_with_a_drafter_of_its_own(tmp_path, backend):
    drafter = DENSE
    if backend == "dflash2":
        drafter = json.loads((SHAPES / "qwen3.5-27b-dflash2.json").read_text()) | DENSE
        drafter["dflash_config"] |= {"mask_token_id": 260, "target_layer_ids": [0, 1]}
        drafter |= {"layer_types": ["sliding_attention"] * 2, "num_target_layers": 2}
    (path := tmp_path / "drafter.json").write_text(json.dumps(drafter))
    asked = {"speculative__backend": backend, "speculative__model": str(path)}
    subject = subject_of(DENSE, tmp_path, **asked)
    plan = subject.plan(find_device(0), Reference())
    assert sum(name.endswith(".mlp") for name, _ in modules(plan.speculation.drafter)) == 1
    assert tried(subject, "") == Outcome(Verdict.PASSED)


@pytest.fixture
def children(monkeypatch, cold_cache):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    return started


@pytest.mark.exhaustive(when=lambda act: act in ("raise", "it is wrong"))
@pytest.mark.parametrize(
    ("phase", "act", "verdict", "reason"),
    [
        (Phase.RUNNING, "hang", Verdict.FAILED, "it was still running after 0.2 s"),
        (Phase.RUNNING, "exhaust", Verdict.NO_ROOM, "Out of memory"),
        (Phase.RUNNING, "it is wrong", Verdict.FAILED, "it is wrong"),
        (Phase.COMPILING, "raise", Verdict.FAILED, "ValueError: no such layout"),
        (Phase.REFERENCE, "raise", Verdict.UNKNOWN, "ValueError"),
    ],
)
def test_how_a_child_ends(children, monkeypatch, phase, act, verdict, reason):
    monkeypatch.setitem(process.SECONDS, Phase.RUNNING, 0.2 if act == "hang" else 60)
    outcome = run_apart(partial(acting, phase, act), find_device(0))
    assert (outcome.verdict, reason in outcome.reason) == (verdict, True), outcome
    with pytest.raises(ProcessLookupError):
        os.kill(children[0].pid, 0)


def test_a_kernel_that_crashes_is_named_and_a_pass_is_remembered(dense, children, compiler_work):
    ops, device = Faulty(fault="crash", kernels=("matmul", "attention")), find_device(0)
    found = faults.find_faults(dense, ops, ops.kernels, device)
    assert list(found) == ["matmul"], found
    assert "got signal 11 while compiling" in found["matmul"]
    assert len(children) == 3
    assert faults.find_faults(dense, ops, ["attention"], device) == {}
    assert (len(children), compiler_work) == (3, [])


def test_kernels_that_fail_only_together_are_all_dropped(dense, monkeypatch):
    def check(_, ops, __):
        return "wrong" if {"a", "b"} <= set(ops.kernels) or "c" in ops.kernels else None

    monkeypatch.setattr(faults, "_check", check)
    assert set(faults.find_faults(dense, Faulty(), "abc", find_device(0))) == set("abc")
    assert set(faults.find_faults(dense, Faulty(), "acd", find_device(0))) == {"c"}


def test_without_room_for_a_child_it_runs_here_and_memory_fails_nothing(
    dense, children, monkeypatch, caplog
):
    device, ops = find_device(0), Faulty(kernels=("matmul",))
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")  # which the child cannot open, like a taken GPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(faults, "try_kernels", lambda *a: acting(Phase.RUNNING, act, *a[2:]))
    monkeypatch.setattr(faults, "run_apart", lambda _, its: outcome)
    outcome, act = run_apart(partial(acting, Phase.RUNNING, None), device), "it is wrong"
    assert outcome.verdict is Verdict.NO_ROOM
    assert "it is wrong" in faults.find_faults(dense, ops, ops.kernels, device)["matmul"]
    assert "checked in this process" in caplog.text
    act = "exhaust"
    for _ in range(2):
        caplog.clear()
        assert faults.find_faults(dense, ops, ops.kernels, device) == {}
        assert "run unchecked" in caplog.text


def test_a_child_takes_one_gpu_and_a_fixed_amount_of_it(monkeypatch):
    class Driver:
        def __getattr__(self, name):
            return lambda *_: 0

        def cuDeviceTotalMem_v2(self, size, device):
            size._obj.value = 80 * 2**30
            return 0

    settings = {}
    monkeypatch.setattr("os.environ", environment := {})
    monkeypatch.setattr("ctypes.CDLL", lambda _: Driver())
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    with pytest.raises(RuntimeError, match="cannot open the GPU"):  # JAX has taken the CPU instead
        process._open("gpu", 3, find_device(0).kind)
    assert settings == {"jax_cuda_visible_devices": "3"}
    pool = float(environment["XLA_CLIENT_MEM_FRACTION"]) * 80 * 2**30
    np.testing.assert_allclose(pool, process.POOL_BYTES, rtol=1e-3)
