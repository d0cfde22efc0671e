import os
import platform

import jax
import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError
from jaxinfer.ops import Needs, select_backend
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.reference_products import WIDENED_ON_GPU
from jaxinfer.platform import machine
from jaxinfer.platform.device import Device

isa = pytest.importorskip("jaxinfer.cpu_kernels.isa", reason="a GPU machine may lack LLVM")
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they pretend other devices")

CPU = Device(None, "cpu", "a CPU", 2**30)
A100 = Device(None, "gpu", "an A100", 2**30, "8.0", 108)
T4 = Device(None, "gpu", "a T4", 2**30, "7.5", 40)
H100 = Device(None, "gpu", "an H100", 2**30, "9.0", 132)
ZEN_3 = ["avx2", "bmi2", "f16c", "fma", "sse4a"]
SKYLAKE = ["avx512f", "avx512bw", "avx512dq", "avx512vl"]


def select(device, **settings):
    return select_backend(Engine(**settings), device, Needs())


def test_a_cpu_gets_its_best_kernels_on_no_more_threads_than_asked(monkeypatch):
    monkeypatch.delenv("JAXINFER_CPU_ISA", raising=False)
    chosen = select(CPU, threads=1)
    assert (chosen.isa, chosen.threads, chosen.exact) == (isa.available()[-1], 1, False)


def test_threads_stay_within_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert select(CPU).threads == select(CPU, threads=64).threads == 1


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "50000\n"}, 8),
    ],
)
def test_threads_stay_within_a_containers_quota(monkeypatch, tmp_path, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9000, 9008)))
    assert select(CPU).threads == threads


def test_an_instruction_set_can_be_named(monkeypatch):
    monkeypatch.setenv("JAXINFER_CPU_ISA", "portable")
    assert select(CPU).isa.name == "portable"
    monkeypatch.setenv("JAXINFER_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"'mmx'.*portable"):
        select(CPU)


@pytest.mark.parametrize(
    ("architecture", "features", "best"),
    [
        ("x86_64", ["avx", "avx2", "f16c"], "portable"),
        ("x86_64", ["avx2", "bmi2", "f16c", "fma", *SKYLAKE], "avx512bw"),
        ("x86_64", ["avx2", "bmi2", "f16c", "fma", "avxvnni"], "avxvnni"),
        ("x86_64", ["avx2", "bmi2", "f16c", "fma", *SKYLAKE, "avx512vnni", "avx512bf16"], "avx512"),
        ("x86_64", [*ZEN_3, *SKYLAKE, "avx512vnni", "avx512bf16"], "avx512bf16"),
        ("aarch64", [], "portable"),
        ("arm64", ["dotprod"], "dotprod"),
        ("aarch64", ["dotprod", "i8mm"], "i8mm"),
    ],
)
def test_a_cpu_gets_only_what_it_can_run(monkeypatch, architecture, features, best):
    monkeypatch.delenv("JAXINFER_CPU_ISA", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    monkeypatch.setattr(isa, "host_features", lambda: features)
    assert select(CPU).isa.name == best


def test_another_architecture_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "ppc64le")
    with pytest.raises(ConfigError, match=r'not ppc64le.*"reference"'):
        select(CPU)
    assert select(CPU, kernels="reference") == Reference()


def test_an_older_gpu_takes_the_reference_with_a_warning(caplog):
    assert select(T4) == Reference("float32", widened=WIDENED_ON_GPU)
    assert "a T4 is not one" in caplog.text


def test_an_older_jax_takes_the_reference_with_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert select(H100) == Reference("bfloat16", widened=WIDENED_ON_GPU)
    assert "need jax 0.11.2" in caplog.text


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        (H100, {"kernels": "cpu"}, "cannot run on an H100"),
        (CPU, {"kernels": "pallas"}, "needs an NVIDIA GPU"),
        (T4, {"kernels": "pallas"}, "a T4 is not one"),
        (H100, {"kernels": "pallas", "precision": "exact"}, "work in 16 bits"),
    ],
)
def test_named_kernels_that_cannot_run_are_an_error(device, settings, message):
    with pytest.raises(ConfigError, match=message):
        select(device, **settings)


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        (CPU, {}, "this is a CPU"),
        (T4, {}, "a T4 is not one"),
        (A100, {}, "has no FP8 products|need jax 0.12.1"),
        (H100, {"kernels": "reference"}, '"reference"'),
        (H100, {"precision": "exact"}, '"exact"'),
    ],
)
def test_fp8_activations_that_cannot_act_are_an_error(device, settings, message):
    with pytest.raises(ConfigError, match=f'engine.activations = "fp8".*({message})'):
        select(device, activations="fp8", **settings)
