"""Mamba-2. Its scan is the gated delta rule with no correction: C is the query, B the key, x the
value, and the time step both sets the decay and takes the place of beta."""

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.basic import Axis, FusedLinears, Linear, RMSNorm
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.recurrent import Decay, DeltaRule
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Partition, Sharder, ShardSpec
from jaxinfer.layers.weights import declare
from jaxinfer.ops import DeltaHeads, Input

Count = Annotated[int, Meta(ge=1, le=2**12)]
Dim = Annotated[int, Meta(ge=1, le=256)]


class MambaConfig(Struct, frozen=True, forbid_unknown_fields=True):
    heads: Count
    groups: Count  # of neighbouring heads, which share B, C and a norm
    head_dim: Dim
    state_size: Dim
    taps: Annotated[int, Meta(ge=2, le=16)]
    conv_bias: bool
    bias: bool

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError("the number of Mamba heads is no multiple of that of their groups")


class Mamba2(DeltaRule, FusedLinears):
    joined = "in_proj_z", "in_proj_xbc", "in_proj_dt"

    def __init__(self, layer: int, hidden: Axis, c: MambaConfig, epsilon: float) -> None:
        heads = DeltaHeads(c.groups, c.heads, c.state_size, c.head_dim, corrects=False)
        super().__init__(layer, heads, c.taps, bias=c.conv_bias)
        gates, inner = ("gates", c.heads), ("heads", c.heads * c.head_dim)
        self.in_proj_z = Linear(hidden, inner, bias=c.bias)
        self.in_proj_xbc = Linear(hidden, ("channels", self.conv1d.channels), bias=c.bias)
        self.in_proj_dt = Linear(hidden, gates, bias=c.bias)
        self.decay, self.skip = Decay(gates), declare(gates)
        self.norm = RMSNorm(inner, epsilon)
        self.out_proj = Linear(inner, hidden, bias=c.bias)
        self.config, self.group_of_rank = c, tuple[tuple[int, ...], ...]()  # if ranks share a group

    def shard(self, sharder: Sharder) -> ShardSpec:
        spec, c = super().shard(sharder), self.config
        if self.heads.values // self.heads.keys < c.heads // c.groups:
            self.group_of_rank = tuple(map(tuple, spec["groups"].held.tolist()))
        return spec

    def _channels(self, keys: Partition, values: Partition) -> Partition:
        return Partition.end_to_end([values, keys, keys])

    def __call__(self, x: Input, angles: Angles | None, step: ForwardContext) -> Array:
        (z, xbc, dt), heads = self.project(x, step), self.heads
        dt = jax.nn.softplus(dt + self.decay.bias.get_value())
        edges = z.shape[1], z.shape[1] + heads.keys * heads.key_dim
        values, b, c = jnp.split(self.conv1d(xbc, step), edges, axis=1)
        y = self.advance([jnp.hstack([c, b, values]), dt * self.decay.weight.get_value(), dt], step)
        y += values.reshape(y.shape) * jnp.asarray(self.skip.get_value())[:, None]
        return self.out_proj(self._normed(y.reshape(z.shape) * jax.nn.silu(z), step), step)

    def advance(self, inputs: Sequence[Array], step: ForwardContext) -> Array:
        return step.recur(self.cache, inputs, step.ops.delta_rule, self.heads)

    def _normed(self, x: Array, step: ForwardContext) -> Array:
        c, groups = self.config, x.reshape(len(x), self.heads.keys, -1)
        squares = (groups * groups).sum(axis=2, keepdims=True)
        if self.group_of_rank:
            own = jnp.array(self.group_of_rank)[step.ranks.group(step.ranks.tp)]
            by_group = jnp.where(own[:, None] == jnp.arange(c.groups), squares, 0).sum(axis=1)
            squares = step.ranks.exact_sum(by_group)[:, own, None]
        means = jnp.broadcast_to(squares * (c.groups / (c.heads * c.head_dim)), groups.shape)
        return self.norm.given(x, means.reshape(x.shape))
