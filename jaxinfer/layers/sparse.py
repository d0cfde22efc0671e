"""Attention to just those blocks of the context that an indexer chooses."""

from dataclasses import replace
from typing import Annotated

import jax.numpy as jnp
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.attention import GatedAttention
from jaxinfer.layers.basic import Axis, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.experts import Stack
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.indexers import GatedIndexer, Index, MeanIndexer
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.shares import Divider, Division, share_heads
from jaxinfer.ops import Input, side_by_side

Size = Annotated[int, Meta(ge=1, le=2**14)]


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
        q, k, gates = self._positioning(angles)(step.ops, q, k, step.count)
        step.store(self.cache, k, v)
        chosen = self.indexer(x, angles, step)
        return side_by_side(step.attend_chosen(self.cache, q, chosen, self.scale), gates)


class Latent(Struct, frozen=True, forbid_unknown_fields=True):
    heads: Size
    query_rank: Size
    rank: Annotated[int, Meta(ge=4, le=512, multiple_of=4)]
    key_dim: Size
    value_dim: Size


class LatentAttention(nnx.Module):
    """All heads' keys and values are linear in one short vector, and only that is cached.

    They are never made: each query is taken into that space instead, and its result out of it.
    """

    def __init__(
        self, layer: int, hidden: Axis, sizes: Latent, index: Index, epsilon: float, *, bias: bool
    ) -> None:
        heads, queries, latent = sizes.heads, ("rank", sizes.query_rank), ("rank", sizes.rank)
        self.heads, self.scale = heads, sizes.key_dim**-0.5
        self.cache = PagedKV(layer, 1, sizes.rank // 2, sparse=True)
        self.q_a_proj = Linear(hidden, queries, bias=bias)
        self.q_a_layernorm = RMSNorm(queries, epsilon)
        self.q_b_proj = Linear(queries, ("heads", heads * sizes.key_dim))
        self.kv_a_proj_with_mqa = Linear(hidden, latent, bias=bias)
        self.kv_a_layernorm = RMSNorm(latent, epsilon)
        self.k_b_proj = Stack(heads, ("head_dim", sizes.key_dim), latent)
        self.v_b_proj = Stack(heads, latent, ("head_dim", sizes.value_dim))
        self.o_proj = Linear(("heads", heads * sizes.value_dim), hidden, bias=bias)
        self.indexer = GatedIndexer(layer, hidden, queries, index)

    def shard(self, divider: Divider) -> Division:
        heads, _ = share_heads(divider.ranks.tp, divider.adp_groups, self.heads, 1)
        self.heads = heads.size
        return {"heads": heads, "experts": heads}

    def __call__(self, x: Input, angles: None, step: ForwardContext) -> Array:
        queries = self.q_a_layernorm.of(self.q_a_proj(x, step))
        latent = self.kv_a_layernorm(self.kv_a_proj_with_mqa(x, step), step)
        step.store(self.cache, *jnp.split(latent[:, None], 2, axis=2))
        q = self.q_b_proj(queries, step).reshape(len(latent), self.heads, -1)
        q = step.ops.project_heads(q, self.k_b_proj.weight.get_value(), step.count)
        mixed = step.attend_chosen(self.cache, q, self.indexer(x, queries, step), self.scale)
        mixed = step.ops.project_heads(mixed, self.v_b_proj.weight.get_value(), step.count)
        return self.o_proj(mixed.reshape(len(mixed), -1), step)
