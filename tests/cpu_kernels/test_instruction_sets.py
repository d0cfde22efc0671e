"""Every x86 set compiles to its own instructions, whichever this CPU runs."""

import subprocess

import jax
import numpy as np
import pytest

from jaxinfer.cpu_kernels import isa, library
from jaxinfer.cpu_kernels.ffi import Call
from jaxinfer.ops.cpu import CpuKernels
from jaxinfer.quant import NVFP4, Affine, Floats
from tests.support.matrices import arranged, random_matrix

pytestmark = pytest.mark.skipif(isa.host_architecture() != "x86_64", reason="this is no x86")

SETS = {its.name: its for its in isa.INSTRUCTION_SETS["x86_64"]}


@pytest.mark.needs("objdump")
@pytest.mark.parametrize(
    ("name", "format", "wanted", "unwanted"),
    [
        ("avxvnni", NVFP4(), ["{vex} vpdpbusd", "vpshufb"], ["zmm", "ymm16", "vpmaddubsw"]),
        ("avx512bw", NVFP4(), ["vpmaddubsw %zmm", "vpshufb %zmm"], ["vpdp"]),
        ("avx512bw", Affine(8, 32), ["vpmaddwd %zmm"], ["vpdp"]),
        ("avx512", NVFP4(), ["vpdpbusd %zmm"], ["vpmaddubsw"]),
        ("avx512bf16", Floats("bfloat16"), ["vdpbf16ps"], []),
    ],
)
def test_a_product_has_the_instructions_of_its_set(
    name, format, wanted, unwanted, tmp_path, monkeypatch
):
    ops, calls, run = CpuKernels(SETS[name], 1, exact=False), [], Call.run
    monkeypatch.setattr(Call, "run", lambda call: calls.append(call) or run(call))
    weight = arranged(ops, random_matrix(format, (64, 64))[0])
    jax.eval_shape(ops.project, np.ones((9, 64), np.float32), [weight], np.int32(9))
    for file, code in library.with_callees(calls[0].symbol.name).items():
        (tmp_path / file).write_bytes(code)
    listing = subprocess.check_output(["objdump", "-d", *tmp_path.iterdir()], text=True)
    assert [word for word in wanted + unwanted if word in listing] == wanted
