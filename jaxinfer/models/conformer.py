"""FastConformer, over a whole window or, with a limited context, chunk by chunk.

A step has a row for each recording. Their frames lie along one axis, as many for each.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from msgspec import Meta, Struct

from jaxinfer.layers.basic import MLP, Axis, LayerNorm, Linear, project
from jaxinfer.layers.convolutions import Depthwise
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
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


class FrameSpan(NamedTuple):
    """Some frames of a recording, by their numbers in it. In a step, these are arrays by row."""

    first: Any
    length: Any  # those after them are padding, as is a row with none
    mel_frames: Any  # that the recording has


class ConformerCache(NamedTuple):
    """What is kept of earlier frames. A step's have leading axes for rows, and then for layers."""

    keys: Array  # [frames, hidden]
    values: Array
    gated: Array  # [taps - 1, hidden]


class Rows(NamedTuple):
    is_real: Array  # [rows, frames]
    is_seen: Array  # [rows, frames, keys]

    def apart(self, x: Array) -> Array:
        """As [rows, frames, hidden], with zeros for padding."""
        return jnp.where(self.is_real[..., None], x.reshape(*self.is_real.shape, -1), 0)


def up_to_the_last(step: LayerContext, lengths: Array, each: int) -> LayerContext:
    """For rows of `each` places, so that kernels skip what follows the last that is filled."""
    ends = jnp.where(lengths > 0, each * jnp.arange(len(lengths)) + lengths, 0)
    return replace(step, count=ends.max())


class Subsampling(Replicated):
    def __init__(self, c: ConformerConfig) -> None:
        self.config, channels = c, ("kernel", c.subsampling_conv_channels)
        self.conv_in = Depthwise(channels[1], 3, 2, bias=True)
        self.layers = nnx.List([Separable(channels) for _ in range(c.halvings - 1)])
        bins = c.halved(c.num_mel_bins, c.halvings)
        self.linear = Linear(("bins", channels[1] * bins), c.hidden, bias=True)

    def __call__(self, mel: Array, stretch: FrameSpan, step: LayerContext) -> Array:
        """Takes each row's `mel_span`. At each level, those outside the recording are zeros."""
        c, x, first = self.config, mel[..., None], stretch.first[:, None]
        for level, layer in enumerate([None, *self.layers], 1):
            x = jnp.pad(x, [(0, 0), (0, 0), (1 + c.streams, 1), (0, 0)])
            factor = 2 ** (c.halvings - level)
            frames = jnp.where(stretch.length > 0, (stretch.length + 1) * factor - 1, 0)
            x = layer(x, frames, step) if layer else jax.vmap(partial(self.conv_in, stride=2))(x)
            numbers = first * factor - (1 + c.streams) * (factor - 1) + jnp.arange(x.shape[1])
            is_inside = (numbers >= 0) & (numbers < c.halved(stretch.mel_frames[:, None], level))
            x = jnp.where(is_inside[..., None, None], jax.nn.relu(x), 0)
        return self.linear(x.swapaxes(2, 3).reshape(len(x) * x.shape[1], -1), step)


class Separable(Replicated):
    def __init__(self, channels: Axis) -> None:
        self.depthwise_conv = Depthwise(channels[1], 3, 2, bias=True)
        self.pointwise_conv = Linear(channels, channels, bias=True)

    def __call__(self, x: Array, frames: Array, step: LayerContext) -> Array:
        x = jax.vmap(partial(self.depthwise_conv, stride=2))(x)
        _, most, bins, channels = x.shape
        each_bin = up_to_the_last(step, frames * bins, most * bins)
        return self.pointwise_conv(x.reshape(-1, channels), each_bin).reshape(x.shape)


class RelativeAttention(Replicated):
    """Transformer-XL's: a query scores each key, and also its distance from it."""

    def __init__(self, c: ConformerConfig) -> None:
        self.heads, self.dim = c.num_attention_heads, c.hidden_size // c.num_attention_heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(c.hidden, c.hidden, bias=c.attention_bias) for _ in "qkvo"
        )
        self.relative_k_proj = Linear(c.hidden, c.hidden)
        self.bias_u, self.bias_v = (declare(("kernel", c.hidden_size)) for _ in "uv")

    def __call__(
        self, x: Array, past: ConformerCache, distances: Array, rows: Rows, step: LayerContext
    ) -> tuple[Array, Array, Array]:
        """Also gives all keys and values. `distances` go from the furthest back to the front."""

        def times(subscripts: str, a: Array, b: Array) -> Array:
            by_head = b.reshape(len(b), self.heads, self.dim)
            return jnp.einsum(subscripts, a, by_head, precision="highest")

        def attend(q: Array, k: Array, v: Array, is_seen: Array) -> Array:
            for_keys, for_distances = (
                (q + bias.get_value()).reshape(len(q), self.heads, self.dim)
                for bias in (self.bias_u, self.bias_v)
            )
            scores = times("qhd,khd->hqk", for_keys, k)
            scores += _by_key(times("qhd,khd->hqk", for_distances, distances), len(k))
            weights = jax.nn.softmax(scores * self.dim**-0.5, where=is_seen)
            return times("hqk,khd->qhd", weights, v)

        q, k, v = map(rows.apart, project(x, step, self.q_proj, self.k_proj, self.v_proj))
        k, v = jnp.hstack([past.keys, k]), jnp.hstack([past.values, v])
        return self.o_proj(jax.vmap(attend)(q, k, v, rows.is_seen).reshape(x.shape), step), k, v


