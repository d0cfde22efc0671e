"""The GPU check's own workings, on a CPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu import check, engine
from benchmarks.gpu.check import Check, Stage
from jaxinfer.ops.reference import Reference
from tests.conftest import ROOT


def records(folder):
    lines = (folder / "gpu-check.jsonl").read_text().splitlines()
    return {record.pop("stage"): record for record in map(json.loads, lines)}


@pytest.mark.exhaustive(when=lambda only: not only)
@pytest.mark.parametrize("only", [[], ["--only", "throughput"]], ids=["whole", "one stage"])
def test_the_gpu_check_runs_from_a_bare_checkout(only, tmp_path):
    command = [ROOT / "scripts" / "gpu-check", "--rehearse", *only]
    haste = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    environment = os.environ | {"PYTHON": sys.executable, "XLA_FLAGS": haste, "OUT": "out"}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "that TensorRT-LLM publishes" in done.stdout
    stages = records(tmp_path / "out")
    assert {record["status"] for record in stages.values()} == {"ok"}
    figures = stages["throughput"]["figures"]
    assert figures["tokens_per_s"] > 0
    assert 0 < figures["median_gap_s"] <= figures["p99_gap_s"]


class Scripted(Check):
    def command(self, stage):
        return ["-c", stage.subject]


GOOD = """print('{"summary": "fine"}')"""
HANG = "import time; print('so far', flush=True); time.sleep(60)"


def test_a_stage_loses_only_its_own_figures_and_none_outlasts_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(check, "_LEAST_SECONDS", 0.2)
    scripts = [("hang", HANG, 1), ("crash", "import os; os.abort()", 9), ("good", GOOD, 9)]
    scripts += [("cut", HANG, 99), ("never", GOOD, 9)]
    run = Scripted([], 4, 1, tmp_path)
    run.run_all([[Stage(name, name, *rest)] for name, *rest in scripts], 1)
    stages = records(tmp_path).values()
    assert [s["status"] for s in stages] == ["FAILED", "FAILED", "ok", *["out of time"] * 2]
    assert [s["figures"] for s in stages] == [None, None, {"summary": "fine"}, None, None]
    assert sum(s["seconds"] for s in stages) < 6
    assert "so far\nstopped after" in (tmp_path / "gpu-check.log").read_text()


def test_the_kernels_tests_come_next_if_a_tiny_model_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    scripts = [("engine", "1 / 0"), ("other", GOOD), ("tests", GOOD)]
    Scripted([], 60, 1, tmp_path).run_all([[Stage(n, n, its, 9)] for n, its in scripts], 1)
    assert [name.split()[0] for name in records(tmp_path)] == ["engine", "tests", "other"]


@pytest.mark.exhaustive
def test_the_first_stage_notices_a_wrong_kernel(tmp_path, monkeypatch):
    class Wrong(Reference):
        def paged_attention(self, q, kv_cache, pages, how, **more):
            return super().paged_attention(q, kv_cache, pages, how._replace(window=64), **more)

    backends = iter([Wrong(), Reference()])
    monkeypatch.setattr("jaxinfer.loader.planning.select_backend", lambda *_, **__: next(backends))
    with pytest.raises(AssertionError, match="differs from the reference"):
        engine.try_model("experts", tmp_path)
