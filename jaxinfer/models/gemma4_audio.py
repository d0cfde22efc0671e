"""Gemma 4's audio tower: a conformer that looks only backwards, with a token for every 40 ms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.layers.basic import Linear, RMSNorm, unit_rms
from jaxinfer.layers.clipped import ClippedLinear
from jaxinfer.layers.convolutions import Depthwise
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.rope import Factor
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

MOST_TOKENS = 750  # it was trained on 30 s


class GemmaAudioConfig(Struct, frozen=True):
    """The defaults are those of transformers."""

    kind: Literal["gemma4 audio"]
    out_hidden_size: Size
    hidden_size: Annotated[int, Meta(ge=4, le=2**16, multiple_of=2)] = 1024
    num_hidden_layers: Small = 12
    num_attention_heads: Small = 8
    subsampling_conv_channels: tuple[Annotated[int, Meta(ge=4, le=256, multiple_of=4)], Size] = (
        128,
        32,
    )
    conv_kernel_size: Small = 5
    residual_weight: float = 0.5
    attention_chunk_size: Small = 12
    attention_context_left: Small = 13
    attention_logit_cap: Factor = 50.0
    use_clipped_linears: bool = True
    rms_norm_eps: Factor = 1e-6
    gradient_clipping: Factor = 1e10
    output_proj_dims: Size = 1536
    boa_token_id: Token = 256_000
    audio_token_id: Token = 258_881
    eoa_token_index: Token = 258_883

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is no multiple of num_attention_heads")
        if self.attention_context_left != self.attention_chunk_size + 1:
            raise ValueError("attention_context_left must be attention_chunk_size + 1")

    @property
    def mel_bins(self) -> int:
        return self.subsampling_conv_channels[0]


class Norm(RMSNorm):
    def __init__(self, c: GemmaAudioConfig, epsilon: float = 1e-6) -> None:
        super().__init__(("hidden", c.hidden_size), epsilon)
        self.limit = c.gradient_clipping

    def of_clipped(self, x: Array, step: LayerContext) -> Array:
        return self(x.clip(-self.limit, self.limit), step)


class SubsamplingConv(Replicated):
    """A convolution over time and frequency with a stride of 2, a norm and a ReLU."""

    def __init__(self, inputs: int, outputs: int, epsilon: float) -> None:
        self.conv = Linear(("kernel", 9 * inputs), ("channels", outputs))
        self.scale, self.epsilon = declare(("channels", outputs)), epsilon

    def __call__(self, x: Array, frames: Array, step: LayerContext) -> Array:
        """Of [frames, bins, channels]. Only so many frames are real."""
        length, bins, _ = x.shape
        x = jnp.where(jnp.arange(length)[:, None, None] < frames, x, 0)
        x = jnp.pad(x, [(1, 0), (1, 0), (0, 0)])
        taps = [x[i : i + length : 2, j : j + bins : 2] for i, j in np.ndindex(3, 3)]
        around = jnp.stack(taps, axis=-1).reshape(length * bins // 4, -1)
        x = self.conv(around, replace(step, count=(frames + 1) // 2 * (bins // 2)))
        x = unit_rms(x - x.mean(axis=1, keepdims=True), self.epsilon) * self.scale.get_value()
        return jax.nn.relu(x).reshape(length // 2, bins // 2, -1)


class FeedForward(nnx.Module):
    def __init__(self, c: GemmaAudioConfig) -> None:
        self.pre_layer_norm, self.post_layer_norm, self.share = Norm(c), Norm(c), c.residual_weight
        self.ffw_layer_1 = ClippedLinear(c.hidden_size, 4 * c.hidden_size, c.use_clipped_linears)
        self.ffw_layer_2 = ClippedLinear(4 * c.hidden_size, c.hidden_size, c.use_clipped_linears)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        inner = jax.nn.silu(self.ffw_layer_1(self.pre_layer_norm.of_clipped(x, step), step))
        return x + self.share * self.post_layer_norm.of_clipped(self.ffw_layer_2(inner, step), step)


class Attention(Replicated):
    """To the last few tokens, with a key added for each distance."""

    def __init__(self, c: GemmaAudioConfig) -> None:
        self.config, size = c, c.hidden_size
        square = partial(ClippedLinear, size, size, c.use_clipped_linears)
        self.q_proj, self.k_proj = square(), square()
        self.relative_k_proj = Linear(("hidden", size), ("hidden", size))
        self.v_proj, self.post = square(), square()
        self.per_dim_scale = declare(("head_dim", size // c.num_attention_heads))

    def __call__(self, x: Array, step: LayerContext) -> Array:
        c, reach = self.config, self.config.attention_chunk_size
        maps = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(x, step).reshape(len(x), c.num_attention_heads, -1) for each in maps)
        q *= jax.nn.softplus(jnp.asarray(self.per_dim_scale.get_value()))
        q *= q.shape[2] ** -0.5 / math.log(2)
        angles = np.arange(reach)[:, None] * np.geomspace(1, 1e-4, c.hidden_size // 2)
        waves = jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]), jnp.float32)
        offsets = self.relative_k_proj(waves, replace(step, count=jnp.int32(reach)))
        earlier = jnp.arange(len(x))[:, None] - jnp.arange(reach)
        keys = k[earlier.clip(0)] * math.log2(1 + math.e) + offsets.reshape(reach, *q.shape[1:])
        scores = jnp.tanh((q[:, None] * keys).sum(axis=3) / c.attention_logit_cap)
        weights = jax.nn.softmax(scores * c.attention_logit_cap, 1, where=earlier[..., None] >= 0)
        mixed = (weights[..., None] * v[earlier.clip(0)]).sum(axis=1)
        return self.post(mixed.reshape(x.shape), step)


class Convolution(nnx.Module):
    def __init__(self, c: GemmaAudioConfig) -> None:
        self.pre_layer_norm = Norm(c, c.rms_norm_eps)
        self.linear_start = ClippedLinear(c.hidden_size, 2 * c.hidden_size, c.use_clipped_linears)
        self.depthwise_conv1d = Depthwise(c.hidden_size, c.conv_kernel_size, 1, bias=False)
        self.conv_norm = Norm(c, c.rms_norm_eps)
        self.linear_end = ClippedLinear(c.hidden_size, c.hidden_size, c.use_clipped_linears)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        gated = jax.nn.glu(self.linear_start(self.pre_layer_norm(x, step), step))
        mixed = self.conv_norm.of_clipped(self.depthwise_conv1d.causally(gated), step)
        return x + self.linear_end(jax.nn.silu(mixed), step)


class Layer(nnx.Module):
    def __init__(self, c: GemmaAudioConfig) -> None:
        self.feed_forward1 = FeedForward(c)
        self.norm_pre_attn, self.self_attn, self.norm_post_attn = Norm(c), Attention(c), Norm(c)
        self.lconv1d, self.feed_forward2, self.norm_out = Convolution(c), FeedForward(c), Norm(c)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        x = self.feed_forward1(x, step)
        mixed = self.self_attn(self.norm_pre_attn.of_clipped(x, step), step)
        x = self.lconv1d(x + self.norm_post_attn.of_clipped(mixed, step), step)
        return self.norm_out.of_clipped(self.feed_forward2(x, step), step)


class GemmaAudio(Tower, Replicated):
    config: GemmaAudioConfig
    most_tokens = MOST_TOKENS

    def __init__(self, config: GemmaAudioConfig) -> None:
        self.config = c = config
        (first, second), hidden = c.subsampling_conv_channels, ("hidden", c.hidden_size)
        self.layer0 = SubsamplingConv(1, first, c.rms_norm_eps)
        self.layer1 = SubsamplingConv(first, second, c.rms_norm_eps)
        self.input_proj_linear = Linear(("bins", c.mel_bins // 4 * second), hidden)
        self.layers = nnx.List([Layer(c) for _ in range(c.num_hidden_layers)])
        projected = "features", c.output_proj_dims
        self.output_proj = Linear(hidden, projected, bias=True)
        self.embedding_projection = Linear(projected, ("hidden", c.out_hidden_size))

    def token_bytes(self, attention: int) -> int:
        c = self.config
        return 4 * max(6 * c.mel_bins**2, (2 * c.attention_chunk_size + 8) * c.hidden_size)

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return self.pack(np.zeros((0, self.config.mel_bins), np.float32), (), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        inputs = padded(patches, 4 * tokens), np.array(len(patches), np.int32)
        return Packed(inputs, np.arange(tokens))

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        mel, frames = inputs
        x = self.layer1(self.layer0(mel[..., None], frames, step), (frames + 1) // 2, step)
        step = replace(step, count=(frames + 3) // 4)
        x = self.input_proj_linear(x.reshape(len(x), -1), step)
        for layer in self.layers:
            x = layer(x, step)
        x = unit_rms(self.output_proj(x, step), self.config.rms_norm_eps)
        return self.embedding_projection(x, step)[:, None]


def read_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    width = {"out_hidden_size": table(config, "text_config").get("hidden_size")}
    return config | processors["audio"] | table(config, "audio_config") | width


KIND: TowerKind = TowerKind(
    "gemma4 audio",
    "audio",
    GemmaAudioConfig,
    GemmaAudio,
    read_config,
    r"(model\.)?(audio_tower\.(subsample_conv_projection\.)?|embed_audio\.)",
    Names({f"layer{n}.scale": f"layer{n}.norm.weight" for n in (0, 1)}),
    fixed={"hidden_act": "silu", "attention_context_right": 0, "sampling_rate": 16_000}
    | {"frame_length": 320, "hop_length": 160, "fft_length": 512, "mel_floor": 1e-3}
    | {"frame_length_ms": 20, "hop_length_ms": 10, "fft_overdrive": False, "padding_side": "right"}
    | {"min_frequency": 0, "max_frequency": 8000, "preemphasis": 0, "input_scale_factor": 1}
    | {"per_bin_mean": None, "per_bin_stddev": None, "attention_invalid_logits_value": -1e9},
)
