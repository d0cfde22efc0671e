"""Each tile size of jaxinfer/ops/pallas/tuning.py over its range, with the others as they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.gpu.kernels import attention_bytes_per_s, product_rates
from benchmarks.gpu.sizes import Sizes
from jaxinfer.ops.pallas.backend import PallasKernels
from jaxinfer.ops.pallas.tuning import Tuning
from jaxinfer.ops.reference import Reference
from jaxinfer.quant import NVFP4, Float8, Format

Ranges = dict[str, list[int]]

_DECODE: Ranges = {"decode_turns": [1, 2, 3], "decode_stages": [3, 4, 6]}
_DECODE |= {"block_columns": [2048, 6144, 12288]}
_PREFILL: Ranges = {"prefill_tokens": [128, 256], "prefill_stages": [4, 6]}
_ATTENTION: Ranges = {"blocks_each": [1, 2, 4, 8], "attention_stages": [3, 4, 6]}
_ATTENTION |= {"split_pages": [1, 2, 4]}


def sweep(tuning: Tuning, sizes: Sizes) -> None:
    def vary(title: str, ranges: Ranges, rate: Callable[[Reference], float]) -> None:
        print(title)
        for name, values in ranges.items():
            changes: list[dict[str, Any]] = [{name: value} for value in values]
            rates = [rate(PallasKernels(tuning=replace(tuning, **change))) for change in changes]
            print(f"  {name:<18}", *(f"{v}: {r:<8.4g}" for v, r in zip(values, rates, strict=True)))

    def products(format: Format) -> None:
        vary(
            f"{format.name} decode, GB/s",
            _DECODE,
            lambda ops: product_rates(ops, sizes, format, 1)[0] / 1e9,
        )
        vary(
            f"{format.name} prefill, TFLOP/s",
            _PREFILL,
            lambda ops: product_rates(ops, sizes, format, sizes.prompt)[1] / 1e12,
        )

    def attention(rows: int) -> None:
        vary(
            f"attention of {rows}, GB/s",
            _ATTENTION,
            lambda ops: attention_bytes_per_s(ops, sizes, rows) / 1e9,
        )

    products(Float8(fp8_inputs=True))
    products(NVFP4())
    attention(1)
    attention(sizes.attention_rows)
