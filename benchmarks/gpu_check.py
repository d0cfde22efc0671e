"""The kernel tests on the GPU, then Qwen3-8B's shape against the GPU's own measured limits."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxinfer.config import Layer
from jaxinfer.measure import Workload, measure
from jaxinfer.sources import configure

SHAPE = Path("configs/shapes/qwen3-8b.json")
REHEARSAL_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
REHEARSAL_SHAPE |= {"vocab_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
TEST_SECONDS = 200


def check_kernels(rehearse: bool) -> bool:
    selection = "test_embed and reference" if rehearse else "not selection"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/ops", "-k", selection]
    # Shares the GPU with this process, and skips tuning its many tiny programs.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    try:
        return not subprocess.run(
            command, env=os.environ | environment, timeout=TEST_SECONDS
        ).returncode
    except subprocess.TimeoutExpired:
        print(f"\nThe kernel tests did not finish in {TEST_SECONDS} s")
        return False


def seconds_a_call(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    compiled = jax.jit(function)
    compiled(x).block_until_ready()
    began = time.perf_counter()
    jax.block_until_ready([compiled(x) for _ in range(10)])
    return (time.perf_counter() - began) / 10


def limits(side: int) -> tuple[float, float]:
    """Bytes a second that a copy reads and writes, and FLOPs a second of a bfloat16 product."""
    x = jax.random.normal(jax.random.key(0), (8 * side, side), jnp.bfloat16)
    bandwidth = 2 * x.nbytes / seconds_a_call(jnp.negative, x)
    return bandwidth, 2 * side**3 / seconds_a_call(lambda a: a @ a.T, x[:side])


def benchmark(shape: Path, work: Workload, bandwidth: float, flops: float) -> None:
    values = {"model.random_weights": True, "engine.max_concurrency": work.requests}
    config = configure(shape, Layer("GPU check", values), log_level="warning")
    result = measure(config.settings, work)
    sizes = json.loads(shape.read_text())
    layer_weights = result.weight_bytes / 2 - 2 * sizes["vocab_size"] * sizes["hidden_size"]
    decode_share = result.decode_gb_per_s * 1e9 / bandwidth
    prefill_share = 2 * layer_weights * result.prefill_tokens_per_s / flops
    print(
        f"{result.model}, {result.kernels}, loaded in {result.load_s:.0f} s\n"
        f"  decode of {work.requests}: {result.decode_tokens_per_s:.1f} tokens/s, "
        f"{decode_share:.0%} of copy bandwidth\n"
        f"  prefill of {work.prompt_tokens}: {result.prefill_tokens_per_s:.0f} tokens/s, "
        f"{prefill_share:.0%} of the matmul rate"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    rehearse, began = parser.parse_args().rehearse, time.perf_counter()
    device = jax.devices()[0]
    if device.platform != "gpu" and not rehearse:
        sys.exit("JAX sees no GPU. --rehearse tries this check itself without one.")
    print(f"{device.device_kind}, jax {jax.__version__}")
    passed = check_kernels(rehearse)

    bandwidth, flops = limits(256 if rehearse else 8192)
    print(f"Copy: {bandwidth / 1e9:.0f} GB/s. bfloat16 matmul: {flops / 1e12:.1f} TFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        shape = SHAPE
        if rehearse:
            shape = Path(scratch, "tiny.json")
            shape.write_text(json.dumps(json.loads(SHAPE.read_text()) | REHEARSAL_SHAPE))
        benchmark(shape, Workload(2048, 128, depth=1, requests=1, repeat=3), bandwidth, flops)
    print(f"Kernels {'passed' if passed else 'FAILED'}; took {time.perf_counter() - began:.0f} s")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
