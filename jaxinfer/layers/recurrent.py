"""Layers that keep a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, FusedLinears, Linear, RMSNorm, Stateful
from jaxinfer.layers.cache import RecurrentState
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Partition, Replicated, Sharded, Sharder, ShardSpec, shard_heads
from jaxinfer.layers.weights import declare
from jaxinfer.ops import Activation, DeltaHeads, Gated, Input


class Recurrent(Stateful):
    cache: RecurrentState

    def advance(self, inputs: Sequence[Array], step: ForwardContext) -> Array:
        """All of the layer that touches its state, and so is run again for accepted drafts."""
        raise NotImplementedError


class Convolution(Recurrent):
    """Causal, and each channel by itself. Its weight is [taps, channels], flattened."""

    def __init__(self, layer: int, channels: Axis, taps: int, *, bias: bool, silu: bool) -> None:
        self.weight = declare(("taps", taps * channels[1]))
        self.bias = declare(channels) if bias else None
        self.channels, self.taps, self.silu = channels[1], taps, silu
        self.cache = RecurrentState(layer, "convolution", (taps - 1) * channels[1])

    def narrow(self, channels: Partition) -> ShardSpec:
        """For the `shard` of the module that it is part of."""
        self.channels = channels.size
        self.cache = replace(self.cache, floats=(self.taps - 1) * channels.size)
        return {"channels": channels, "taps": Partition.end_to_end([channels] * self.taps)}

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        return self.advance([x], step)

    def advance(self, inputs: Sequence[Array], step: ForwardContext) -> Array:
        weights = self.weight.get_value(), None if self.bias is None else self.bias.get_value()
        return step.recur(self.cache, inputs, step.ops.convolve, *weights, self.silu, self.channels)


class DilatedConvolution(Recurrent, Replicated):
    """Its taps are some tokens apart. It runs as a plain one with zeros between them."""

    def __init__(self, layer: int, channels: Axis, taps: int, spacing: int) -> None:
        self.weight = declare(("taps", taps * channels[1]))
        self.taps, self.spacing = taps, spacing
        self.cache = RecurrentState(
            layer, "dilated convolution", (taps - 1) * spacing * channels[1]
        )

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        return self.advance([x], step)

    def advance(self, inputs: Sequence[Array], step: ForwardContext) -> Array:
        taps = jnp.asarray(self.weight.get_value()).reshape(self.taps, -1)
        weight = jax.lax.pad(taps, 0.0, [(0, 0, self.spacing - 1), (0, 0, 0)]).ravel()
        return step.recur(self.cache, inputs, step.ops.convolve, weight, None, True, taps.shape[1])


class ShortConvolution(Sharded):
    """LFM2's mixer: a convolution between two gates."""

    def __init__(self, layer: int, hidden: Axis, taps: int, *, bias: bool) -> None:
        channels = "channels", hidden[1]
        self.in_proj = Linear(hidden, ("gated_channels", 3 * hidden[1]), bias=bias)
        self.conv = Convolution(layer, channels, taps, bias=bias, silu=False)
        self.out_proj = Linear(channels, hidden, bias=bias)

    def shard(self, sharder: Sharder) -> ShardSpec:
        adp_groups = sharder.adp_groups
        channels = sharder.columns(self.out_proj, sharder.ranks.tp // adp_groups).in_each_of(
            adp_groups
        )
        return self.conv.narrow(channels) | {"gated_channels": Partition.end_to_end([channels] * 3)}

    def __call__(self, x: Input, angles: Angles, step: ForwardContext) -> Array:
        before, after, x = jnp.split(self.in_proj(x, step), 3, axis=1)
        return self.out_proj(after * self.conv(before * x, step), step)


class Decay(nnx.Module):
    """The logarithm of the share of its state that each head keeps. The weight is negative."""

    def __init__(self, heads: Axis) -> None:
        self.weight, self.bias = declare(heads), declare(heads)

    def __call__(self, x: Array) -> Array:
        return jax.nn.softplus(x + self.bias.get_value()) * self.weight.get_value()


