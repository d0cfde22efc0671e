"""One list of cases runs on every back end that the default device has."""

from contextlib import nullcontext

import jax
import pytest

from jaxinfer.ops.cpu import CpuKernels, native
from jaxinfer.ops.reference import Reference
from tests.support.interpreter import HAS_INTERPRETER, interpreting

ON_CPU = jax.default_backend() == "cpu"


def backends():
    found = {"reference": Reference(), "reference-bf16": Reference("bfloat16")}
    if ON_CPU and native.library_path():
        for isa in native.instruction_sets():
            found[f"{isa.name}-exact"] = CpuKernels(isa, threads=3, exact=True)
            found[f"{isa.name}-fast"] = CpuKernels(isa, threads=2, exact=False)
    if HAS_INTERPRETER or not ON_CPU:
        from jaxinfer.ops.pallas.backend import PallasKernels
        from jaxinfer.ops.pallas.tuning import Tuning

        # On a small chip, a block has enough work to reuse its stages. A real one splits it finely.
        found["mosaic-small"] = PallasKernels(tuning=Tuning(2))
        if not ON_CPU:
            found["mosaic-whole"] = PallasKernels()
    return found


BACKENDS = backends()


@pytest.fixture(params=BACKENDS)
def ops(request):
    with interpreting() if ON_CPU and "mosaic" in request.param else nullcontext():
        yield BACKENDS[request.param]
