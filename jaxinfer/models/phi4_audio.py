"""Phi-4-multimodal's audio tower: a conformer with a token for every 80 ms, on 40 s at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from msgspec import Struct
from numpy.typing import NDArray

from jaxinfer.layers.basic import Axis, LayerNorm, Linear, project
from jaxinfer.layers.convolutions import Depthwise
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare
from jaxinfer.models.names import Names
from jaxinfer.models.tower import (
    Fields,
    Packed,
    Size,
    Small,
    Token,
    Tower,
    TowerKind,
    padded,
    table,
)
from jaxinfer.ops import Gated

MOST_TOKENS, TOKEN_FRAMES, MEL_BINS = 500, 8, 80
_EPSILON = 1e-5
_STRETCH = 64 * TOKEN_FRAMES  # of which every bucket is a multiple


class PhiAudioConfig(Struct, frozen=True):
    """The defaults are those of transformers."""

    kind: Literal["phi4 audio"]
    out_hidden_size: Size
    hidden_size: Size = 1024
    intermediate_size: Size = 1536
    num_blocks: Small = 24
    num_attention_heads: Small = 16
    kernel_size: Small = 3
    bias_max_distance: Size = 1000
    nemo_conv_channels: Size = 1024
    audio_token_id: Token = 200_011

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is no multiple of num_attention_heads")

    @property
    def hidden(self) -> Axis:
        return "hidden", self.hidden_size


class Subsampling(Replicated):
    def __init__(self, c: PhiAudioConfig) -> None:
        channels = "kernel", c.nemo_conv_channels
        self.halvings = nnx.List([Depthwise(channels[1], 3, 2, bias=True) for _ in range(3)])
        self.mixes = nnx.List([Linear(channels, channels, bias=True) for _ in range(2)])
        self.out = Linear(("bins", channels[1] * MEL_BINS // TOKEN_FRAMES), c.hidden, bias=True)

    def __call__(self, mel: Array, start: Array, end: Array, step: LayerContext) -> Array:
        """The first token's frames only lead in. Those before `start` and from `end` on are zeros.

        It goes by stretches, as the first halving of a whole frame would take a gigabyte.
        """

        def stretch(first: Array) -> Array:
            frames = lax.dynamic_slice_in_dim(mel, first, _STRETCH + TOKEN_FRAMES)
            return self._tokens(frames, start - first, (end - first).clip(0, len(frames)), step)[1:]

        return jnp.vstack(lax.map(stretch, jnp.arange(0, len(mel) - TOKEN_FRAMES, _STRETCH)))

    def _tokens(self, mel: Array, start: Array, end: Array, step: LayerContext) -> Array:
        x = mel[..., None]
        for halving, mix in zip(self.halvings, [None, *self.mixes], strict=True):
            each = jnp.arange(len(x))[:, None, None]
            x = jnp.where((start <= each) & (each < end), x, 0)
            x, start, end = (
                halving(jnp.pad(x, [(1, 1), (1, 1), (0, 0)]), 2),
                start // 2,
                (end + 1) // 2,
            )
            if mix:
                each_bin = replace(step, count=end * x.shape[1])
                x = mix(x.reshape(-1, x.shape[2]), each_bin).reshape(x.shape)
            x = jax.nn.relu(x)
        x = self.out(x.swapaxes(1, 2).reshape(len(x), -1), replace(step, count=end))
        return jnp.where(jnp.arange(len(x))[:, None] < end, x, 0)


class FeedForward(Replicated):
    def __init__(self, c: PhiAudioConfig) -> None:
        self.layer_norm = LayerNorm(c.hidden, _EPSILON)
        self.gate_up_proj = Linear(c.hidden, ("mlp", 2 * c.intermediate_size), bias=True)
        self.down_proj = Linear(("mlp", c.intermediate_size), c.hidden, bias=True)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        up, gate = jnp.hsplit(self.gate_up_proj(self.layer_norm(x), step), 2)
        return x + self.down_proj(Gated(gate, up), step) / 2


class Attention(Replicated):
    def __init__(self, hidden: Axis) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(hidden, hidden, bias=True) for _ in range(4)
        )

    def __call__(self, x: Array, bias: Array, step: LayerContext) -> Array:
        is_real = jnp.arange(len(x)) < step.count
        projected = project(x, step, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (
            jnp.where(is_real[:, None], a, 0).reshape(len(x), len(bias), -1) for a in projected
        )
        scores = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") * q.shape[2] ** -0.5
        weights = jax.nn.softmax(scores + bias, where=is_real)
        mixed = jnp.einsum("hqk,khd->qhd", weights, v, precision="highest")
        return self.o_proj(mixed.reshape(x.shape), step)


class Convolution(Replicated):
    def __init__(self, c: PhiAudioConfig) -> None:
        channels = "kernel", c.hidden_size
        self.layer_norm = LayerNorm(c.hidden, _EPSILON)
        self.glu = Linear(channels, ("channels", 2 * c.hidden_size), bias=True)
        self.b1, self.b2 = declare(channels), declare(channels)
        self.dw_conv = Depthwise(c.hidden_size, c.kernel_size, 1, bias=True)
        self.pw_conv, self.ext_pw_conv_1d = (
            Linear(channels, channels, bias=True) for _ in range(2)
        )

    def __call__(self, x: Array, step: LayerContext) -> Array:
        up, gate = jnp.hsplit(self.glu(self.layer_norm(x), step), 2)
        gated = (up + self.b1.get_value()) * jax.nn.silu(gate + self.b2.get_value())
        mixed = jax.nn.silu(self.pw_conv(self.dw_conv.causally(gated), step))
        return x + self.ext_pw_conv_1d(mixed, step)


class Layer(nnx.Module):
    def __init__(self, c: PhiAudioConfig) -> None:
        self.feed_forward_in = FeedForward(c)
        self.layer_norm_att = LayerNorm(c.hidden, _EPSILON)
        self.self_attn, self.conv = Attention(c.hidden), Convolution(c)
        self.feed_forward_out = FeedForward(c)
        self.layer_norm = LayerNorm(c.hidden, _EPSILON)

    def __call__(self, x: Array, bias: Array, step: LayerContext) -> Array:
        x = self.feed_forward_in(x, step)
        x += self.self_attn(self.layer_norm_att(x), bias, step)
        return self.layer_norm(self.feed_forward_out(self.conv(x, step), step))


class Projection(Replicated):
    def __init__(self, c: PhiAudioConfig) -> None:
        out = "features", c.out_hidden_size
        self.up, self.down = Linear(c.hidden, out, bias=True), Linear(out, out, bias=True)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        return self.down(jax.nn.gelu(self.up(x, step), approximate=False), step)


class PhiAudio(Tower, Replicated):
    config: PhiAudioConfig
    most_tokens = MOST_TOKENS

    def __init__(self, config: PhiAudioConfig) -> None:
        self.config = c = config
        self.global_mean, self.global_invstd = (declare(("bins", MEL_BINS)) for _ in range(2))
        self.embed = Subsampling(c)
        self.bias_values = declare(("kernel", 2 * c.bias_max_distance * c.num_attention_heads))
        self.encoders = nnx.List([Layer(c) for _ in range(c.num_blocks)])
        self.alone, self.beside_pictures = Projection(c), Projection(c)

    def token_bytes(self, attention: int) -> int:
        c = self.config
        return 4 * max(MEL_BINS * c.nemo_conv_channels, 4 * 512 * c.num_attention_heads)

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return self.pack(np.zeros((0, MEL_BINS), np.float32), (0, 0, 0), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        """The sizes are how many of the mel frames belong to the token before the first, how many
        tokens attend to each other, and whether the prompt has images too."""
        lead, count, has_pictures = sizes
        start, mel = TOKEN_FRAMES - lead, padded(patches, TOKEN_FRAMES * (tokens + 1))
        numbers = np.array([start, start + len(patches), count, has_pictures], np.int32)
        return Packed((np.roll(mel, start, axis=0), numbers), np.arange(tokens))

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        c, (mel, (start, end, count, has_pictures)) = self.config, inputs
        mel = (mel - self.global_mean.get_value()) * self.global_invstd.get_value()
        x, step = self.embed(mel, start, end, step), replace(step, count=count)
        reach, each = c.bias_max_distance, jnp.arange(len(x))
        biases = jnp.asarray(self.bias_values.get_value()).reshape(2 * reach, -1).T
        bias = biases[:, (each - each[:, None]).clip(-reach, reach - 1) + reach]
        for layer in self.encoders:
            x = layer(x, bias, step)
        return jnp.where(has_pictures, self.beside_pictures(x, step), self.alone(x, step))[:, None]


def read_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    """Microsoft's own files have other names for some."""
    own = table(table(config, "audio_processor"), "config")
    older = own | {
        "hidden_size": own.get("attention_dim"),
        "num_attention_heads": own.get("attention_heads"),
        "intermediate_size": own.get("linear_units"),
        "nemo_conv_channels": table(own, "nemo_conv_settings").get("conv_channels"),
        "bias_max_distance": table(own, "relative_attention_bias_args").get("t5_bias_max_distance"),
    }
    width = {"out_hidden_size": config.get("hidden_size")}
    return processors["audio"] | older | table(config, "audio_config") | width


