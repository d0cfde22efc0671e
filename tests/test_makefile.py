"""Which Python and extra `make` would install with, among programs that are stood in for."""

import shutil
import subprocess

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.needs("make")

FAILURE = "echo NVIDIA-SMI has failed; exit 9"


@pytest.mark.parametrize(
    ("driver", "recent", "installed", "python", "package"),
    [
        ("echo 580.65.06, 9.0", ["python3.13"], None, "python3.13", ".[cuda13]"),
        ("echo 590.44.01, 12.0", ["python3", "python3.12"], None, "python3", ".[cuda13]"),
        ("echo 570.86.15, 9.0", ["python3.12", "python3.13"], None, "python3.12", ".[cuda12]"),
        ("echo 580.65.06, 7.0; echo 580.65.06, 9.0", [], None, "python3", ".[cuda12]"),
        ("echo 580.65.06, 9.0", ["python3"], "cuda12", "python3", ".[cuda12]"),
        (FAILURE, ["python3.12"], None, "python3", "."),
    ],
)
def test_the_driver_decides(tmp_path, driver, recent, installed, python, package):
    scripts = {"nvidia-smi": driver, "python3": "exit 1"} | dict.fromkeys(recent, "exit 0")
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "awk").symlink_to(shutil.which("awk"))
    venv = tmp_path / "venv"
    if installed:
        (venv / "lib/python3.12/site-packages" / f"jax_{installed}_plugin").mkdir(parents=True)
    command = [shutil.which("make"), "--dry-run", "serve", f"VENV={venv}"]
    said = subprocess.check_output(command, cwd=ROOT, env={"PATH": str(tmp_path)}, text=True)
    assert f"|| {python} -m venv" in said
    assert f"--editable '{package}'" in said
    assert ("need Python 3.12" in said) == (package != ".")
