"""Grouped-query attention, with rotary positions or none."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.basic import Axis, FusedLinears, Linear, RMSNorm, Stateful, project
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import ForwardContext, LayerContext
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Sharded, Sharder, ShardSpec, shard_heads
from jaxinfer.layers.weights import declare
from jaxinfer.ops import Input, QKTransform, rotate_start


class Attention(FusedLinears, Sharded, Stateful):
    cache: PagedKV
    joined: tuple[str, ...] = "q_proj", "k_proj", "v_proj"
    _ROWS_PER_QUERY = 1

    def __init__(
        self,
        hidden: Axis,
        heads: int,
        cache: PagedKV,
        *,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm_epsilon: float | None,
        scale: float | None = None,
    ) -> None:
        dim = cache.head_dim
        self.heads, self.cache, self.scale = heads, cache, scale or dim**-0.5
        queries, keys = ("heads", heads * dim), ("kv_heads", cache.kv_heads * dim)
        self.q_proj = Linear(hidden, ("heads", self._ROWS_PER_QUERY * queries[1]), bias=qkv_bias)
        self.k_proj = Linear(hidden, keys, bias=qkv_bias)
        self.v_proj = Linear(hidden, keys, bias=qkv_bias)
        self.o_proj = Linear(queries, hidden, bias=output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(("head_dim", dim), qk_norm_epsilon) if qk_norm_epsilon else None for _ in "qk"
        )

    def shard(self, sharder: Sharder) -> ShardSpec:
        heads, kv_heads = shard_heads(
            sharder.ranks.tp, sharder.adp_groups, self.heads, self.cache.kv_heads
        )
        self.heads, self.cache = heads.size, replace(self.cache, kv_heads=kv_heads.size)
        return {"heads": heads, "kv_heads": kv_heads}

    def __call__(self, x: Input, angles: Angles | None, step: ForwardContext) -> Array:
        return self.o_proj(self._mix(x, self.project(x, step), angles, step), step)

    def store_kv(self, x: Input, angles: Angles | None, step: ForwardContext) -> None:
        """Keeps the keys and values of x, for later queries."""
        projected = project(x, step, self.k_proj, self.v_proj)
        k, v = (x.reshape(len(x), -1, self.cache.head_dim) for x in projected)
        k = self.k_norm(k, step) if self.k_norm else k
        step.store(self.cache, k if angles is None else rotate([k], angles, step)[0], v)

    def _mix(
        self, x: Input, qkv: list[Array], angles: Angles | None, step: ForwardContext
    ) -> Input:
        return step.attend(self.cache, *self._by_head(*qkv), self.scale, self._transform(angles))

    def _by_head(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        k, v = (x.reshape(len(x), -1, self.cache.head_dim) for x in (k, v))
        return q.reshape(len(q), self.heads, -1), k, v

    def _transform(self, angles: Angles | None) -> QKTransform:
        norms = [norm.weight.get_value() for norm in (self.q_norm, self.k_norm) if norm]
        return QKTransform(norms, self.q_norm.epsilon if self.q_norm else 0.0, [*(angles or ())])


class GatedAttention(Attention):
    """Each head of q is followed by a gate for that head's result."""

    _ROWS_PER_QUERY = 2


class SinkAttention(Attention):
    """Each head has a score of its own beside the tokens', so that it may attend to nothing."""

    def __init__(self, hidden: Axis, heads: int, cache: PagedKV, **others: Any) -> None:
        super().__init__(hidden, heads, cache, **others)
        self.sinks = declare(("heads", heads))

    def _mix(
        self, x: Input, qkv: list[Array], angles: Angles | None, step: ForwardContext
    ) -> Input:
        given = self.scale, self._transform(angles), self.sinks.get_value()
        return step.attend(self.cache, *self._by_head(*qkv), *given)


class JointNormAttention(Attention):
    """The norms of q and k span all heads, and so all ranks."""

    def __init__(
        self, hidden: Axis, heads: int, cache: PagedKV, *, qk_norm_epsilon: float, **others: Any
    ) -> None:
        super().__init__(hidden, heads, cache, qk_norm_epsilon=None, **others)
        self.q_joint_norm, self.k_joint_norm = (
            RMSNorm(its.outputs, qk_norm_epsilon) for its in (self.q_proj, self.k_proj)
        )
        self.spans = 0, 0  # how many numbers the ranks have together, if there are several

    def shard(self, sharder: Sharder) -> ShardSpec:
        spec = super().shard(sharder)
        q, k = (int((spec[axis].held >= 0).sum()) for axis in ("heads", "kv_heads"))
        self.spans = q * self.cache.head_dim, k * self.cache.head_dim
        return spec

    def project(self, x: Input, step: LayerContext) -> list[Array]:
        (*qk, v), norms = super().project(x, step), (self.q_joint_norm, self.k_joint_norm)
        if step.ranks.tp == 1:
            return [*(norm(x, step) for norm, x in zip(norms, qk, strict=True)), v]
        squares = step.ranks.exact_sum(jnp.stack([(x * x).sum(axis=1, keepdims=True) for x in qk]))
        parts = zip(norms, qk, squares, self.spans, strict=True)
        return [*(norm.given(x, total / count) for norm, x, total, count in parts), v]


class CrossAttention(Attention):
    """Over what it has been given to `store_kv`."""

    joined = "k_proj", "v_proj"

    def __call__(self, x: Input, angles: Angles | None, step: ForwardContext) -> Array:
        q = self.q_proj(x, step).reshape(-1, self.heads, self.cache.head_dim)
        return self.o_proj(
            step.cross_attention(self.cache, q, self.scale).reshape(len(q), -1), step
        )


def rotate(xs: list[Array], angles: Angles, step: ForwardContext) -> list[Array]:
    return rotate_start(step.ops, xs, angles, step.count)
