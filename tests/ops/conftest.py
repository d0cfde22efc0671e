"""One list of cases runs on every back end that the default device has."""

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

        # The interpreter runs blocks one by one, so it gets a small chip that still splits work.
        found["mosaic"] = PallasKernels(tuning=Tuning(6) if ON_CPU else Tuning())
    return found


BACKENDS = backends()


@pytest.fixture(params=BACKENDS)
def ops(request, capfd):
    if request.param == "mosaic" and ON_CPU:
        with interpreting(capfd):
            yield BACKENDS[request.param]
    else:
        yield BACKENDS[request.param]
