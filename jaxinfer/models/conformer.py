"""FastConformer, over a whole window or, with a limited context, chunk by chunk."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from msgspec import Meta, Struct

from jaxinfer.layers.basic import MLP, Axis, LayerNorm, Linear, project
from jaxinfer.layers.convolutions import Depthwise
from jaxinfer.layers.step import Pass
from jaxinfer.layers.weights import declare
from jaxinfer.models.decoder import Size
from jaxinfer.models.encoder_decoder import EPSILON, Layers

Frames = Annotated[int, Meta(ge=0, le=4096)]


class ConformerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    hidden_size: Annotated[int, Meta(ge=2, le=2**16, multiple_of=2)] = 1024
    intermediate_size: Size = 4096
    num_attention_heads: Size = 8
    num_hidden_layers: Layers = 24
    num_mel_bins: Annotated[int, Meta(ge=1, le=512)] = 80
    conv_kernel_size: Annotated[int, Meta(ge=1, le=63)] = 9
    subsampling_factor: Literal[2, 4, 8, 16] = 8
    subsampling_conv_channels: Size = 256
    attention_bias: bool = True
    convolution_bias: bool = True
    scale_input: bool = True
    # Only a streaming one has these, which count its own frames.
    left_context: Frames | None = None
    lookahead: Frames = 0

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads or not self.conv_kernel_size % 2:
            raise ValueError("hidden_size must be whole heads, and conv_kernel_size odd")

    @property
    def hidden(self) -> Axis:
        return "hidden", self.hidden_size

    @property
    def streams(self) -> bool:
        return self.left_context is not None

    @property
    def halvings(self) -> int:
        return self.subsampling_factor.bit_length() - 1

    def halved(self, length: int, times: int) -> int:
        """What the subsampling leaves of an axis. Arrays work too."""
        for _ in range(times):
            length = (length + 1 + self.streams) // 2
        return length

    def mel_span(self, first: int, count: int) -> range:
        """The mel frames from which so many of its frames come."""
        factor = self.subsampling_factor
        start = first * factor - (1 + self.streams) * (factor - 1)
        return range(start, start + (count + 1) * factor - 1)


class Stretch(NamedTuple):
    """Some frames of a sound, by their numbers in it."""

    first: Any
    length: Any  # those after them are padding
    mel_frames: Any  # that the sound has


class Past(NamedTuple):
    """What a layer keeps of earlier frames."""

    keys: Array  # [frames, hidden]
    values: Array
    gated: Array  # [taps - 1, hidden]


class Subsampling(nnx.Module):
    def __init__(self, c: ConformerConfig) -> None:
        self.config, channels = c, ("kernel", c.subsampling_conv_channels)
        self.conv_in = Depthwise(channels[1], 3, 2, bias=True)
        self.layers = nnx.List([Separable(channels) for _ in range(c.halvings - 1)])
        bins = c.halved(c.num_mel_bins, c.halvings)
        self.linear = Linear(("bins", channels[1] * bins), c.hidden, bias=True)

    def __call__(self, mel: Array, stretch: Stretch, step: Pass) -> Array:
        """Takes the frames of `mel_span`. At each level, those outside the sound are zeros."""
        c, x = self.config, mel[..., None]
        for level, layer in enumerate([None, *self.layers], 1):
            x, factor = jnp.pad(x, [(0, 0), (1 + c.streams, 1), (0, 0)]), 2 ** (c.halvings - level)
            x = layer(x, (stretch.length + 1) * factor - 1, step) if layer else self.conv_in(x, 2)
            numbers = stretch.first * factor - (1 + c.streams) * (factor - 1) + jnp.arange(len(x))
            is_inside = (numbers >= 0) & (numbers < c.halved(stretch.mel_frames, level))
            x = jnp.where(is_inside[:, None, None], jax.nn.relu(x), 0)
        return self.linear(x.swapaxes(1, 2).reshape(len(x), -1), step)


class Separable(nnx.Module):
    def __init__(self, channels: Axis) -> None:
        self.depthwise_conv = Depthwise(channels[1], 3, 2, bias=True)
        self.pointwise_conv = Linear(channels, channels, bias=True)

    def __call__(self, x: Array, frames: Array, step: Pass) -> Array:
        x = self.depthwise_conv(x, 2)
        each_bin = replace(step, count=frames * x.shape[1])
        return self.pointwise_conv(x.reshape(-1, x.shape[2]), each_bin).reshape(x.shape)


class RelativeAttention(nnx.Module):
    """Transformer-XL's: a query scores each key, and also its distance from it."""

    def __init__(self, c: ConformerConfig) -> None:
        self.heads, self.dim = c.num_attention_heads, c.hidden_size // c.num_attention_heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(c.hidden, c.hidden, bias=c.attention_bias) for _ in "qkvo"
        )
        self.relative_k_proj = Linear(c.hidden, c.hidden)
        self.bias_u, self.bias_v = (declare(("kernel", c.hidden_size)) for _ in "uv")

    def __call__(
        self, x: Array, past: Past, distances: Array, is_seen: Array, step: Pass
    ) -> tuple[Array, Array, Array]:
        """Also gives all keys and values. `distances` go from the furthest back to the front."""

        def times(subscripts: str, a: Array, b: Array) -> Array:
            by_head = b.reshape(len(b), self.heads, self.dim)
            return jnp.einsum(subscripts, a, by_head, precision="highest")

        q, k, v = project(x, step, self.q_proj, self.k_proj, self.v_proj)
        is_real = jnp.arange(len(x))[:, None] < step.count
        k, v = jnp.vstack([past.keys, k]), jnp.vstack([past.values, jnp.where(is_real, v, 0)])
        for_keys, for_distances = (
            (q + bias.get_value()).reshape(len(q), self.heads, self.dim)
            for bias in (self.bias_u, self.bias_v)
        )
        scores = times("qhd,khd->hqk", for_keys, k)
        scores += _by_key(times("qhd,khd->hqk", for_distances, distances), len(k))
        weights = jax.nn.softmax(scores * self.dim**-0.5, where=is_seen)
        return self.o_proj(times("hqk,khd->qhd", weights, v).reshape(x.shape), step), k, v


