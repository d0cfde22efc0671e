"""Whether the GPU path works, and then how fast it is, with the most valuable figures first.

Each stage is a process with a time limit, so one that hangs or crashes loses only its own figures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.report import Report
from benchmarks.gpu.sizes import DRAFTERS, HYBRIDS, TINY_MODELS, sizes_for

TOTAL_SECONDS = 470
_LEAST_SECONDS = 8  # that are worth giving to a stage
_REHEARSAL_PATIENCE = 10  # times the limits
OK, FAILED, LATE = "ok", "FAILED", "out of time"
_WEIGHTS = ["bf16", "fp8", "nvfp4"]
NAMES = ["engine", "throughput", "self-check", *_WEIGHTS, "attention", *HYBRIDS, "tests"]
NAMES += [*DRAFTERS, "transformers"]


class Stage(NamedTuple):
    name: str  # by which `--only` picks it
    kind: str
    subject: str
    seconds: float

    def __str__(self) -> str:
        return self.kind if self.kind == self.subject else f"{self.kind} ({self.subject})"


class Result(NamedTuple):
    status: str
    seconds: float = 0.0
    figures: dict[str, Any] | None = None
    shown: str = ""
    logged: str = ""


Round = list[Stage]  # whose stages run side by side, unless there is one, which may be timed


def _tests(rehearse: bool) -> Round:
    cases = ["test_attend", "test_project and int", "test_project and not int", "test_experts"]
    cases += ["not (test_attend or test_project or test_experts)"]
    chosen = [f"({case}) and mosaic-{chip}" for case in cases for chip in ("small", "whole")]
    chosen = ["test_embed and reference-bf16"] if rehearse else chosen
    return [Stage("tests", "tests", selection, 130) for selection in chosen]


def schedule(rehearse: bool) -> list[Round]:
    """bfloat16 compiles alone, as XLA tunes its products by timing them."""

    def compiling(names: Sequence[str]) -> Round:
        return [Stage(name, "compile", name, 120) for name in names]

    def timing(kind: str, names: Sequence[str], seconds: float) -> list[Round]:
        return [[Stage(name, kind, name, seconds)] for name in names]

    checks = [Stage("self-check", "self-check", name, 120) for name in ("throughput", HYBRIDS[1])]
    return [
        [
            *(Stage("engine", "engine", name, 90) for name in TINY_MODELS),
            *compiling(["throughput"]),
        ],
        *timing("limits", ["limits"], 30),
        *timing("throughput", ["throughput"], 120),
        [*checks, *compiling([*_WEIGHTS[1:], *HYBRIDS])],
        *timing("model", _WEIGHTS, 90),
        *timing("attention", ["attention"], 40),
        *timing("model", HYBRIDS, 90),
        [*_tests(rehearse), *compiling(DRAFTERS)],
        *timing("rounds", DRAFTERS, 90),
        *timing("transformers", ["transformers"], 150),
        *timing("sweep", ["sweep"], TOTAL_SECONDS),
    ]


class Check:
    def __init__(self, flags: list[str], seconds: float, patience: float, out: Path | None) -> None:
        self._flags, self._patience, self._out = flags, patience, out
        self._deadline = time.monotonic() + seconds * patience
        self._report, self._writing = Report(sizes_for("--rehearse" in flags)), threading.Lock()
        self.failed, self.missed = list[Stage](), list[Stage]()

    def run_all(self, rounds: list[Round], threads: int) -> None:
        """If a tiny model fails, the kernels' tests come next, as they may say why."""
        while rounds:
            stages, *rounds = rounds
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self.run, stages, [len(stages) > 1] * len(stages)))
            if any(stage.kind == "engine" for stage in self.failed):
                rounds.sort(key=lambda its: its[0].kind != "tests")

    def run(self, stage: Stage, shares: bool) -> None:
        began, own = time.monotonic(), stage.seconds * self._patience
        if (limit := min(own, self._deadline - began)) < min(own, _LEAST_SECONDS):
            self._write(stage, Result(LATE))
            return
        code, output, errors = _python(self.command(stage), limit, shares)
        seconds, (*lines, last) = time.monotonic() - began, output.splitlines() or [""]
        if code == 0 and stage.kind == "tests":
            result = Result(OK, seconds, {"summary": last})
        elif code == 0:
            result = Result(OK, seconds, json.loads(last), "\n".join(lines), errors)
        else:
            ending = f"stopped after {limit:.0f} s" if code is None else f"exit status {code}"
            whole, is_cut = f"{errors}{output}{ending}", code is None and limit < own
            result = Result(LATE if is_cut else FAILED, seconds, None, whole[-1200:], whole)
        self._write(stage, result)

    def command(self, stage: Stage) -> list[str]:
        if stage.kind == "tests":
            quiet = ["-q", "--tb=line", "-p", "no:cacheprovider"]
            return ["-m", "pytest", *quiet, "tests/ops", "-k", stage.subject]
        return ["-m", "benchmarks.gpu.stage", stage.kind, stage.subject, *self._flags]

    def _write(self, stage: Stage, result: Result) -> None:
        """At once, so that it outlasts whatever becomes of the run."""
        status, seconds, figures, shown, logged = result
        with self._writing:
            words = self._report.describe(stage.kind, stage.subject, figures) if figures else status
            if status != OK:
                (self.failed if status == FAILED else self.missed).append(stage)
            print(text := f"{stage}, {seconds:.0f} s: {words}\n{shown}".rstrip(), flush=True)
            if self._out:
                record = {"stage": str(stage), "status": status, "seconds": round(seconds, 1)}
                with (self._out / "gpu-check.jsonl").open("a") as file:
                    print(json.dumps(record | {"figures": figures}), file=file)
                with (self._out / "gpu-check.log").open("a") as file:
                    print(f"{text}\n{logged}".rstrip(), file=file)