def _by_key(by_distance: Array, keys: int) -> Array:
    """Moves each query's row one place further along than the row before it."""
    heads, queries, width = by_distance.shape
    flat = jnp.pad(by_distance, [(0, 0), (0, 0), (0, 1)]).reshape(heads, -1)
    return flat[:, queries - 1 : -1].reshape(heads, queries, width)[..., :keys]


class BatchNorm(Replicated):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        self.weight, self.bias, self.running_mean, self.running_var = map(declare, [axis] * 4)
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        scale = lax.rsqrt(jnp.asarray(self.running_var.get_value()) + self.epsilon)
        x = (x - self.running_mean.get_value()) * scale
        return x * self.weight.get_value() + self.bias.get_value()


class ConvolutionModule(Replicated):
    def __init__(self, c: ConformerConfig) -> None:
        bias, self.ahead = c.convolution_bias, 0 if c.streams else c.conv_kernel_size // 2
        self.pointwise_conv1 = Linear(c.hidden, ("mlp", 2 * c.hidden_size), bias=bias)
        self.depthwise_conv = Depthwise(c.hidden_size, c.conv_kernel_size, 1, bias=bias)
        self.norm = (LayerNorm if c.streams else BatchNorm)(c.hidden, EPSILON)
        self.pointwise_conv2 = Linear(c.hidden, c.hidden, bias=bias)

    def __call__(
        self, x: Array, past: ConformerCache, rows: Rows, step: LayerContext
    ) -> tuple[Array, Array]:
        """Also gives all that it convolved."""
        gated = rows.apart(jax.nn.glu(self.pointwise_conv1(x, step)))
        gated = jnp.pad(jnp.hstack([past.gated, gated]), [(0, 0), (0, self.ahead), (0, 0)])
        mixed = jax.vmap(self.depthwise_conv)(gated[:, self.ahead :]).reshape(x.shape)
        return self.pointwise_conv2(jax.nn.silu(self.norm(mixed)), step), gated


class ConformerBlock(nnx.Module):
    def __init__(self, c: ConformerConfig) -> None:
        def mlp() -> MLP:
            inner = "mlp", c.intermediate_size
            return MLP(c.hidden, inner, bias=c.attention_bias, activation="silu")

        self.norm_feed_forward1, self.feed_forward1 = LayerNorm(c.hidden, EPSILON), mlp()
        self.norm_self_att, self.self_attn = LayerNorm(c.hidden, EPSILON), RelativeAttention(c)
        self.norm_conv, self.conv = LayerNorm(c.hidden, EPSILON), ConvolutionModule(c)
        self.norm_feed_forward2, self.feed_forward2 = LayerNorm(c.hidden, EPSILON), mlp()
        self.norm_out = LayerNorm(c.hidden, EPSILON)

    def __call__(
        self, x: Array, past: ConformerCache, distances: Array, rows: Rows, step: LayerContext
    ) -> tuple[Array, ConformerCache]:
        """Also gives its past with this step's frames after it."""
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x), step)
        attended, k, v = self.self_attn(self.norm_self_att(x), past, distances, rows, step)
        x = x + attended
        convolved, gated = self.conv(self.norm_conv(x), past, rows, step)
        x = x + convolved
        x = x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x), step)
        return self.norm_out(x), ConformerCache(k, v, gated)


class Conformer(nnx.Module):
    def __init__(self, c: ConformerConfig) -> None:
        self.config, self.subsampling = c, Subsampling(c)
        self.layers = nnx.List([ConformerBlock(c) for _ in range(c.num_hidden_layers)])

    def no_past(self, frames: int) -> ConformerCache:
        """Of one recording."""
        c = self.config
        sizes = frames, frames, c.conv_kernel_size - 1
        return ConformerCache(*(jnp.zeros((len(self.layers), n, c.hidden_size)) for n in sizes))

    def distances(self, back: int, ahead: int, step: LayerContext) -> list[Array]:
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
        stretch: FrameSpan,
        chunk: int | None,
        past: ConformerCache,
        distances: list[Array],
        step: LayerContext,
    ) -> tuple[Array, ConformerCache]:
        """With a `chunk`, a frame sees its own one, and as many frames before it as a past has."""
        c, x = self.config, self.subsampling(mel, stretch, step)
        x, kept = x * c.hidden_size**0.5 if c.scale_input else x, past.keys.shape[2]
        rows, latest = _rows(stretch, frames := len(x) // len(mel), kept, chunk), []
        for index, (layer, table) in enumerate(zip(self.layers, distances, strict=True)):
            spare = (len(table) - kept + 1) // 2 - frames  # it may be for more frames
            own = ConformerCache(*(kind[:, index] for kind in past))
            x, longer = layer(x, own, table[spare : len(table) - spare], rows, step)
            latest.append(jax.vmap(_latest)(longer, own, stretch.length))
        return x, jax.tree.map(lambda *layers: jnp.stack(layers, 1), *latest)


def _rows(stretch: FrameSpan, frames: int, kept: int, chunk: int | None) -> Rows:
    first, length = stretch.first[:, None, None], stretch.length[:, None, None]
    queries, keys = jnp.arange(frames)[:, None], jnp.arange(-kept, frames)
    is_seen = (first + keys >= 0) & (keys < length) & (queries >= 0)
    if chunk:
        start = queries // chunk * chunk
        is_seen &= (start - kept <= keys) & (keys < start + chunk)
    return Rows((queries < length)[..., 0], is_seen)


def _latest(longer: ConformerCache, past: ConformerCache, length: Array) -> ConformerCache:
    pairs = zip(longer, past, strict=True)
    return ConformerCache(*(lax.dynamic_slice_in_dim(new, length, len(old)) for new, old in pairs))
