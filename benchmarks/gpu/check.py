"""The kernel tests on the GPU, then Qwen3-8B's shape against the GPU's own measured limits.

Each stage is a process with a time limit, so one that hangs or crashes loses only its own figures.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from benchmarks.gpu.sizes import sizes_for

TOTAL_SECONDS = 470
SPEEDUP_TARGETS = {"fp8": 1.6, "nvfp4": 2.3}


@dataclass
class Check:
    rehearse: bool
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
        except subprocess.TimeoutExpired:
            print(f"{name} FAILED to finish in {limit:.0f} s")
        self.failures.append(name)
        return []

    def stage(self, name: str, limit: float, weights: str = "bf16") -> Any:
        arguments = ["benchmarks.gpu.stage", name, weights, *["--rehearse"] * self.rehearse]
        lines = self.python(f"{name} ({weights})", limit, *arguments, share=name == "compile")
        for line in lines[:-1]:
            print(line)
        return json.loads(lines[-1]) if lines else None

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
        cases.append("test_matrices and not test_project")
        selections = [
            f"({case}) and {ops}" for case in cases for ops in ("mosaic", "reference-bf16")
        ]
        with ThreadPoolExecutor(2 if self.rehearse else 16) as threads:
            threads.map(
                self.test, ["test_embed and reference-bf16"] if self.rehearse else selections
            )
            threads.map(lambda weights: self.stage("compile", 130, weights), SPEEDUP_TARGETS)

    def benchmark(self) -> None:
        sizes = sizes_for(self.rehearse)
        if not (device := self.stage("limits", 60)):
            return
        bandwidth, flops = device["bandwidth"], device["flops"]
        print(
            f"\n{device['device']}: copy {bandwidth / 1e9:.0f} GB/s, bfloat16 matmul {flops / 1e12:.4g} TFLOP/s"
        )
        print(
            f"Decode attention of {sizes.attention_rows} x {sizes.attention_tokens}: "
            f"{device['attention'] / bandwidth:.0%} of copy bandwidth (target 80%)"
        )
        if not (plain := self.stage("model", 130)):
            return
        in_layers = (
            plain["weight_bytes"] / 2 - 2 * sizes.config["vocab_size"] * sizes.config["hidden_size"]
        )

        def report(name: str, figures: Any, decode_note: str) -> None:
            decode, prefill = figures["decode_tokens_per_s"], figures["prefill_tokens_per_s"]
            print(
                f"{name}\n  decode   {decode:8.1f} tokens/s, {decode_note}\n  prefill  {prefill:8.0f} "
                f"tokens/s, {2 * in_layers * prefill / flops:.0%} of the matmul rate (target 55%)"
            )

        def speedup(figures: Any) -> str:
            return f"{figures['decode_tokens_per_s'] / plain['decode_tokens_per_s']:.2f} x our bf16"

        share = plain["decode_gb_per_s"] * 1e9 / bandwidth
        report(f"bf16, {plain['kernels']}", plain, f"{share:.0%} of copy bandwidth (target 70%)")
        for weights, target in SPEEDUP_TARGETS.items():
            if packed := self.stage("model", 90, weights):
                report(
                    f"{weights}, {packed['kernels']}",
                    packed,
                    f"{speedup(packed)} (target {target})",
                )
        if peer := self.stage("transformers", 200):
            report("transformers, static cache and torch.compile", peer, speedup(peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--sweep", action="store_true", help="time tile sizes instead")
    arguments = parser.parse_args()
    has_gpu = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not arguments.rehearse and subprocess.run(has_gpu, capture_output=True).returncode:
        sys.exit("JAX sees no GPU. --rehearse tries this check itself without one.")

    check = Check(arguments.rehearse)
    if arguments.sweep:
        check.stage("sweep", TOTAL_SECONDS)
    else:
        check.test_and_compile()
        check.benchmark()
    verdict = f"FAILED: {', '.join(check.failures)}" if check.failures else "All stages passed"
    print(f"\n{verdict}, in {time.perf_counter() - check.began:.0f} s")
    sys.exit(bool(check.failures))


if __name__ == "__main__":
    main()
