"""Timing single operations, and the device's own limits."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.sizes import Sizes
from jaxinfer.ops import AttentionParams, Backend, Pages
from jaxinfer.ops.reference import Reference
from jaxinfer.quant import Format, Tensor
from jaxinfer.quant.kv import KV_FORMATS, PAGE_TOKENS
from jaxinfer.quant.quantize import quantize
from jaxinfer.quant.tensor import total_bytes

# Each program works through this many arrays, which together pass the L2 cache and hide a launch.
_COPIES = 4


def _seconds(call: Callable[[], Any]) -> float:
    jax.block_until_ready(call())
    calls, began = 0, time.perf_counter()
    while time.perf_counter() - began < 0.1:
        for _ in range(5):
            last = call()
        jax.block_until_ready(last)
        calls += 5
    return (time.perf_counter() - began) / calls


def limits(sizes: Sizes) -> dict[str, float]:
    """Bytes a second that a copy reads and writes, and FLOPs a second of a bfloat16 product."""
    side = sizes.matrix_side
    x = jax.random.normal(jax.random.key(0), (16 * side, side), jnp.bfloat16)
    a, b, copy, multiply = x[:side], x[-side:], jax.jit(jnp.negative), jax.jit(jnp.matmul)
    return {
        "bandwidth": 2 * x.nbytes / _seconds(lambda: copy(x)),
        "flops": 2 * side**3 / _seconds(lambda: multiply(a, b)),
    }


def attention_bytes_per_s(ops: Backend, sizes: Sizes, rows: int, kv_dtype: str = "bf16") -> float:
    """Of KV read by a decode step, with each row's pages scattered."""
    heads, kv_heads, dim = (
        sizes.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    how, blocks = (
        AttentionParams(KV_FORMATS[kv_dtype], dim**-0.5),
        rows * sizes.attention_tokens // PAGE_TOKENS,
    )
    block, key = how.format.block(kv_heads, dim), jax.random.key(0)
    shape = (blocks, *block.shape)
    kv_caches = [
        jax.random.bits(key, shape, block.dtype) & 0xB7B7 for _ in range(_COPIES)
    ]  # finite
    table = np.random.default_rng(0).permutation(blocks).reshape(rows, -1)
    pages = Pages(jnp.arange(rows + 1), jnp.full(rows, sizes.attention_tokens), jnp.asarray(table))

    def step(q: Any, kv_caches: list[Any], pages: Pages) -> tuple[Any, list[Any]]:
        for i, kv_cache in enumerate(kv_caches):
            mixed, kv_caches[i] = ops.attend(
                q, q[:, :kv_heads], q[:, :kv_heads], kv_cache, pages, how
            )
            q = ops.evaluate(mixed, pages.starts[-1]).reshape(q.shape)
        return q, kv_caches

    compiled, q = jax.jit(step, donate_argnums=1), jax.random.normal(key, (rows, heads, dim))

    def call() -> Any:
        out, kv_caches[:] = compiled(q, kv_caches, pages)
        return out

    return total_bytes(kv_caches) / _seconds(call)


def product_rates(ops: Reference, sizes: Sizes, format: Format, tokens: int) -> tuple[float, float]:
    """Bytes and FLOPs a second of the MLP's two shapes of product."""
    hidden, inner = sizes.config["hidden_size"], sizes.config["intermediate_size"]
    random, weights = np.random.default_rng(0), []
    for rows, columns in [(inner, hidden), (hidden, inner)]:
        values = random.standard_normal((64, columns), np.float32) * np.float32(columns**-0.5)
        matrix = quantize(Tensor.of_floats(values), format).take_rows(np.arange(rows) % 64)
        weights.append(Tensor(format, matrix.shape, ops.arrange(matrix)))
    weights = [jax.device_put(weight) for weight in weights * _COPIES]

    @jax.jit
    def chain(x: Any, weights: list[Tensor]) -> Any:
        for weight in weights:
            (x,) = ops.project(x, [weight], jnp.int32(tokens))
        return x

    x = jax.random.normal(jax.random.key(0), (tokens, hidden))
    seconds = _seconds(lambda: chain(x, weights))
    operations = 2 * tokens * hidden * inner * len(weights)
    return total_bytes(jax.tree.leaves(weights)) / seconds, operations / seconds
