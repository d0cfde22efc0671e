"""The step of a model that pools. Whole texts lie end to end, and each attends to itself."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.cache import CacheLayout, PagedKV
from jaxinfer.layers.forward_context import Cache, ForwardContext
from jaxinfer.ops import NO_TRANSFORM, AttentionParams, Backend, Input, Pages, QKTransform
from jaxinfer.quant.kv import PAGE_TOKENS, KVFormat


def attention_params(kv: PagedKV, format: KVFormat, scale: float) -> AttentionParams:
    """Unless it is causal, a window reaches as far ahead as back."""
    ahead = kv.window - 1 if kv.window and not kv.causal else None
    return AttentionParams(format, scale, kv.window, causal=kv.causal, ahead=ahead)


@dataclass(frozen=True)
class TextsContext(ForwardContext):
    """All layers use one passing KV cache, so that the kernels for paged attention serve."""

    @staticmethod
    def over(
        starts: Array, tokens: int, longest: int, ops: Backend, layout: CacheLayout
    ) -> "TextsContext":
        lengths, widest = jnp.diff(starts), -(-min(longest, tokens) // PAGE_TOKENS)
        blocks, needed = tokens // PAGE_TOKENS + len(lengths), -(-lengths // PAGE_TOKENS)
        table = (jnp.cumsum(needed) - needed)[:, None] + jnp.arange(widest)
        pages = Pages(starts, lengths, jnp.minimum(table, blocks - 1))
        cache = Cache(layout, ops.reserve(layout.kv_caches(blocks)), [pages])
        return TextsContext(ops, starts[-1], cache)

    def attend(
        self,
        kv: PagedKV,
        q: Array,
        k: Array,
        v: Array,
        scale: float,
        transform: QKTransform = NO_TRANSFORM,
        sinks: Array | None = None,
    ) -> Input:
        assert sinks is None
        (pages,), held, ops = self.cache.pages, self.cache.kv_caches, self.ops
        params = attention_params(kv, self.cache.layout.format, scale)
        if self.bias is None:
            mixed, held[0] = ops.attend(q, k, v, held[0], pages, params, transform)
            return mixed
        held[0] = ops.store_kv(k, v, held[0], pages, params)
        return ops.paged_attention(q, held[0], pages, params, self.bias).reshape(len(q), -1)