class DeltaRule(Recurrent, Sharded):
    """Linear attention: each head is a matrix from keys to values, which every token corrects."""

    def __init__(self, layer: int, heads: DeltaHeads, taps: int, *, bias: bool = False) -> None:
        channels = ("channels", 2 * heads.keys * heads.key_dim + heads.values * heads.value_dim)
        self.conv1d = Convolution(layer, channels, taps, bias=bias, silu=True)
        self.heads = heads
        self.cache = RecurrentState(
            layer, "matrices", heads.values * heads.head_floats, heads.head_floats
        )

    def shard(self, sharder: Sharder) -> ShardSpec:
        values, keys = shard_heads(
            sharder.ranks.tp, sharder.adp_groups, self.heads.values, self.heads.keys
        )
        self.heads = heads = self.heads._replace(keys=keys.size, values=values.size)
        self.cache = replace(self.cache, floats=heads.values * heads.head_floats)
        channels = self._channels(keys.times(heads.key_dim), values.times(heads.value_dim))
        return self.conv1d.narrow(channels) | {"gates": values, "heads": values, "groups": keys}

    def _channels(self, keys: Partition, values: Partition) -> Partition:
        return Partition.end_to_end([keys, keys, values])

    def mix(self, qkv: Array, log_decay: Array, beta: Array, step: ForwardContext) -> Array:
        """The convolution, through which the gates only pass, the rule, and each head's norm."""
        joined = self.conv1d(jnp.hstack([qkv, log_decay.reshape(len(qkv), -1), beta]), step)
        qkv, decays, beta = jnp.split(
            joined, [qkv.shape[1], joined.shape[1] - beta.shape[1]], axis=1
        )
        return self.advance([qkv, decays.reshape(log_decay.shape), beta], step)

    def advance(self, inputs: Sequence[Array], step: ForwardContext) -> Array:
        weight, epsilon = self.head_norm().weight.get_value(), self.head_norm().epsilon
        rule = partial(step.ops.delta_rule, norm=weight, epsilon=epsilon)
        return step.recur(self.cache, inputs, rule, self.heads)

    def head_norm(self) -> RMSNorm:
        """Which each family keeps under a name of its own."""
        raise NotImplementedError


class GatedDeltaNet(DeltaRule, FusedLinears):
    joined = "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"

    def __init__(
        self,
        layer: int,
        hidden: Axis,
        heads: DeltaHeads,
        taps: int,
        epsilon: float,
        gate: Activation,
    ) -> None:
        super().__init__(layer, heads, taps)
        gates, values = ("gates", heads.values), ("heads", heads.values * heads.value_dim)
        self.in_proj_qkv = Linear(hidden, ("channels", self.conv1d.channels))
        self.in_proj_a, self.in_proj_b = Linear(hidden, gates), Linear(hidden, gates)
        self.in_proj_z = Linear(hidden, values)
        self.decay, self.gate = Decay(gates), gate
        self.norm = RMSNorm(("head_dim", heads.value_dim), epsilon)
        self.out_proj = Linear(values, hidden)

    def __call__(self, x: Input, angles: Angles, step: ForwardContext) -> Array:
        qkv, z, a, b = self.project(x, step)
        mixed = self.mix(qkv, self.decay(a), jax.nn.sigmoid(b), step)
        return self.out_proj(Gated(z, mixed.reshape(z.shape), self.gate), step)

    def head_norm(self) -> RMSNorm:
        return self.norm


class KimiDeltaAttention(DeltaRule, FusedLinears):
    """Kimi's variant, in which each channel of the keys decays at its own rate."""

    joined = "q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"

    def __init__(
        self,
        layer: int,
        hidden: Axis,
        heads: DeltaHeads,
        taps: int,
        epsilon: float,
        floor: float | None,
    ) -> None:
        super().__init__(layer, heads, taps)
        gates, wide = ("gates", heads.values), ("heads", heads.values * heads.key_dim)
        narrow = "head_dim", heads.key_dim
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, wide) for _ in "qkv")
        self.b_proj = Linear(hidden, gates)
        self.f_a_proj, self.f_b_proj = Linear(hidden, narrow), Linear(narrow, wide)
        self.g_a_proj, self.g_b_proj = Linear(hidden, narrow), Linear(narrow, wide)
        self.rate, self.bias, self.floor = declare(gates), declare(wide), floor
        self.o_norm = RMSNorm(narrow, epsilon)
        self.o_proj = Linear(wide, hidden)

    def __call__(self, x: Input, angles: None, step: ForwardContext) -> Array:
        *qkv, b, f, g = self.project(x, step)
        mixed = self.mix(jnp.hstack(qkv), self._log_decay(f, step), jax.nn.sigmoid(b), step)
        gate = self.g_b_proj(g, step)
        return self.o_proj(Gated(gate, mixed.reshape(gate.shape), "sigmoid"), step)

    def head_norm(self) -> RMSNorm:
        return self.o_norm

    def _log_decay(self, f: Array, step: ForwardContext) -> Array:
        f = (self.f_b_proj(f, step) + self.bias.get_value()).reshape(len(f), self.heads.values, -1)
        rate = jnp.asarray(self.rate.get_value())[:, None]
        return self.floor * jax.nn.sigmoid(rate * f) if self.floor else -rate * jax.nn.softplus(f)
