"""Grouped-query attention, with rotary positions or none."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, Linear, RMSNorm, project
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.shares import Divider, Division, share_heads
from jaxinfer.layers.step import Step
from jaxinfer.ops import Gated, Input


class Attention(nnx.Module):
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

    def divide(self, divider: Divider) -> Division:
        heads, kv_heads = share_heads(
            divider.ranks.tp, divider.lanes, self.heads, self.cache.kv_heads
        )
        self.heads, self.cache = heads.size, replace(self.cache, kv_heads=kv_heads.size)
        return {"heads": heads, "kv_heads": kv_heads}

    def __call__(self, x: Input, angles: Angles | None, step: Step) -> Array:
        q, k, v = project(x, step, self.q_proj, self.k_proj, self.v_proj)
        return self.o_proj(self._mix(x, [q, k, v], angles, step), step)

    def remember(self, x: Input, angles: Angles | None, step: Step) -> None:
        """Keeps the keys and values of x, for later queries."""
        projected = project(x, step, self.k_proj, self.v_proj)
        k, v = (x.reshape(len(x), -1, self.cache.head_dim) for x in projected)
        k = self.k_norm(k, step) if self.k_norm else k
        step.store(self.cache, k if angles is None else rotate([k], angles, step)[0], v)

    def _mix(self, x: Input, qkv: list[Array], angles: Angles | None, step: Step) -> Array:
        q, k, v = (a.reshape(len(a), -1, self.cache.head_dim) for a in qkv)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q, step), self.k_norm(k, step)
        if angles is not None:
            q, k = rotate([q, k], angles, step)
        return self._attend(x, [q, k, v], angles, step).reshape(len(q), -1)

    def _attend(self, x: Input, qkv: list[Array], angles: Angles | None, step: Step) -> Array:
        q, k, v = qkv
        return step.attend(self.cache, q, k, v, self.scale)


class GatedAttention(Attention):
    """Each head of q is followed by a gate for that head's result."""

    _ROWS_PER_QUERY = 2

    def __call__(self, x: Input, angles: Angles | None, step: Step) -> Array:
        both, k, v = project(x, step, self.q_proj, self.k_proj, self.v_proj)
        q, gate = jnp.split(both.reshape(len(both), -1, 2 * self.cache.head_dim), 2, axis=-1)
        mixed = self._mix(x, [q, k, v], angles, step)
        return self.o_proj(Gated(gate.reshape(mixed.shape), mixed, "sigmoid"), step)


class CrossAttention(Attention):
    """Over what it has been given to `remember`."""

    def __call__(self, x: Input, angles: Angles | None, step: Step) -> Array:
        q = self.q_proj(x, step).reshape(-1, self.heads, self.cache.head_dim)
        return self.o_proj(step.recall(self.cache, q, self.scale).reshape(len(q), -1), step)


def rotate(xs: list[Array], angles: Angles, step: Step) -> list[Array]:
    """The angles may cover only the start of each head."""
    width = 2 * angles.cos.shape[-1]
    turned = step.ops.rotate([x[..., :width] for x in xs], *angles, step.count)
    return [
        t if t.shape == x.shape else jnp.concatenate([t, x[..., width:]], axis=-1)
        for x, t in zip(xs, turned, strict=True)
    ]
