import os

import jax
import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError
from jaxinfer.ops import Needs, select_backend
from jaxinfer.ops.cpu import CpuKernels, native
from jaxinfer.ops.reference import Reference
from jaxinfer.platform import machine
from jaxinfer.platform.device import Device

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they pretend other devices")

CPU = Device(None, "cpu", "a CPU", 2**30)
A100 = Device(None, "gpu", "an A100", 2**30, "8.0", 108)
H100 = Device(None, "gpu", "an H100", 2**30, "9.0", 132)


def select(device, **settings):
    return select_backend(Engine(**settings), device, Needs())


@pytest.fixture
def no_library(monkeypatch):
    monkeypatch.setattr(native, "library_path", lambda: None)
    monkeypatch.setattr(native, "library", native.library.__wrapped__)


def test_a_cpu_gets_its_best_kernels_on_no_more_threads_than_asked(monkeypatch):
    monkeypatch.delenv("JAXINFER_CPU_ISA", raising=False)
    assert select(CPU, threads=1) == CpuKernels(native.instruction_sets()[-1], 1, exact=False)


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


def test_without_the_library_start_up_says_what_is_lost(no_library, caplog):
    assert select(CPU) == Reference()
    assert "times slower" in caplog.text
    assert "C++ compiler" in caplog.text


def test_an_older_gpu_takes_the_reference_with_a_warning(caplog):
    assert select(A100) == Reference("bfloat16")
    assert "an A100 is not one" in caplog.text


def test_an_older_jax_takes_the_reference_with_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert select(H100) == Reference("bfloat16")
    assert "need jax 0.11.2" in caplog.text


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        (CPU, {"kernels": "cpu"}, r"C\+\+ compiler"),
        (H100, {"kernels": "cpu"}, "cannot run on an H100"),
        (CPU, {"kernels": "pallas"}, "needs an NVIDIA Hopper GPU"),
        (A100, {"kernels": "pallas"}, "an A100 is not one"),
        (H100, {"kernels": "pallas", "precision": "exact"}, "work in 16 bits"),
    ],
)
def test_named_kernels_that_cannot_run_are_an_error(no_library, device, settings, message):
    with pytest.raises(ConfigError, match=message):
        select(device, **settings)


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        (CPU, {}, "this is a CPU"),
        (A100, {}, "an A100 is not one"),
        (H100, {"kernels": "reference"}, '"reference"'),
        (H100, {"precision": "exact"}, '"exact"'),
    ],
)
def test_fp8_activations_that_cannot_act_are_an_error(device, settings, message):
    with pytest.raises(ConfigError, match=f'engine.activations = "fp8".*{message}'):
        select(device, activations="fp8", **settings)
