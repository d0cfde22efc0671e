"""The step of an encoder, in which the parts of one frame or source attend to each other."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.cache import CacheLayout, PagedKV
from jaxinfer.layers.forward_context import Cache, ForwardContext, LayerContext
from jaxinfer.ops import NO_TRANSFORM, Input, Pages, QKTransform, merge_heads
from jaxinfer.quant.kv import KV_FORMATS, PAGE_TOKENS

_GPU_HEADS = (64, 128, 256)  # the sizes that its attention kernel takes


@dataclass(frozen=True)
class EncoderContext(ForwardContext):
    """All layers use one passing KV cache, so that the kernels for paged attention serve."""

    windows: Any = None  # of each patch. Those of one window are neighbours
    keys: Array | None = None  # if only so many patches, from the first, are attended to

    @staticmethod
    def layout(kv: PagedKV, *, is_cpu: bool, is_exact: bool) -> CacheLayout:
        dim = kv.head_dim if is_cpu else next((n for n in _GPU_HEADS if n >= kv.head_dim), 512)
        held = replace(kv, head_dim=dim, window=None)
        return CacheLayout.of([held], KV_FORMATS["float32" if is_exact else "bf16"], 0)

    @staticmethod
    def over(patches: int, step: LayerContext, layout: CacheLayout) -> "EncoderContext":
        table, count = jnp.arange(-(-patches // PAGE_TOKENS), dtype=jnp.int32), step.count
        kv_caches = [jnp.zeros(like.shape, like.dtype) for like in layout.kv_caches(len(table))]
        pages = Pages(jnp.stack([0 * count, count]), count[None], table[None])
        alike = replace(step.ranks, pp=1)
        return EncoderContext(step.ops, count, Cache(layout, kv_caches, [pages]), ranks=alike)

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
        (held,) = self.cache.layout.places
        assert isinstance(held, PagedKV)
        if self.keys is None and not kv.window and held.head_dim == kv.head_dim:
            return super().attend(held, q, k, v, scale, transform)
        q, k, gates = transform(self.ops, q, k, self.count)
        if kv.window:
            return merge_heads(self._within_windows(q, k, v, scale, kv.window), gates)
        widening = [(0, 0), (0, 0), (0, held.head_dim - kv.head_dim)]
        q, k, v = (jnp.pad(x, widening) for x in (q, k, v))
        (pages,) = self.cache.pages
        keys = self.count if self.keys is None else self.keys
        fewer = pages._replace(lengths=keys[None])
        self.cache.pages = [fewer._replace(starts=jnp.minimum(pages.starts, keys))]
        self.store(held, k, v)
        self.cache.pages = [pages]
        mixed = self.cache.read_source(
            held, partial(self.ops.paged_attention, bias=self.bias), q, fewer, scale
        )
        return merge_heads(mixed[..., : kv.head_dim], gates)

    def _within_windows(self, q: Array, k: Array, v: Array, scale: float, most: int) -> Array:
        """A run of `most` patches finds all of its windows in itself and the runs beside it."""

        def runs(x: Array) -> Array:
            real = jnp.where(jnp.arange(len(x)) < self.count, x.T, 0).T
            padded = jnp.pad(real, [(most, most + -len(x) % most)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(-1, most, *x.shape[1:])

        def around(x: Array) -> Array:
            return jnp.concatenate([x[:-2], x[1:-1], x[2:]], axis=1)

        windows = runs(self.windows + 1)
        is_seen = windows[1:-1, None, :, None] == around(windows)[:, None, None]
        scores = jnp.einsum("nqhd,nkhd->nhqk", runs(q)[1:-1], around(runs(k)), precision="highest")
        weights = jax.nn.softmax(scores * scale, where=is_seen)
        mixed = jnp.einsum("nhqk,nkhd->nqhd", weights, around(runs(v)), precision="highest")
        return mixed.reshape(-1, *q.shape[1:])[: len(q)]
