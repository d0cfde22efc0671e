"""Bringing a batch to the kernels that store KV and attend over it.

Both are jitted, so that all layers share one lowering.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.ops import kv_records
from jaxinfer.ops.backend import AttentionParams, Pages, QKTransform
from jaxinfer.ops.pallas.inputs import as_written
from jaxinfer.ops.pallas.splits import Splits, Unmerged
from jaxinfer.ops.pallas.tuning import Tuning
from jaxinfer.pallas_kernels import store_kv, wide_attention
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.attention import HEAD_DIMS, HEIGHT, PAGE, Added, PagedAttention
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.hadamard import SIDE
from jaxinfer.pallas_kernels.rows import STRIP
from jaxinfer.quant.kv import Encoding, KVFormat, QuantizedKV
from jaxinfer.quant.minifloats import E4M3, E4M3_BY_BITS


def takes(dim: int, params: AttentionParams) -> bool:
    """Whether a kernel reads a cache with heads of that size."""
    if _is_wide(dim, params):
        return params.format.name == "bf16" and wide_attention.takes(dim, params.latent)
    return True


def _is_wide(dim: int, params: AttentionParams) -> bool:
    return bool(params.latent) or dim not in HEAD_DIMS


def can_fuse(q: Array, k: Array, transform: QKTransform) -> bool:
    """Otherwise XLA stores the KV, and the kernel only reads it."""
    has_narrow_gates = q.shape[2] > k.shape[2] and k.shape[2] < STRIP
    return (
        SIDE <= k.shape[2] <= max(HEAD_DIMS)
        and not has_narrow_gates
        and not any(x.shape[1] % LANES for x in transform.angles)
    )


@partial(jax.jit, static_argnames=("epsilon", "params", "tuning"))
def attend(
    qkv: list[Array],
    norms: list[Array],
    epsilon: float,
    angles: list[Array],
    kv_cache: Array,
    pages: Pages,
    params: AttentionParams,
    tuning: Tuning,
    sinks: Array | None = None,
) -> tuple[Unmerged, Array]:
    (tokens, heads, width), dim = qkv[0].shape, qkv[1].shape[2]
    given = store_kv.Given(
        as_written(qkv),
        pages.starts[-1:],
        jnp.stack(kv_records.slots(pages, tokens)),
        norms,
        [jnp.pad(table, ((0, -tokens % store_kv.TOKENS), (0, 0))) for table in angles],
    )
    group = _group(heads, kv_cache)
    queries, kv_cache = store_kv.StoreKV(
        tuning.gpu, dim, group, width // dim, epsilon, _quantizers(params.format, dim, tuning.gpu)
    )(given, kv_cache)
    mixed = _read(queries, tokens, group, kv_cache, pages, params, tuning, None, sinks)
    return replace(mixed, gates=given.heads if width > dim else None), kv_cache


@partial(jax.jit, static_argnames=("params", "tuning"))
def paged_attention(
    q: Array,
    kv_cache: Array,
    pages: Pages,
    params: AttentionParams,
    tuning: Tuning,
    bias: Array | None = None,
    sinks: Array | None = None,
) -> Unmerged:
    (tokens, heads, dim), group = q.shape, _group(q.shape[1], kv_cache)
    q = kv_records.rotate_queries(params.format, q).reshape(tokens, -1, group, dim).swapaxes(0, 1)
    q = jnp.pad(q.reshape(heads // group, -1, dim), ((0, 0), (0, HEIGHT), (0, 0)))
    queries = q.astype(jnp.float16 if isinstance(params.format, QuantizedKV) else jnp.bfloat16)
    return _read(queries, tokens, group, kv_cache, pages, params, tuning, bias, sinks)


def _added(pages: Pages, bias: Array | None, sinks: Array | None, group: int) -> Added:
    if bias is not None:
        reach = bias.shape[1] // 2
        keys = jnp.arange(PAGE, 2 * reach).reshape(-1, 1, PAGE)
        bias = bias[:, keys - jnp.arange(PAGE + HEIGHT)[:, None]]
    if sinks is not None:
        sinks = sinks.reshape(-1, group)[:, jnp.arange(HEIGHT) % group]
    ahead = None if pages.ahead is None else jnp.pad(pages.ahead.repeat(group), (0, HEIGHT))
    return jax.tree.map(lambda x: x * math.log2(math.e), Added(bias, sinks))._replace(ahead=ahead)


def _group(heads: int, kv_cache: Array) -> int:
    """The query heads of a KV head, or an equal share of them that fits a tile."""
    return max(n for n in range(1, HEIGHT + 1) if heads // kv_cache.shape[1] % n == 0)


def _quantizers(format: KVFormat, dim: int, gpu: Architecture) -> Any:
    def encode(encoding: Encoding, part: Array, largest: Array) -> tuple[Array, Array]:
        return kv_records.field_bits(encoding, *encoding.quantize_part(part, largest, e4m3))

    if not isinstance(format, QuantizedKV):
        return None
    e4m3 = E4M3 if gpu.has_fp8 else E4M3_BY_BITS
    pairs = zip(kv_records.codecs(format, dim), (format.keys, format.values), strict=True)
    return [store_kv.Quantizer(codec, its.rotated, partial(encode, its)) for codec, its in pairs]


def _read(
    queries: Array,
    tokens: int,
    group: int,
    kv_cache: Array,
    pages: Pages,
    params: AttentionParams,
    tuning: Tuning,
    bias: Array | None,
    sinks: Array | None,
) -> Unmerged:
    format, (head_groups, _, dim) = params.format, queries.shape
    splits = Splits.cut(pages, tokens, head_groups * group, group, params, tuning)
    wide = partial(wide_attention.WideAttention, tuning.gpu, latent=params.latent)
    usual = partial(PagedAttention, tuning.gpu.for_heads(dim))
    kernel = (wide if _is_wide(dim, params) else usual)(
        group,
        params.scale,
        params.window,
        kv_records.codecs(format, dim) if isinstance(format, QuantizedKV) else None,
        isinstance(format, QuantizedKV) and format.values.rotated,
        tuning.attention_stages,
        params.causal,
        params.ahead,
    )
    mixed, log_totals = kernel(
        queries, splits.work, pages.table, kv_cache, _added(pages, bias, sinks, group)
    )
    return Unmerged(mixed, log_totals, splits.places, pages.starts[-1], group)