def _python(arguments: list[str], limit: float, shares: bool) -> tuple[int | None, str, str]:
    """Its exit status, or None if it was stopped, and what it wrote to each stream."""
    environment = os.environ | ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if shares else {})
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        command, code = [sys.executable, *arguments], None
        process = subprocess.Popen(command, stdout=out, stderr=errors, env=environment)
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            for stop in (process.terminate, process.kill):
                stop()
                with suppress(subprocess.TimeoutExpired):  # the driver may hold on to it
                    process.wait(2)
        out.seek(0)
        errors.seek(0)
        return code, out.read().decode(errors="replace"), errors.read().decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--only", nargs="+", choices=[*NAMES, "sweep"], default=NAMES)
    parser.add_argument("--profile", action="store_true", help="say where each step's time goes")
    arguments, began = parser.parse_args(), time.monotonic()
    if (
        not arguments.rehearse
        and _python(["-c", "import jax; jax.devices('gpu')"], 60, True)[0] != 0
    ):
        sys.exit("JAX sees no GPU. --rehearse tries this check itself without one.")

    flags = [f"--{flag}" for flag in ("rehearse", "profile") if getattr(arguments, flag)]
    out = Path(folder) if (folder := os.environ.get("OUT")) else None
    patience = _REHEARSAL_PATIENCE if arguments.rehearse else 1
    check = Check(flags, TOTAL_SECONDS - (time.monotonic() - began), patience, out)
    names = set(arguments.only)
    names |= {"limits"} if names & {*_WEIGHTS, "attention", *HYBRIDS, "transformers"} else set()
    rounds = ([s for s in its if s.name in names] for its in schedule(arguments.rehearse))
    check.run_all([its for its in rounds if its], 2 if arguments.rehearse else 16)

    verdict = f"FAILED: {', '.join(map(str, check.failed))}" if check.failed else "No stage failed"
    print(f"\n{verdict}, in {time.monotonic() - began:.0f} s")
    if missed := dict.fromkeys(stage.name for stage in check.missed if stage.name in NAMES):
        print(f"For those that ran out of time: --only {' '.join(missed)}")
    sys.exit(bool(check.failed))


if __name__ == "__main__":
    main()
