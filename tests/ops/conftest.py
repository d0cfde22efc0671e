"""One list of cases runs on every back end that the default device has."""

import jax
import pytest

from jaxinfer.ops.cpu import CpuKernels, native
from jaxinfer.ops.reference import Reference


def backends():
    found = {"reference": Reference(), "reference-bf16": Reference("bfloat16")}
    if jax.default_backend() == "cpu":
        for isa in native.instruction_sets():
            found[f"{isa.name}-exact"] = CpuKernels(isa, threads=3, exact=True)
            found[f"{isa.name}-fast"] = CpuKernels(isa, threads=2, exact=False)
    return found


BACKENDS = backends()


@pytest.fixture(params=BACKENDS)
def ops(request):
    return BACKENDS[request.param]
