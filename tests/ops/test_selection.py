import jax
import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError
from jaxinfer.ops import select_backend
from jaxinfer.ops.cpu import CpuKernels, native
from jaxinfer.ops.reference import Reference

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU kernels")


@pytest.fixture
def no_library(monkeypatch):
    monkeypatch.setattr(native, "library_path", lambda: None)
    monkeypatch.setattr(native, "library", native.library.__wrapped__)


def test_a_cpu_gets_its_best_kernels_on_no_more_threads_than_asked(monkeypatch):
    monkeypatch.delenv("JAXINFER_CPU_ISA", raising=False)
    best = native.instruction_sets()[-1]
    assert select_backend(Engine(threads=1), "cpu") == CpuKernels(best, 1, exact=False)


def test_an_instruction_set_can_be_named(monkeypatch):
    monkeypatch.setenv("JAXINFER_CPU_ISA", "portable")
    assert select_backend(Engine(), "cpu").isa.name == "portable"
    monkeypatch.setenv("JAXINFER_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"'mmx'.*portable"):
        select_backend(Engine(), "cpu")


def test_without_the_library_start_up_says_what_is_lost(no_library, caplog):
    assert select_backend(Engine(), "cpu") == Reference()
    assert "times slower" in caplog.text
    assert "C++ compiler" in caplog.text


def test_named_kernels_that_cannot_run_are_an_error(no_library):
    with pytest.raises(ConfigError, match=r"C\+\+ compiler"):
        select_backend(Engine(kernels="cpu"), "cpu")
    with pytest.raises(ConfigError, match="cannot run on a gpu"):
        select_backend(Engine(kernels="cpu"), "gpu")
    with pytest.raises(ConfigError, match="pallas"):
        select_backend(Engine(kernels="pallas"), "cpu")
