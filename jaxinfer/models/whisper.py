"""Whisper: an encoder over a window of log-mel frames, with each norm before its branch."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta
from numpy.typing import NDArray

from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.layers.basic import ACTIVATIONS, Embedding, LayerNorm, Linear
from jaxinfer.layers.convolutions import neighbours
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.models.encoder_decoder import (
    EPSILON,
    Encoder,
    EncoderDecoder,
    EncoderDecoderConfig,
    block_names,
    blocks,
    common_fields,
)
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task
from jaxinfer.models.tower import table

TIMESTAMPS = 1501  # its last tokens, which say 0 to 30 s

# The only frames that are made, by the keys of transformers' feature extractor.
_FEATURES = {
    "sampling_rate": 16_000,
    "n_fft": 400,
    "hop_length": 160,
    "padding_value": 0,
    "padding_side": "right",
}
_OPTIONAL = (
    "language",
    "task",
    "forced_decoder_ids",
    "return_timestamps",
    "no_speech_threshold",
    "logprob_threshold",
    "median_filter_width",
)

Index = Annotated[int, Meta(ge=0)]


class WhisperConfig(EncoderDecoderConfig, frozen=True):
    num_mel_bins: Annotated[int, Meta(ge=1, le=512)]
    is_multilingual: bool
    alignment_heads: tuple[tuple[Index, Index], ...]  # each a layer and a head in it
    suppress_tokens: tuple[Index, ...]
    begin_suppress_tokens: tuple[Index, ...]
    max_initial_timestamp_index: Index
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: tuple[tuple[int, Index | None], ...] = ()  # the older way to say those two
    return_timestamps: bool = False
    no_speech_threshold: float = 0.6  # this and the next are OpenAI's
    logprob_threshold: float = -1.0
    median_filter_width: Annotated[int, Meta(ge=1, le=99)] = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        layers, heads = self.num_hidden_layers, self.num_attention_heads
        if any(layer >= layers or head >= heads for layer, head in self.alignment_heads):
            raise ValueError("alignment_heads names a head that the decoder lacks")
        if self.vocab_size <= TIMESTAMPS or self.max_source_positions >= TIMESTAMPS:
            raise ValueError("its vocabulary lacks a timestamp for each position")
        if not self.median_filter_width % 2:
            raise ValueError("median_filter_width must be odd")


class AudioEncoder(Encoder, Replicated):
    def __init__(self, c: WhisperConfig) -> None:
        self.conv1 = Linear(("kernel", 3 * c.num_mel_bins), c.hidden, bias=True)
        self.conv2 = Linear(("kernel", 3 * c.hidden_size), c.hidden, bias=True)
        self.embed_positions = Embedding(c.hidden, ("positions", c.max_source_positions))
        super().__init__(blocks(c, norms_first=True, causal=False))
        self.layer_norm = LayerNorm(c.hidden, EPSILON)

    def __call__(self, mel: Array, step: ForwardContext) -> Array:
        gelu = ACTIVATIONS["gelu"]
        x = gelu(self.conv1(neighbours(mel, 3), replace(step, count=2 * step.count)))
        x = gelu(self.conv2(neighbours(x, 3, stride=2), step))
        x = x + self.embed_positions.lookup(jnp.arange(len(x)), step)
        return self.layer_norm(self.through(x, step))


class Whisper(EncoderDecoder):
    def __init__(self, c: WhisperConfig) -> None:
        self.config, self.encoder = c, AudioEncoder(c)
        super().__init__(c, blocks(c, norms_first=True, causal=True))
        self.embed_positions = Embedding(c.hidden, ("positions", c.max_position_embeddings))
        self.norm = LayerNorm(c.hidden, EPSILON)

    def source_buckets(self, context: int, growth: int) -> tuple[int, ...]:
        if context < self.trained_context:
            raise ConfigError(f"engine.max_context must be {self.trained_context} for this Whisper")
        return (self.longest_source,)

    def empty_source(self, tokens: int) -> NDArray[Any]:
        return np.zeros((2 * tokens, self.config.num_mel_bins), np.float32)

    def encode(self, values: Array, step: ForwardContext) -> Array:
        assert isinstance(self.encoder, AudioEncoder)
        return self.encoder(values, step)

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        return self.through(x + self.embed_positions.lookup(positions[0], step), step)

    def normed(self, hidden: Array, step: ForwardContext) -> Array:
        return self.norm(hidden)

    def alignment_attention(self, indices: Array, count: Array, step: ForwardContext) -> Array:
        """[indices, alignment heads, source]"""
        weights = {}
        for layer in sorted({layer for layer, _ in self.config.alignment_heads}):
            cross = self.layers[layer].encoder_attn
            own = step.cross_attention_weights(cross.cache, indices, count, cross.scale)
            weights[layer] = step.ranks.all_gather(own)
        return jnp.stack([weights[n][:, head] for n, head in self.config.alignment_heads], axis=1)

    def after_mask(self, logits: Array) -> Array:
        """If the timestamps together are likelier than any other token, one of them is next."""
        text, times = logits[:, :-TIMESTAMPS], logits[:, -TIMESTAMPS:]
        is_due = jax.nn.logsumexp(times, axis=1) > text.max(axis=1)
        return jnp.hstack([jnp.where(is_due[:, None], -jnp.inf, text), times])


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    """Without alignment heads, those of the later half of the decoder serve, as for OpenAI."""
    said = config | {k: v for k, v in config.get("generation", {}).items() if v is not None}
    processor = table(config, "processor")
    for key, value in (processor | table(processor, "feature_extractor")).items():
        if value is not None and value != _FEATURES.get(key, value):
            raise ModelError(f"Whisper is not supported with {key} {value!r:.200} in its processor")
    stated = {key: said[key] for key in _OPTIONAL if said.get(key) is not None}
    layers, heads = min(config["decoder_layers"], 1024), min(config["decoder_attention_heads"], 64)
    later = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    return (
        common_fields(config)
        | stated
        | {
            "max_position_embeddings": config.get("max_target_positions", 448),
            "max_source_positions": config.get("max_source_positions", 1500),
            "num_mel_bins": config.get("num_mel_bins", 80),
            "is_multilingual": said.get("is_multilingual", config["vocab_size"] != 51864),
            "alignment_heads": said.get("alignment_heads") or later,
            "suppress_tokens": said.get("suppress_tokens") or (),
            "begin_suppress_tokens": said.get("begin_suppress_tokens") or (),
            "max_initial_timestamp_index": said.get("max_initial_timestamp_index", 50),
        }
    )


NAMES = Names(
    block_names()
    | {
        "embed_tokens": "model.decoder.embed_tokens",
        "embed_positions": "model.decoder.embed_positions",
        "norm": "model.decoder.layer_norm",
        "lm_head": "proj_out",
    },
    prefix="model.",
    zeros=("k_proj.bias",),
)

FAMILY: Family = Family(
    "whisper", WhisperConfig, Whisper, read_config, NAMES, task=Task.SPEECH_SEQ2SEQ
)
