"""The kernel tests on the GPU, then published shapes against the GPU's own measured limits.

Each stage is a process with a time limit, so one that hangs or crashes loses only its own figures.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from benchmarks.gpu.sizes import DRAFTERS, HYBRIDS, sizes_for

TOTAL_SECONDS = 470
SPEEDUP_TARGETS = {"fp8": 1.6, "nvfp4": 2.3}
DENSE = ["bf16", *SPEEDUP_TARGETS, "transformers"]
STAGES = ["tests", "attention", *DENSE, *HYBRIDS, *DRAFTERS]


@dataclass
class Check:
    rehearse: bool
    stages: list[str]
    profile: bool
    began: float = field(default_factory=time.perf_counter)
    failures: list[str] = field(default_factory=list)

    def python(self, name: str, limit: float, *arguments: str, share: bool = False) -> list[str]:
        """The lines that a process printed, or none if it failed."""
        limit = min(limit, TOTAL_SECONDS - (time.perf_counter() - self.began))
        environment = os.environ | ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if share else {})
        command = [sys.executable, "-m", *arguments]
        try:
            done = subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, text=True, timeout=limit
            )
            if not done.returncode:
                return done.stdout.splitlines()
            print(f"{done.stdout[-3000:]}\n{name} FAILED")
        except subprocess.TimeoutExpired as late:
            print(
                f"{(late.stdout or b'').decode()[-3000:]}\n{name} FAILED to finish in {limit:.0f} s"
            )
        self.failures.append(name)
        return []

    def stage(self, name: str, limit: float, subject: str = "bf16") -> Any:
        arguments = ["benchmarks.gpu.stage", name, subject, *["--rehearse"] * self.rehearse]
        lines = self.python(f"{name} ({subject})", limit, *arguments, share=name == "compile")
        for line in lines[:-1]:
            print(line)
        figures = json.loads(lines[-1]) if lines else None
        if self.profile and name == "model" and figures:
            for phase in ("decode", "prefill"):
                print(f"The kernels of {phase} in {subject}:\n{figures[f'{phase}_kernels']}")
        return figures

    def test(self, selection: str) -> None:
        arguments = [
            "pytest",
            "-q",
            "--tb=line",
            "-p",
            "no:cacheprovider",
            "tests/ops",
            "-k",
            selection,
        ]
        for summary in self.python(selection, 130, *arguments, share=True)[-1:]:
            print(f"{selection}: {summary}")

    def test_and_compile(self) -> None:
        """All at once, as nothing here is timed. bfloat16 compiles later, as XLA tunes it."""
        cases = ["test_attend", "stored", "test_project and int", "test_project and not int"]
        cases += ["test_matrices and not test_project", "test_experts", "test_recurrence"]
        backends = ["mosaic-small", "mosaic-whole"]
        selections = [f"({case}) and {ops}" for case in cases for ops in backends]
        selections = ["test_embed and reference-bf16"] if self.rehearse else selections
        with ThreadPoolExecutor(2 if self.rehearse else 18) as threads:
            jobs = [threads.submit(self.test, s) for s in selections if "tests" in self.stages]
            packed = [
                name for name in (*SPEEDUP_TARGETS, *HYBRIDS, *DRAFTERS) if name in self.stages
            ]
            jobs += [threads.submit(self.stage, "compile", 200, name) for name in packed]
        for job in jobs:
            job.result()

    def benchmark(self) -> None:
        sizes = sizes_for(self.rehearse)
        device = self.stage("limits", 40) or {
            "device": "?",
            "bandwidth": math.nan,
            "flops": math.nan,
        }
        bandwidth, flops = device["bandwidth"], device["flops"]
        print(
            f"\n{device['device']}: copy {bandwidth / 1e9:.0f} GB/s, "
            f"matmul {flops / 1e12:.4g} TFLOP/s"
        )
        if "attention" in self.stages and (rate := self.stage("attention", 60)):
            shape = f"{sizes.attention_rows} x {sizes.attention_tokens}"
            print(f"Attention of {shape}: {rate / bandwidth:.0%} of copy bandwidth (target 80%)")

        plain = math.nan  # our tokens a second in bfloat16
        for name in (name for name in DENSE if name in self.stages):
            figures = (
                self.stage(name, 200) if name == "transformers" else self.stage("model", 150, name)
            )
            if not figures:
                continue
            decode, prefill = figures["decode_tokens_per_s"], figures["prefill_tokens_per_s"]
            target = f" (target {SPEEDUP_TARGETS[name]})" if name in SPEEDUP_TARGETS else ""
            note = f"{decode / plain:.2f} x our bf16{target}"
            if name == "bf16":
                plain, share = decode, figures["decode_gb_per_s"] * 1e9 / bandwidth
                note = f"{share:.0%} of copy bandwidth (target 70%)"
            print(f"{name}, {figures['kernels']}\n  decode   {decode:8.1f} tokens/s, {note}")
            share = 2 * sizes.layer_weights * prefill / flops
            print(
                f"  prefill  {prefill:8.0f} tokens/s, {share:.0%} of the matmul rate (target 55%)"
            )

        for name in (name for name in HYBRIDS if name in self.stages):
            if figures := self.stage("model", 200, name):
                share = figures["decode_gb_per_s"] * 1e9 / bandwidth
                print(
                    f"{name} in NVFP4, {figures['kernels']}\n"
                    f"  decode   {figures['decode_tokens_per_s']:8.1f} tokens/s, "
                    f"{share:.0%} of copy bandwidth\n"
                    f"  prefill  {figures['prefill_tokens_per_s']:8.0f} tokens/s"
                )

        for name in (name for name in DRAFTERS if name in self.stages):
            if figures := self.stage("rounds", 200, name):
                print(
                    f"{HYBRIDS[0]} with {name}: a round of {figures['drafts']} drafts takes "
                    f"{figures['round_ms']:.2f} ms, or {figures['ratio']:.2f} decode steps"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--only", nargs="+", choices=[*STAGES, "sweep"], default=STAGES)
    parser.add_argument("--profile", action="store_true", help="say where each step's time goes")
    arguments = parser.parse_args()
    has_gpu = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not arguments.rehearse and subprocess.run(has_gpu, capture_output=True).returncode:
        sys.exit("JAX sees no GPU. --rehearse tries this check itself without one.")

    check = Check(arguments.rehearse, arguments.only, arguments.profile)
    check.test_and_compile()
    check.benchmark()
    if "sweep" in check.stages:
        check.stage("sweep", TOTAL_SECONDS)
    verdict = f"FAILED: {', '.join(check.failures)}" if check.failures else "All stages passed"
    print(f"\n{verdict}, in {time.perf_counter() - check.began:.0f} s")
    sys.exit(bool(check.failures))


if __name__ == "__main__":
    main()
