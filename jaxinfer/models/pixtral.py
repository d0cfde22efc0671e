"""Pixtral, the vision tower of Mistral 3. It takes pictures of any size, with RoPE on two axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Struct
from numpy.typing import NDArray

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import ACTIVATIONS, GatedMLP, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import ForwardContext, LayerContext
from jaxinfer.layers.rope import Angles, Factor, Plain
from jaxinfer.layers.sharding import Replicated
from jaxinfer.models.names import Names
from jaxinfer.models.processors import BICUBIC, CLIP, Colour, Spread, colours, normalized, stated
from jaxinfer.models.tower import (
    Fields,
    Packed,
    Size,
    Small,
    Tower,
    TowerKind,
    packed_by_token,
    table,
)

_EPSILON = 1e-5


class PixtralConfig(Struct, frozen=True):
    """The defaults are those of transformers."""

    kind: Literal["pixtral"]
    out_hidden_size: Size
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Small = 24
    num_attention_heads: Small = 16
    hidden_act: Literal["silu", "gelu"] = "gelu"
    rope_theta: Factor = 10_000.0
    patch_size: Small = 16
    spatial_merge_size: Small = 2
    longest_edge: Size = 1024
    multimodal_projector_bias: bool = False
    projector_epsilon: Factor = 1e-5
    image_mean: Colour = CLIP["image_mean"]
    image_std: Spread = CLIP["image_std"]

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("the size of a head must be a multiple of 4")

    @property
    def kv(self) -> PagedKV:
        heads = self.num_attention_heads
        return PagedKV(0, heads, self.hidden_size // heads, causal=False)


class Layer(nnx.Module):
    def __init__(self, c: PixtralConfig) -> None:
        hidden, biases = ("hidden", c.hidden_size), {"qkv_bias": False, "output_bias": False}
        self.attention_norm, self.ffn_norm = RMSNorm(hidden, _EPSILON), RMSNorm(hidden, _EPSILON)
        self.attention = Attention(hidden, c.kv.kv_heads, c.kv, qk_norm_epsilon=None, **biases)
        self.feed_forward, self.is_gelu = (
            GatedMLP(hidden, ("mlp", c.intermediate_size)),
            c.hidden_act == "gelu",
        )

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        x += step.ranks.all_reduce(self.attention(self.attention_norm.of(x), angles, step))
        gate, up = (mlp := self.feed_forward).project(self.ffn_norm.of(x), step)
        gated = step.ops.gelu(gate, up, step.count) if self.is_gelu else mlp.gating(gate, up)
        return x + step.ranks.all_reduce(mlp.down_proj(gated, step))


class Pixtral(Tower, Replicated):
    config: PixtralConfig
    shrinks = True

    def __init__(self, config: PixtralConfig) -> None:
        self.config = c = config
        self.most_tokens = (-(-c.longest_edge // (c.patch_size * c.spatial_merge_size))) ** 2
        self.patches, hidden = c.spatial_merge_size**2, ("hidden", c.hidden_size)
        out, bias = ("features", c.out_hidden_size), c.multimodal_projector_bias
        self.patch_conv = Linear(("kernel", 3 * c.patch_size**2), hidden)
        self.ln_pre = RMSNorm(hidden, _EPSILON)
        self.layers = nnx.List([Layer(c) for _ in range(c.num_hidden_layers)])
        self.norm = RMSNorm(hidden, c.projector_epsilon)
        self.merger = Linear(("features", self.patches * c.hidden_size), hidden)
        self.linear_1, self.linear_2 = Linear(hidden, out, bias=bias), Linear(out, out, bias=bias)

    @property
    def kv(self) -> PagedKV:
        return self.layers[0].attention.cache

    def token_bytes(self, attention: int) -> int:
        c = self.config
        return 4 * self.patches * (4 * c.hidden_size + max(attention, 3 * c.intermediate_size))

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return self.pack(np.zeros((0, self.patch_conv.inputs[1]), np.uint8), (0, 0), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        return packed_by_token(patches, sizes, self.config.spatial_merge_size, tokens)

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        c, (patches, places, count) = self.config, inputs
        step = EncoderContext.over(len(patches), replace(step, count=count), layout)
        mean, spread = (np.repeat(x, c.patch_size**2) for x in (c.image_mean, c.image_std))
        x = self.ln_pre(self.patch_conv(normalized(patches, mean, spread), step), step)
        columns, rows = (
            Plain(rope_theta=c.rope_theta).angles(at, c.kv.head_dim) for at in places.T
        )
        angles = Angles(
            *(jnp.hstack([a[:, ::2], b[:, 1::2]]) for a, b in zip(rows, columns, strict=True))
        )
        for layer in self.layers:
            x = layer(x, angles, step)
        x = self.norm(x, step).reshape(-1, self.patches, c.hidden_size).mT
        pooled = replace(step, count=count // self.patches)
        x = self.linear_1(self.merger(x.reshape(len(x), -1), pooled), pooled)
        return self.linear_2(ACTIVATIONS["gelu"](x), pooled)[:, None]


def read_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    own, text, image = (
        table(config, "vision_config"),
        table(config, "text_config"),
        processors["image"],
    )
    edge = table(image, "size").get("longest_edge") or own.get("image_size")
    return (
        config
        | stated(image, "do_resize", "resample")
        | colours(image, CLIP)
        | own
        | {
            "rope_theta": (own | table(own, "rope_parameters")).get("rope_theta"),
            "out_hidden_size": text.get("hidden_size"),
            "projector_epsilon": text.get(
                "rms_norm_eps", 1e-5 if text.get("model_type") == "ministral3" else 1e-6
            ),
            "longest_edge": edge,
        }
    )


KIND: TowerKind = TowerKind(
    "pixtral",
    "vision",
    PixtralConfig,
    Pixtral,
    read_config,
    r"(model\.)?(vision_tower\.(transformer\.)?|multi_modal_projector\.)",
    Names({"merger": "patch_merger.merging_layer"}),
    fixed={
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "do_resize": True,
        **BICUBIC,
    },
)
