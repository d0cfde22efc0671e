"""Multi-head latent attention (MLA): all heads' keys and values are linear in one short vector.

Only that is cached, with one rotary key for all heads. The keys and values are never made: each
query is taken into the latent space instead, and its result out of it.
"""

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.attention import rotate
from jaxinfer.layers.basic import Axis, FusedLinears, Linear, RMSNorm, Stateful
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.experts import StackedLinear
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Sharded, Sharder, ShardSpec, shard_heads
from jaxinfer.ops import Input

Size = Annotated[int, Meta(ge=1, le=2**14)]


class Latent(Struct, frozen=True, forbid_unknown_fields=True):
    heads: Size
    query_rank: Size | None  # if queries pass through a short vector too
    rank: Annotated[int, Meta(ge=4, le=512, multiple_of=4)]
    key_dim: Size  # without the rotary part
    value_dim: Size
    rope_dim: Annotated[int, Meta(ge=0, le=128, multiple_of=4)] = 0
    rope_pairs_neighbours: bool = False


class LatentAttention(FusedLinears, Sharded, Stateful):
    cache: PagedKV

    def __init__(
        self, layer: int, hidden: Axis, sizes: Latent, epsilon: float, scale: float, *, bias: bool
    ) -> None:
        heads, latent, cached = sizes.heads, ("rank", sizes.rank), sizes.rank + sizes.rope_dim
        self.sizes, self.heads, self.scale = sizes, heads, scale
        self.cache = PagedKV(layer, 1, cached // 2, latent=sizes.rank)
        queries = "heads", heads * (sizes.key_dim + sizes.rope_dim)
        if sizes.query_rank:
            self.q_a_proj = Linear(hidden, short := ("rank", sizes.query_rank), bias=bias)
            self.q_a_layernorm, self.q_b_proj = RMSNorm(short, epsilon), Linear(short, queries)
        else:
            self.q_proj = Linear(hidden, queries)
        self.joined = "q_a_proj" if sizes.query_rank else "q_proj", "kv_a_proj_with_mqa"
        self.kv_a_proj_with_mqa = Linear(hidden, ("rank", cached), bias=bias)
        self.kv_a_layernorm = RMSNorm(latent, epsilon)
        self.k_b_proj = StackedLinear(heads, ("head_dim", sizes.key_dim), latent)
        self.v_b_proj = StackedLinear(heads, latent, ("head_dim", sizes.value_dim))
        self.o_proj = Linear(("heads", heads * sizes.value_dim), hidden, bias=bias)

    def shard(self, sharder: Sharder) -> ShardSpec:
        heads, _ = shard_heads(sharder.ranks.tp, sharder.adp_groups, self.heads, 1)
        self.heads = heads.size
        return {"heads": heads, "experts": heads}

    def __call__(self, x: Input, angles: Angles | None, step: ForwardContext) -> Array:
        sizes, (q, kv), queries = self.sizes, self.project(x, step), x
        if sizes.query_rank:
            q = self.q_b_proj(queries := self.q_a_layernorm.of(q), step)
        q, q_rope = jnp.split(q.reshape(len(q), self.heads, -1), [sizes.key_dim], axis=2)
        latent, k_rope = jnp.split(kv[:, None], [sizes.rank], axis=2)
        if angles:
            q_rope, k_rope = rotate([self._halved(q_rope), self._halved(k_rope)], angles, step)
        cached = jnp.concatenate([self.kv_a_layernorm(latent, step), k_rope], axis=2)
        step.store(self.cache, *jnp.split(cached, 2, axis=2))
        q = step.ops.project_heads(q, self.k_b_proj.weight.get_value(), step.count)
        mixed = self._attend(x, queries, jnp.concatenate([q, q_rope], axis=2), step)
        mixed = step.ops.project_heads(mixed, self.v_b_proj.weight.get_value(), step.count)
        return self.o_proj(mixed.reshape(len(mixed), -1), step)

    def _attend(self, x: Input, queries: Input, q: Array, step: ForwardContext) -> Array:
        return step.attend_stored(self.cache, q, self.scale)

    def _halved(self, x: Array) -> Array:
        """With each pair's numbers half a head apart."""
        if not self.sizes.rope_pairs_neighbours:
            return x
        return x.reshape(*x.shape[:2], -1, 2).mT.reshape(x.shape)