KIND: TowerKind = TowerKind(
    "phi4 audio",
    "audio",
    PhiAudioConfig,
    PhiAudio,
    read_config,
    r"model\.embed_tokens_extend\.audio_embed\.(encoder\.(encoder_embedding\.)?)?",
    Names(
        {
            **{f"embed.halvings.{n}": f"embed.conv.{at}" for n, at in enumerate([0, 2, 5])},
            **{f"embed.mixes.{n}": f"embed.conv.{at}" for n, at in enumerate([3, 6])},
            "bias_values": "relative_attention_bias_layer.bias_values.weight",
            "encoders.{}.conv.glu": "encoders.{}.conv.glu.ext_pw_conv_1d",
            **{f"encoders.{{}}.conv.b{n}": f"encoders.{{}}.conv.glu.b{n}" for n in (1, 2)},
            "encoders.{}.conv.dw_conv": "encoders.{}.conv.dw_sep_conv_1d.dw_conv",
            "encoders.{}.conv.pw_conv": "encoders.{}.conv.dw_sep_conv_1d.pw_conv",
            **{f"alone.{x}": f"{x}_proj_for_speech" for x in ("up", "down")},
            **{f"beside_pictures.{x}": f"{x}_proj_for_vision_speech" for x in ("up", "down")},
        }
    ),
    fixed=dict.fromkeys(["activation", "conv_activation", "conv_glu_type"], "swish")
    | {"nemo_activation": "relu", "chunk_size": -1, "bias_symmetric": False, "downsample_rate": 1}
    | {"time_reduction": TOKEN_FRAMES, "input_size": MEL_BINS, "sampling_rate": 16_000}
    | {"hop_length": 160, "win_length": 400, "n_fft": 512, "preemphasis": 0.97}
    | {"feature_size": MEL_BINS, "mel_min_frequency": 0, "mel_max_frequency": 7690}
    | {"audio_compression_rate": TOKEN_FRAMES, "audio_downsample_rate": 1, "audio_feat_stride": 1},
)
