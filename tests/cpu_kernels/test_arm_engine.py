"""The whole engine on an aarch64 Python under qemu: XLA, LLVM, the linker and the kernels."""

import json
import shlex
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from tests.checkpoint.test_released import IDS, RELEASED
from tests.conftest import ROOT
from tests.support.arm import CPUS, QEMU, SYSTEM
from tests.support.oracle import kl_divergence, load_oracle, oracle_greedy, oracle_logits

pytestmark = [pytest.mark.exhaustive, pytest.mark.needs(QEMU, "micromamba")]

GLIBCS = [f"_2_{minor}" for minor in range(36, 16, -1)]
RUN = """
import json, sys
import jaxinfer

sys.executable = sys.argv.pop()  # which starts the sandbox for chat templates
ids, results = json.loads(sys.argv[1]), []
for folder, settings in json.loads(sys.argv[2]):
    with jaxinfer.load(folder, **settings) as llm:
        tokens = llm.generate(ids, max_tokens=8, temperature=0, ignore_eos=True).token_ids
        results.append([llm._processor.plan.ops.isa.name, llm.logits(ids).tolist(), tokens])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A command for qemu. The environment is kept, as it takes minutes to make."""
    root, staged = ROOT / ".tools" / "aarch64", tmp_path_factory.mktemp("staged")
    if not (done := root / ".installed").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--platform=linux-aarch64"]
        subprocess.run(
            [*create, "-p", root, "-c", "conda-forge", "python=3.12", "libstdcxx"], check=True
        )
        wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        tags = [f"--platform=manylinux{glibc}_aarch64" for glibc in (*GLIBCS, "2014")]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *tags]
        subprocess.run(
            [*pip, "--python-version=3.12", "--target", root / "packages", *wanted], check=True
        )
        done.touch()
    subprocess.run([ROOT / "scripts" / "stage", staged], check=True)
    paths = f"PYTHONPATH={staged}:{root}/packages", f"LD_LIBRARY_PATH={root}/lib"
    return ["-L", SYSTEM, "-E", ",".join(paths), root / "bin" / "python3.12", "-P"]


@pytest.mark.parametrize("name", CPUS)
def test_each_cpu_gets_its_kernels_and_they_agree_with_transformers(python, tiny, tmp_path, name):
    models = [
        (str(tiny), {"engine": {"precision": "exact"}}),
        (str(RELEASED / "format-2"), {"engine": {"precision": "exact"}}),
        (str(tiny), {"model": {"quantize": "int8"}}),
    ]
    script, emulated = tmp_path / "python", map(str, [QEMU, "-cpu", CPUS[name], *python])
    script.write_text(f'#!/bin/sh\nexec {shlex.join(emulated)} "$@"\n')
    script.chmod(0o700)
    command = [script, "-c", RUN, json.dumps(IDS), json.dumps(models), script]
    sets, logits, tokens = zip(*json.loads(subprocess.check_output(command)), strict=True)
    oracle = load_oracle(tiny)
    expected = oracle_logits(oracle, IDS)

    assert set(sets) == {name}
    np.testing.assert_allclose(logits[0], expected, rtol=0, atol=1e-3)
    assert tokens[0] == oracle_greedy(oracle, IDS, 8)
    np.testing.assert_allclose(logits[1], np.load(RELEASED / "format-2.npy"), rtol=0, atol=1e-3)
    assert kl_divergence(expected, np.float32(logits[2])).mean() < 6e-3
