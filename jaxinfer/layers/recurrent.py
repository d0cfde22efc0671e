"""Layers that keep a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, Linear, RMSNorm, project
from jaxinfer.layers.cache import State
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.shares import Divider, Division, Shares, share_heads
from jaxinfer.layers.step import Step
from jaxinfer.layers.weights import declare
from jaxinfer.ops import DeltaHeads, Gated, Input


class Recurrent(nnx.Module):
    cache: State

    def advance(self, inputs: Sequence[Array], step: Step) -> Array:
        """All of the layer that touches its state, and so is run again for accepted drafts."""
        raise NotImplementedError


class Convolution(Recurrent):
    """Causal, and each channel by itself. Its weight is [taps, channels], flattened."""

    def __init__(self, layer: int, channels: Axis, taps: int, *, bias: bool, silu: bool) -> None:
        self.weight = declare(("taps", taps * channels[1]))
        self.bias = declare(channels) if bias else None
        self.channels, self.taps, self.silu = channels[1], taps, silu
        self.cache = State(layer, "convolution", (taps - 1) * channels[1])

    def narrow(self, channels: Shares) -> Division:
        """For the `divide` of the module that it is part of."""
        self.channels = channels.size
        self.cache = replace(self.cache, floats=(self.taps - 1) * channels.size)
        return {"channels": channels, "taps": Shares.end_to_end([channels] * self.taps)}

    def __call__(self, x: Array, step: Step) -> Array:
        return self.advance([x], step)

    def advance(self, inputs: Sequence[Array], step: Step) -> Array:
        weights = self.weight.get_value(), None if self.bias is None else self.bias.get_value()
        return step.recur(self.cache, inputs, step.ops.convolve, *weights, self.silu)


class ShortConvolution(nnx.Module):
    """LFM2's mixer: a convolution between two gates."""

    def __init__(self, layer: int, hidden: Axis, taps: int, *, bias: bool) -> None:
        channels = "channels", hidden[1]
        self.in_proj = Linear(hidden, ("gated_channels", 3 * hidden[1]), bias=bias)
        self.conv = Convolution(layer, channels, taps, bias=bias, silu=False)
        self.out_proj = Linear(channels, hidden, bias=bias)

    def divide(self, divider: Divider) -> Division:
        lanes = divider.lanes
        channels = divider.columns(self.out_proj, divider.ranks.tp // lanes).in_each_of(lanes)
        return self.conv.narrow(channels) | {"gated_channels": Shares.end_to_end([channels] * 3)}

    def __call__(self, x: Input, angles: Angles, step: Step) -> Array:
        before, after, x = jnp.split(self.in_proj(x, step), 3, axis=1)
        return self.out_proj(after * self.conv(before * x, step), step)


class Decay(nnx.Module):
    """The logarithm of the share of its state that each head keeps. The weight is negative."""

    def __init__(self, heads: Axis) -> None:
        self.weight, self.bias = declare(heads), declare(heads)

    def __call__(self, x: Array) -> Array:
        return jax.nn.softplus(x + self.bias.get_value()) * self.weight.get_value()


class GatedDeltaNet(Recurrent):
    """Linear attention: each head is a matrix from keys to values, which every token corrects."""

    def __init__(
        self, layer: int, hidden: Axis, heads: DeltaHeads, taps: int, epsilon: float
    ) -> None:
        gates, values = ("gates", heads.values), ("heads", heads.values * heads.value_dim)
        channels = ("channels", 2 * heads.keys * heads.key_dim + values[1])
        self.in_proj_qkv = Linear(hidden, channels)
        self.in_proj_a, self.in_proj_b = Linear(hidden, gates), Linear(hidden, gates)
        self.in_proj_z = Linear(hidden, values)
        self.conv1d = Convolution(layer, channels, taps, bias=False, silu=True)
        self.decay = Decay(gates)
        self.norm = RMSNorm(("head_dim", heads.value_dim), epsilon)
        self.out_proj = Linear(values, hidden)
        self.heads = heads
        self.cache = State(layer, "matrices", heads.values * heads.head_floats, heads.head_floats)

    def divide(self, divider: Divider) -> Division:
        values, keys = share_heads(
            divider.ranks.tp, divider.lanes, self.heads.values, self.heads.keys
        )
        self.heads = heads = self.heads._replace(keys=keys.size, values=values.size)
        self.cache = replace(self.cache, floats=heads.values * heads.head_floats)
        qkv = Shares.end_to_end([*[keys.times(heads.key_dim)] * 2, values.times(heads.value_dim)])
        return self.conv1d.narrow(qkv) | {"gates": values, "heads": values}

    def __call__(self, x: Input, angles: Angles, step: Step) -> Array:
        maps = self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b
        qkv, z, a, b = project(x, step, *maps)
        mixed = self.advance([self.conv1d(qkv, step), self.decay(a), jax.nn.sigmoid(b)], step)
        return self.out_proj(Gated(z, self.norm(mixed, step).reshape(z.shape)), step)

    def advance(self, inputs: Sequence[Array], step: Step) -> Array:
        return step.recur(self.cache, inputs, step.ops.delta_rule, self.heads)
