"""Grouped-query self-attention, with rotary positions or none."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, Linear, RMSNorm, project
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.step import Step
from jaxinfer.ops import Input


class Attention(nnx.Module):
    def __init__(
        self,
        layer: int,
        hidden: Axis,
        heads: int,
        cache: PagedKV,
        *,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm_epsilon: float | None,
    ) -> None:
        self.layer, self.cache = layer, cache
        dim = cache.head_dim
        queries, keys = ("heads", heads * dim), ("kv_heads", cache.kv_heads * dim)
        self.q_proj = Linear(hidden, queries, bias=qkv_bias)
        self.k_proj = Linear(hidden, keys, bias=qkv_bias)
        self.v_proj = Linear(hidden, keys, bias=qkv_bias)
        self.o_proj = Linear(queries, hidden, bias=output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(("head_dim", dim), qk_norm_epsilon) if qk_norm_epsilon else None for _ in "qk"
        )

    def __call__(self, x: Input, angles: Angles | None, step: Step) -> Array:
        dim = self.cache.head_dim
        q, k, v = (
            y.reshape(len(y), -1, dim)
            for y in project(x, step, self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q, step), self.k_norm(k, step)
        if angles is not None:
            q, k = _rotate([q, k], angles, step)
        mixed = step.attend(self.layer, q, k, v, scale=dim**-0.5)
        return self.o_proj(mixed.reshape(len(mixed), -1), step)


def _rotate(xs: list[Array], angles: Angles, step: Step) -> list[Array]:
    """The angles may cover only the start of each head."""
    width = 2 * angles.cos.shape[-1]
    turned = step.ops.rotate([x[..., :width] for x in xs], *angles, step.count)
    return [
        t if t.shape == x.shape else jnp.concatenate([t, x[..., width:]], axis=-1)
        for x, t in zip(xs, turned, strict=True)
    ]