def _by_key(by_distance: Array, keys: int) -> Array:
    """Moves each query's row one place further along than the row before it."""
    heads, queries, width = by_distance.shape
    flat = jnp.pad(by_distance, [(0, 0), (0, 0), (0, 1)]).reshape(heads, -1)
    return flat[:, queries - 1 : -1].reshape(heads, queries, width)[..., :keys]


class BatchNorm(nnx.Module):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        self.weight, self.bias, self.running_mean, self.running_var = map(declare, [axis] * 4)
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        scale = lax.rsqrt(jnp.asarray(self.running_var.get_value()) + self.epsilon)
        x = (x - self.running_mean.get_value()) * scale
        return x * self.weight.get_value() + self.bias.get_value()


class Convolving(nnx.Module):
    def __init__(self, c: ConformerConfig) -> None:
        bias, self.ahead = c.convolution_bias, 0 if c.streams else c.conv_kernel_size // 2
        self.pointwise_conv1 = Linear(c.hidden, ("mlp", 2 * c.hidden_size), bias=bias)
        self.depthwise_conv = Depthwise(c.hidden_size, c.conv_kernel_size, 1, bias=bias)
        self.norm = (LayerNorm if c.streams else BatchNorm)(c.hidden, EPSILON)
        self.pointwise_conv2 = Linear(c.hidden, c.hidden, bias=bias)

    def __call__(self, x: Array, past: Past, step: Pass) -> tuple[Array, Array]:
        """Also gives all that it convolved."""
        is_real = jnp.arange(len(x))[:, None] < step.count
        gated = jnp.where(is_real, jax.nn.glu(self.pointwise_conv1(x, step)), 0)
        gated = jnp.pad(jnp.vstack([past.gated, gated]), [(0, self.ahead), (0, 0)])
        mixed = self.depthwise_conv(gated[self.ahead :])
        return self.pointwise_conv2(jax.nn.silu(self.norm(mixed)), step), gated


