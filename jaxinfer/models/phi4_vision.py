"""Phi-4-multimodal's vision tower: SigLIP on one square crop, whose patches it pools in fours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.layers.basic import Embedding, Linear
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.vision_block import Block
from jaxinfer.layers.weights import declare
from jaxinfer.models.names import Names
from jaxinfer.models.processors import BICUBIC, HALVES, Colour, Spread, colours, stated
from jaxinfer.models.tower import (
    Fields,
    Packed,
    Size,
    Small,
    Token,
    Tower,
    TowerKind,
    table,
)


class PhiVisionConfig(Struct, frozen=True):
    """The defaults are those of transformers."""

    kind: Literal["phi4 vision"]
    out_hidden_size: Size
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Small = 27
    num_attention_heads: Small = 16
    image_size: Annotated[int, Meta(ge=2, le=2048)] = 448
    patch_size: Small = 14
    feature_layer: int = -2
    dynamic_hd: Small = 36  # the most crops
    image_token_id: Token = 200_010
    image_mean: Colour = HALVES["image_mean"]
    image_std: Spread = HALVES["image_std"]
    crop_size: int | None = None
    size: int | None = None  # of the processor's crops

    def __post_init__(self) -> None:
        if self.crop_size not in (None, self.image_size):
            raise ValueError("crop_size differs from image_size")
        if self.size not in (None, self.image_size):
            raise ValueError("the processor's size differs from image_size")
        if self.image_size % (2 * self.patch_size) or self.hidden_size % self.num_attention_heads:
            raise ValueError("its patches or heads do not divide it evenly")
        if not 0 < self.depth <= self.num_hidden_layers:
            raise ValueError("feature_layer names no layer")

    @property
    def depth(self) -> int:
        """The layers after these play no part."""
        return self.feature_layer + (self.num_hidden_layers + 1) * (self.feature_layer < 0)

    @property
    def side(self) -> int:
        """Of a crop, in patches."""
        return self.image_size // self.patch_size


class PhiVision(Tower, Replicated):
    """After a crop's tokens come two more: the end of a row, and the end of all crops."""

    config: PhiVisionConfig

    def __init__(self, config: PhiVisionConfig) -> None:
        self.config = c = config
        self.most_tokens = self.least_tokens = c.side**2 // 4 + 2
        hidden, out = ("hidden", c.hidden_size), ("features", c.out_hidden_size)
        kv = PagedKV(0, c.num_attention_heads, c.hidden_size // c.num_attention_heads, causal=False)
        self.patch_embedding = Linear(("kernel", 3 * c.patch_size**2), hidden, bias=True)
        self.position_embedding = Embedding(hidden, ("positions", c.side**2))
        inner = "mlp", c.intermediate_size
        self.layers = nnx.List([Block(hidden, inner, kv, is_gated=False) for _ in range(c.depth)])
        self.sub_img_feature_extensor, self.global_img_feature_extensor = (
            declare(("kernel", c.hidden_size)) for _ in range(2)
        )
        self.img_projection_up = Linear(hidden, out, bias=True)
        self.img_projection_down = Linear(out, out, bias=True)

    @property
    def kv(self) -> PagedKV:
        return self.layers[0].attn.cache

    def token_bytes(self, attention: int) -> int:
        c = self.config
        return 16 * (4 * c.hidden_size + max(attention, 3 * c.intermediate_size))

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        patches = np.zeros((self.config.side**2, self.patch_embedding.inputs[1]), np.float32)
        return self.pack(patches, (1, 1), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        """The image fills so many rows and columns of the patches. Those are put first, as only
        they are attended to, and the table of positions is stretched over them."""
        side, each = self.config.side, np.arange(self.config.side, dtype=np.float32)
        edges, (rows, columns) = each[1:] / np.float32(side), sizes
        down, across = (edges.searchsorted(each * np.float32(1 / n), "right") for n in sizes)
        is_real = ((each[:, None] < rows) & (each < columns)).ravel()
        positions = (down[:, None] * side + across).ravel() * is_real
        order = np.argsort(~is_real, kind="stable")
        numbers = positions[order], np.argsort(order), np.array(rows * columns)
        return Packed([patches[order], *(x.astype(np.int32) for x in numbers)], np.arange(tokens))

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        (patches, positions, order, real), half = inputs, self.config.side // 2
        step = EncoderContext.over(
            len(patches), replace(step, count=jnp.int32(len(patches))), layout
        )
        x = self.patch_embedding(patches, step) + self.position_embedding.lookup(positions, step)
        for layer in self.layers:
            x = layer(x, None, replace(step, keys=real))
        pooled = x[order].reshape(half, 2, half, 2, -1).mean(axis=(1, 3)).reshape(half**2, -1)
        ends = self.sub_img_feature_extensor, self.global_img_feature_extensor
        x = jnp.vstack([pooled, *(jnp.asarray(end.get_value()) for end in ends)])
        step = replace(step, count=jnp.int32(len(x)))
        x = jax.nn.gelu(self.img_projection_up(x, step), approximate=False)
        return self.img_projection_down(x, step)[:, None]


def read_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    image = processors["image"]
    return (
        stated(image, "dynamic_hd", "resample")
        | {"size": _side(image.get("size"))}
        | colours(image, HALVES)
        | table(config, "vision_config")
        | {"out_hidden_size": config.get("hidden_size")}
    )


def _side(size: Any) -> Any:
    """Of a square, in any of the forms that transformers takes."""
    match size:
        case {"height": height, "width": width} | [height, width] if height == width:
            return height
    return size


def spare(c: PhiVisionConfig) -> str:
    later = "|".join(map(str, range(c.depth, c.num_hidden_layers)))
    return rf"^(head|post_layernorm|layers\.({later}))\."


KIND: TowerKind = TowerKind(
    "phi4 vision",
    "vision",
    PhiVisionConfig,
    PhiVision,
    read_config,
    r"model\.embed_tokens_extend\.image_embed\.(img_processor\.(embeddings\.|encoder\.)?)?",
    Names(
        {
            **{f"layers.{{}}.norm{n}": f"layers.{{}}.layer_norm{n}" for n in (1, 2)},
            **{f"layers.{{}}.attn.{x}_proj": f"layers.{{}}.self_attn.{x}_proj" for x in "qkv"},
            "layers.{}.attn.o_proj": "layers.{}.self_attn.out_proj",
            "layers.{}.mlp.up_proj": "layers.{}.mlp.fc1",
            "layers.{}.mlp.down_proj": "layers.{}.mlp.fc2",
        }
    ),
    fixed={"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6} | BICUBIC,
    spare=spare,
)
