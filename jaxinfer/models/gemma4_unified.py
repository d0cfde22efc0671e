"""Gemma 4 with no encoders: squares of pixels and runs of samples go straight to its layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from jax import Array
from msgspec import Struct
from numpy.typing import NDArray

from jaxinfer.layers.basic import Embedding, LayerNorm, Linear, unit_rms
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.rope import Factor
from jaxinfer.layers.sharding import Replicated
from jaxinfer.models import gemma4, gemma4_audio, gemma4_vision
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.processors import UNCHANGED, Colour, Spread, normalized
from jaxinfer.models.tower import (
    Fields,
    Packed,
    Size,
    Small,
    Token,
    Tower,
    TowerKind,
    packed_by_token,
    padded,
    table,
)


class PixelsConfig(Struct, frozen=True):
    """The defaults are those of transformers, as are the next one's."""

    kind: Literal["gemma4 pixels"]
    out_hidden_size: Size
    patch_size: Small = 16
    pooling_kernel_size: Small = 3
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120
    rms_norm_eps: Factor = 1e-6
    max_soft_tokens: Size = 280
    image_mean: Colour = UNCHANGED["image_mean"]
    image_std: Spread = UNCHANGED["image_std"]
    boi_token_id: Token = 255_999
    image_token_id: Token = 258_880
    eoi_token_id: Token = 258_882
    use_bidirectional_attention: Literal["vision"] | None = None

    def __post_init__(self) -> None:
        if self.max_soft_tokens > self.mm_posemb_size:
            raise ValueError("mm_posemb_size is too small for max_soft_tokens")


class SamplesConfig(Struct, frozen=True):
    kind: Literal["gemma4 samples"]
    out_hidden_size: Size
    audio_embed_dim: Size = 640
    rms_norm_eps: Factor = 1e-6
    boa_token_id: Token = 256_000
    audio_token_id: Token = 258_881
    eoa_token_index: Token = 258_883


class Pixels(Tower, Replicated):
    config: PixelsConfig
    shrinks = True

    def __init__(self, config: PixelsConfig) -> None:
        self.config = c = config
        self.most_tokens = self.least_tokens = c.max_soft_tokens
        self.is_seen_whole = bool(c.use_bidirectional_attention)
        pixels = "pixels", 3 * (c.patch_size * c.pooling_kernel_size) ** 2
        hidden = "hidden", c.mm_embed_dim
        self.patch_ln1, self.patch_dense = (
            LayerNorm(pixels, 1e-5),
            Linear(pixels, hidden, bias=True),
        )
        self.patch_ln2, self.pos_norm = LayerNorm(hidden, 1e-5), LayerNorm(hidden, 1e-5)
        self.positions = Embedding(
            hidden, ("positions", 2 * c.mm_posemb_size)
        )  # the axes take turns
        self.embedding_projection = Linear(hidden, ("features", c.out_hidden_size))

    def token_bytes(self, attention: int) -> int:
        return 12 * (self.patch_dense.inputs[1] + self.config.mm_embed_dim)

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return self.pack(
            np.zeros((0, 3 * self.config.patch_size**2), np.uint8), (0, 0), tokens
        ).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        """It is given the patches of Gemma 4's tower, and joins those of each token."""
        side, pooled = self.config.patch_size, self.config.pooling_kernel_size
        squares = patches.reshape(-1, pooled, pooled, side, 3 * side).swapaxes(2, 3)
        return packed_by_token(squares.reshape(-1, self.patch_dense.inputs[1]), sizes, 1, tokens)

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        c, (squares, places, count) = self.config, inputs
        step = replace(step, count=count)
        mean, spread = (np.resize(x, squares.shape[1]) for x in (c.image_mean, c.image_std))
        x = self.patch_ln2(
            self.patch_dense(self.patch_ln1(normalized(squares, mean, spread)), step)
        )
        x += sum(self.positions.lookup(2 * at + axis, step) for axis, at in enumerate(places.T))
        return self.embedding_projection(unit_rms(self.pos_norm(x), c.rms_norm_eps), step)[:, None]


class Samples(Tower, Replicated):
    config: SamplesConfig
    most_tokens = least_tokens = gemma4_audio.MOST_TOKENS

    def __init__(self, config: SamplesConfig) -> None:
        self.config = c = config
        self.embedding_projection = Linear(
            ("features", c.audio_embed_dim), ("features", c.out_hidden_size)
        )

    def token_bytes(self, attention: int) -> int:
        return 12 * self.config.audio_embed_dim

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return self.pack(np.zeros((0, self.config.audio_embed_dim), np.float32), (), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        return Packed(
            (padded(patches, tokens), np.array(len(patches), np.int32)), np.arange(tokens)
        )

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        runs, count = inputs
        x = unit_rms(runs, self.config.rms_norm_eps)
        return self.embedding_projection(x, replace(step, count=count))[:, None]


_USUAL = {"sliding_window": 1024, "use_bidirectional_attention": "vision"}
_USUAL |= {"max_position_embeddings": 262_144}


def _read_pixels_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    text = _USUAL | table(config, "text_config")
    return gemma4_vision.read_config(config | {"text_config": text}, processors)


FAMILY: Family = replace(
    gemma4.FAMILY,
    name="gemma4_unified",
    read_config=lambda config: gemma4.read_config(
        _USUAL | config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    ),
    aliases=("gemma4_unified_text",),
    tower="gemma4 pixels",
    audio_tower="gemma4 samples",
)
PIXELS: TowerKind = TowerKind(
    "gemma4 pixels",
    "vision",
    PixelsConfig,
    Pixels,
    _read_pixels_config,
    r"(model\.)?(vision_embedder\.|embed_vision\.(multimodal_embedder\.)?)",
    Names({"positions.weight": "pos_embedding"}),
    fixed=gemma4_vision.KIND.fixed,
)
SAMPLES: TowerKind = TowerKind(
    "gemma4 samples",
    "audio",
    SamplesConfig,
    Samples,
    gemma4_audio.read_config,
    r"(model\.)?embed_audio\.",
    Names({}),
    fixed={"sampling_rate": 16_000, "padding_value": 0},
)