class ConformerBlock(nnx.Module):
    def __init__(self, c: ConformerConfig) -> None:
        def mlp() -> MLP:
            inner = "mlp", c.intermediate_size
            return MLP(c.hidden, inner, bias=c.attention_bias, activation="silu")

        self.norm_feed_forward1, self.feed_forward1 = LayerNorm(c.hidden, EPSILON), mlp()
        self.norm_self_att, self.self_attn = LayerNorm(c.hidden, EPSILON), RelativeAttention(c)
        self.norm_conv, self.conv = LayerNorm(c.hidden, EPSILON), Convolving(c)
        self.norm_feed_forward2, self.feed_forward2 = LayerNorm(c.hidden, EPSILON), mlp()
        self.norm_out = LayerNorm(c.hidden, EPSILON)

    def __call__(
        self, x: Array, past: Past, distances: Array, is_seen: Array, step: Pass
    ) -> tuple[Array, Past]:
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x), step)
        attended, k, v = self.self_attn(self.norm_self_att(x), past, distances, is_seen, step)
        x = x + attended
        convolved, gated = self.conv(self.norm_conv(x), past, step)
        x = x + convolved
        x = x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x), step)
        pairs = zip((k, v, gated), past, strict=True)
        latest = (lax.dynamic_slice_in_dim(new, step.count, len(old)) for new, old in pairs)
        return self.norm_out(x), Past(*latest)


class Conformer(nnx.Module):
    def __init__(self, c: ConformerConfig) -> None:
        self.config, self.subsampling = c, Subsampling(c)
        self.layers = nnx.List([ConformerBlock(c) for _ in range(c.num_hidden_layers)])

    def no_past(self, frames: int) -> list[Past]:
        c = self.config
        sizes = frames, frames, c.conv_kernel_size - 1
        return [Past(*(jnp.zeros((n, c.hidden_size)) for n in sizes)) for _ in self.layers]

    def distances(self, back: int, ahead: int, step: Pass) -> list[Array]:
        """Each layer's keys for the distances from `back` down to `-ahead`."""
        width = self.config.hidden_size
        speeds = 1e4 ** -(np.arange(0, width, 2, dtype=np.float32) / width)
        angles = jnp.arange(back, -ahead - 1, -1)[:, None] * speeds
        waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(-1, width)
        every = replace(step, count=jnp.int32(len(waves)))
        return [layer.self_attn.relative_k_proj(waves, every) for layer in self.layers]

    def __call__(
        self,
        mel: Array,
        stretch: Stretch,
        chunk: int | None,
        pasts: list[Past],
        distances: list[Array],
        step: Pass,
    ) -> tuple[Array, list[Past]]:
        """With a `chunk`, a frame sees its own one, and as many frames before it as a past has."""
        c, x = self.config, self.subsampling(mel, stretch, step)
        x, kept = x * c.hidden_size**0.5 if c.scale_input else x, len(pasts[0].keys)
        queries, keys = jnp.arange(len(x))[:, None], jnp.arange(-kept, len(x))
        is_seen = (stretch.first + keys >= 0) & (keys < stretch.length) & (queries >= 0)
        if chunk:
            start = queries // chunk * chunk
            is_seen &= (start - kept <= keys) & (keys < start + chunk)
        latest = []
        for layer, past, table in zip(self.layers, pasts, distances, strict=True):
            spare = (len(table) - kept + 1) // 2 - len(x)  # it may be for more frames
            x, past = layer(x, past, table[spare : len(table) - spare], is_seen, step)
            latest.append(past)
        return x, latest
