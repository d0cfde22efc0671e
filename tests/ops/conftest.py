"""One list of cases runs on every back end that the default device has, and on Arm's in qemu."""

from contextlib import nullcontext

import jax
import pytest

from jaxinfer.ops.reference import Reference
from jaxinfer.platform.device import find_device
from tests.support.interpreter import HAS_INTERPRETER, interpreting

ON_CPU = jax.default_backend() == "cpu"


def cpu_backends():
    from jaxinfer.cpu_kernels.isa import available, host_architecture  # a GPU machine may lack LLVM
    from jaxinfer.ops.cpu import CpuKernels
    from tests.support.arm import SETS, EmulatedKernels
    from tests.support.x86 import simulated_sets

    # Exact kernels differ only by the width of a vector.
    for isa in {isa.lanes: isa for isa in available() if not isa.multiplies_bfloat16}.values():
        yield f"{isa.name}-exact", CpuKernels(isa, threads=3, exact=True)
    for isa in available():
        yield f"{isa.name}-fast", CpuKernels(isa, threads=2, exact=False)
    if host_architecture() != "aarch64":
        for isa in simulated_sets():
            yield f"{isa.name}-fast", CpuKernels(isa, threads=2, exact=False)
        yield "qemu-dotprod-exact", EmulatedKernels(SETS["dotprod"], 3, exact=True)  # as is i8mm's
        for name, isa in SETS.items():
            yield f"qemu-{name}-fast", EmulatedKernels(isa, threads=2, exact=False)


def backends():
    found = {"reference": Reference(), "reference-bf16": Reference("bfloat16")}
    if ON_CPU:
        found.update(cpu_backends())
    if HAS_INTERPRETER or not ON_CPU:
        from jaxinfer.ops.pallas.backend import PallasKernels
        from jaxinfer.ops.pallas.tuning import Tuning
        from jaxinfer.pallas_kernels.architecture import Architecture

        # On a small chip, a block has enough work to reuse its stages. A real one splits it finely.
        real = Tuning() if ON_CPU else Tuning.of(find_device(0))
        found["mosaic-small"] = PallasKernels(tuning=Tuning(2, real.gpu))
        if ON_CPU:
            for name, capability in ("ampere", (8, 6)), ("blackwell", (12, 0)):
                found[f"mosaic-{name}"] = PallasKernels(tuning=Tuning(2, Architecture(capability)))
        else:
            found["mosaic-whole"] = PallasKernels(tuning=real)
            if real.gpu.has_wgmma and HAS_INTERPRETER:  # whose jax the other GPUs need too
                found["mosaic-mma"] = PallasKernels(tuning=Tuning(2, Architecture((9, 0), True)))
    return found


BACKENDS = backends()


def repeats(name, module):
    """Whether another back end runs the same code, as only products are rounded or use a dot."""
    if not name.endswith("-fast") or module in ("test_matrices", "test_experts"):
        return False
    return module != "test_draws" or name.replace("-fast", "-exact") not in BACKENDS


def marked(name, module):
    marks = [pytest.mark.needs(*BACKENDS[name].programs)] if name.startswith("qemu") else []
    is_slow = "qemu-portable" in name or "simulated" in name or repeats(name, module)
    # tests/pallas_kernels runs a whole model on these, which has all but the delta rule.
    is_slow |= name in ("mosaic-ampere", "mosaic-blackwell") and (
        (name, module) != ("mosaic-ampere", "test_recurrence")
    )
    return pytest.param(name, marks=marks + [pytest.mark.exhaustive] * is_slow)


def pytest_generate_tests(metafunc):
    if "ops" in metafunc.fixturenames:
        names = [marked(name, metafunc.definition.path.stem) for name in BACKENDS]
        metafunc.parametrize("ops", names, indirect=True)


@pytest.fixture
def ops(request):
    with interpreting() if ON_CPU and "mosaic" in request.param else nullcontext():
        yield BACKENDS[request.param]
