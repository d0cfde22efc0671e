"""Sparse attention: an indexer chooses the blocks of the context that each token attends to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.attention import GatedAttention, rotate
from jaxinfer.layers.basic import Axis, LayerNorm, Linear, RMSNorm, Stateful, project
from jaxinfer.layers.cache import BlockIndex
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.latent_attention import Latent, LatentAttention
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.weights import declare
from jaxinfer.ops import Input, Pages, StatePlace, block_index, merge_heads
from jaxinfer.quant.kv import PAGE_TOKENS

_Updated = tuple[Array, Array]


class Index(Struct, frozen=True, forbid_unknown_fields=True):
    heads: Annotated[int, Meta(ge=1, le=256)]
    dim: Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
    block: Annotated[int, Meta(ge=1)]  # tokens
    budget: Annotated[int, Meta(ge=1, le=2**16)]  # tokens

    def __post_init__(self) -> None:
        if PAGE_TOKENS % self.block or self.budget % self.block:
            raise ValueError(f"the index's blocks must divide {PAGE_TOKENS} and its budget")


class Indexer(Stateful):
    cache: BlockIndex

    def __init__(self, layer: int, index: Index, width: int) -> None:
        self.index, self.cache = index, BlockIndex(layer, index.block, index.dim, width)

    def _blocks(self, x: Array, step: ForwardContext) -> Array:
        """For each token, x over the block that would end with it: [tokens, block, width]."""
        cache = self.cache
        place = StatePlace(0, cache.page_floats(step.cache.layout.format))

        def update(inputs: Sequence[Array], kv_cache: Array, pages: Pages, slot: int) -> _Updated:
            return block_index.recent(
                *inputs, kv_cache, pages, place, cache.size, cache.ring.entries
            )

        return step.cache.update(cache.ring, [x], update)

    def _choose(self, q: Array, weights: Array, keys: Array, step: ForwardContext) -> Array:
        """Keeps the keys of complete blocks, and gives the positions for `sparse_attention`."""

        def update(inputs: Sequence[Array], kv_cache: Array, pages: Pages, slot: int) -> _Updated:
            q, weights, keys = inputs
            kv_cache = block_index.store(keys, kv_cache, pages)
            return block_index.choose(q, weights, kv_cache, pages, self.index.budget), kv_cache

        return step.cache.update(self.cache, [q, weights, keys], update)


class MeanIndexer(Indexer):
    """Qwen's: a block's key is the mean of its tokens', turned by the angles of the first."""

    def __init__(self, layer: int, hidden: Axis, index: Index, rotary: int, epsilon: float) -> None:
        super().__init__(layer, index, index.dim + rotary)
        self.index_qk_proj = Linear(hidden, ("index", (index.heads + 1) * index.dim))
        self.q_layernorm, self.k_layernorm = (RMSNorm(("index", index.dim), epsilon) for _ in "qk")

    def __call__(self, x: Input, angles: Angles, step: ForwardContext) -> Array:
        heads, dim = self.index.heads, self.index.dim
        qk = self.index_qk_proj(x, step).reshape(-1, heads + 1, dim)
        (q,) = rotate([self.q_layernorm(qk[:, :-1], step)], angles, step)
        blocks = self._blocks(jnp.hstack([qk[:, -1], *angles]), step)
        keys = self.k_layernorm(blocks[..., :dim].mean(axis=1, keepdims=True), step)
        (keys,) = rotate([keys], Angles(*jnp.hsplit(blocks[:, 0, dim:], 2)), step)
        return self._choose(q, jnp.ones(q.shape[:2]), keys[:, 0], step)


class GatedIndexer(Indexer):
    """GLM's: in each channel, a block's key is a softmax over its tokens' keys."""

    def __init__(self, layer: int, hidden: Axis, queries: Axis, index: Index) -> None:
        super().__init__(layer, index, 2 * index.dim)
        key = "index", index.dim
        self.wq_b = Linear(queries, ("index", index.heads * index.dim))
        self.wk, self.gate = Linear(hidden, key), Linear(hidden, key)
        self.k_norm = LayerNorm(key, 1e-6)
        self.gate_bias = declare(("kernel", index.block * index.dim))
        self.weights_proj = Linear(hidden, ("gates", index.heads))

    def __call__(self, x: Input, queries: Input, step: ForwardContext) -> Array:
        k, gates, weights = project(x, step, self.wk, self.gate, self.weights_proj)
        k, gates = jnp.split(self._blocks(jnp.hstack([self.k_norm(k), gates]), step), 2, axis=2)
        gates += jnp.asarray(self.gate_bias.get_value()).reshape(gates.shape[1:])
        q = self.wq_b(queries, step).reshape(len(k), self.index.heads, -1)
        return self._choose(q, weights, (jax.nn.softmax(gates, axis=1) * k).sum(axis=1), step)


class IndexedAttention(GatedAttention):
    def index_with(self, indexer: MeanIndexer) -> None:
        self.indexer, self.cache = indexer, replace(self.cache, sparse=True)

    def store_kv(self, x: Input, angles: Angles | None, step: ForwardContext) -> None:
        assert angles
        super().store_kv(x, angles, step)
        self.indexer(x, angles, step)

    def _mix(
        self, x: Input, qkv: list[Array], angles: Angles | None, step: ForwardContext
    ) -> Input:
        assert angles
        q, k, v = self._by_head(*qkv)
        q, k, gates = self._transform(angles)(step.ops, q, k, step.count)
        step.store(self.cache, k, v)
        chosen = self.indexer(x, angles, step)
        return merge_heads(step.sparse_attention(self.cache, q, chosen, self.scale), gates)


class IndexedLatentAttention(LatentAttention):
    def __init__(
        self, layer: int, hidden: Axis, sizes: Latent, index: Index, epsilon: float, *, bias: bool
    ) -> None:
        assert sizes.query_rank
        super().__init__(layer, hidden, sizes, epsilon, sizes.key_dim**-0.5, bias=bias)
        self.cache = replace(self.cache, sparse=True, latent=0)
        self.indexer = GatedIndexer(layer, hidden, ("rank", sizes.query_rank), index)

    def _attend(self, x: Input, queries: Input, q: Array, step: ForwardContext) -> Array:
        return step.sparse_attention(self.cache, q, self.indexer(x, queries, step), self.scale)
