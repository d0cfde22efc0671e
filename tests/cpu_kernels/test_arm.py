"""The Arm kernels, cross-compiled and run under qemu, against float64 and the portable ones."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pytest

from jaxinfer.ops.cpu import CpuKernels, native, panels
from tests.ops.test_matrices import assert_product
from tests.support import matrices
from tests.support.matrices import arranged, random_matrix

TOOLS = ["cmake", "aarch64-linux-gnu-g++", "qemu-aarch64"]
pytestmark = pytest.mark.needs(*TOOLS)

SHAPE, SETS = (70, 512), ["portable", "dotprod", "i8mm"]
FORMATS = [format for format in matrices.FORMATS if panels.held_format(format, SHAPE) == format]
NOISE = np.random.default_rng(0).standard_normal(40_000, np.float32)
NOISE[512:1024] = 1  # the largest int8 sums
FOUR_LANES = native.InstructionSet(0, "portable", 4)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    settings = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", f"CXX_COMPILER={TOOLS[1]}"]
    subprocess.run(
        ["cmake", Path(__file__).parent, *(f"-DCMAKE_{s}" for s in settings)],
        cwd=folder,
        check=True,
    )
    subprocess.run(["cmake", "--build", folder, "--parallel=2"], check=True)
    return folder / "compare"


def run(program, cpu, formats):
    arrays = [NOISE.tobytes()]
    for format in formats:
        matrix = arranged(CpuKernels(FOUR_LANES, 1, exact=True), random_matrix(format, SHAPE)[0])
        arrays += [
            panels.kernel_format(format).name.encode(),
            np.asarray(matrix.parts["panels"].view()).tobytes(),
        ]
    given = b"".join(len(array).to_bytes(8, "little") + array for array in arrays)
    done = subprocess.run(
        [TOOLS[2], "-cpu", cpu, program], input=given, capture_output=True, check=True
    )
    output, results = io.BytesIO(done.stdout), {}
    while line := output.readline():
        name, *words, count = line.decode().split()
        label = " ".join(words)
        results.setdefault(label, {})[name] = np.frombuffer(output.read(4 * int(count)), np.float32)
    return results


@pytest.fixture(scope="module")
def results(program):
    return run(program, "max", FORMATS)


@pytest.mark.parametrize(("cpu", "count"), [("cortex-a72", 1), ("neoverse-n1", 2)])
def test_an_older_cpu_gets_only_what_it_can_run(program, cpu, count):
    assert list(run(program, cpu, FORMATS[3:7])["draw"]) == SETS[:count]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_products(results, format):
    matrix, values = random_matrix(format, SHAPE)
    scales = matrix.parts.get("row_scales", np.ones((SHAPE[0], 1)))
    prefix = f"{panels.kernel_format(format).name}/"
    labels = [label for label in results if label.startswith(prefix)]
    assert len(labels) == 19
    for label, name in ((label, name) for label in labels for name in SETS):
        actual, (_, kind, tokens) = results[label][name], label.split("/")
        if kind == "embed":
            np.testing.assert_allclose(actual * scales[-1], values[-1], rtol=1e-6, atol=1e-7)
        else:
            x, ops = NOISE[: int(tokens) * SHAPE[1]], CpuKernels(FOUR_LANES, 1, kind == "exact")
            assert_product(
                ops,
                format,
                actual.reshape(-1, SHAPE[0]) * scales.T,
                x.reshape(-1, SHAPE[1]),
                values,
            )


def test_all_else_equals_the_portable_kernels(results):
    others = {label: by_set for label, by_set in results.items() if label.count("/") < 2}
    assert len(others) == 21
    for label, by_set in others.items():
        assert np.ptp(by_set["portable"]) > 0
        for name in SETS[1:]:
            np.testing.assert_allclose(by_set[name], by_set["portable"], 0, 2e-5, False, label)
