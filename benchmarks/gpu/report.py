"""Each stage's figures in words, beside their targets."""

import math
from dataclasses import dataclass, field
from typing import Any

from benchmarks.gpu.sizes import HYBRIDS, Sizes

_SPEEDUP_TARGETS = {"fp8": 1.6, "nvfp4": 2.3}
_TENSORRT_LLM = 15_220  # tokens a second that it publishes for Llama-3.1-8B in FP8 on an H100


@dataclass
class Report:
    """A figure that is relative to a stage which gave none is NaN."""

    sizes: Sizes
    device: dict[str, Any] = field(
        default_factory=lambda: {"bandwidth": math.nan, "flops": math.nan}
    )
    plain: float = math.nan  # our tokens a second in bfloat16

    def describe(self, kind: str, subject: str, figures: dict[str, Any]) -> str:
        sizes = self.sizes
        match kind:
            case "engine":
                return "{kernels}, {error:.3f} from the reference (limit {limit})".format_map(
                    figures
                )
            case "compile":
                return ", ".join(figures["buckets"])
            case "limits":
                self.device = figures
                return (
                    f"{figures['device']}, copy {figures['bandwidth'] / 1e9:.0f} GB/s, "
                    f"matmul {figures['flops'] / 1e12:.4g} TFLOP/s"
                )
            case "throughput":
                rate, tokens = figures["tokens_per_s"], sizes.request_tokens
                return (
                    f"{sizes.requests} requests of {tokens} in and {tokens} out\n"
                    f"  {rate:.0f} tokens/s, {rate / _TENSORRT_LLM:.0%} of the {_TENSORRT_LLM} "
                    "that TensorRT-LLM publishes for Llama-3.1-8B\n"
                    f"  between tokens: median {1e3 * figures['median_gap_s']:.1f} ms, "
                    f"p99 {1e3 * figures['p99_gap_s']:.1f} ms"
                )
            case "attention":
                share = figures["bytes_per_s"] / self.device["bandwidth"]
                shape = f"{sizes.attention_rows} x {sizes.attention_tokens}"
                return f"{shape}, {share:.0%} of copy bandwidth (target 80%)"
            case "model" | "transformers":
                return self._speeds(subject, figures)
            case "rounds":
                return (
                    f"on {HYBRIDS[0]}, a round of {figures['drafts']} drafts takes "
                    f"{figures['round_ms']:.2f} ms, or {figures['ratio']:.2f} decode steps"
                )
        return f"{figures['kernels']} passed" if kind == "self-check" else str(figures["summary"])

    def _speeds(self, subject: str, figures: dict[str, Any]) -> str:
        decode, prefill = figures["decode_tokens_per_s"], figures["prefill_tokens_per_s"]
        decoding, reading = [f"{decode:8.1f} tokens/s"], [f"{prefill:8.0f} tokens/s"]
        if rate := figures.get("decode_gb_per_s"):
            target = " (target 70%)" * (subject == "bf16")
            decoding.append(
                f"{1e9 * rate / self.device['bandwidth']:.0%} of copy bandwidth{target}"
            )
        if subject == "bf16":
            self.plain = decode
        elif subject not in HYBRIDS:
            target = f" (target {_SPEEDUP_TARGETS[subject]})" if subject in _SPEEDUP_TARGETS else ""
            decoding.append(f"{decode / self.plain:.2f} x our bf16{target}")
        if subject not in HYBRIDS:
            share = 2 * self.sizes.layer_weights * prefill / self.device["flops"]
            reading.append(f"{share:.0%} of the matmul rate (target 55%)")
        lines = (
            figures["kernels"],
            f"decode  {', '.join(decoding)}",
            f"prefill {', '.join(reading)}",
        )
        return "\n  ".join(lines)
