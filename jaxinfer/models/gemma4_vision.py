"""Gemma 4's vision tower. A token is the mean of a square of patches."""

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

from jaxinfer.layers.basic import Embedding, Linear, RMSNorm, unit_rms
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.clipped import ClippedLinear
from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import ForwardContext, LayerContext
from jaxinfer.layers.rope import Angles, Factor, Plain
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare
from jaxinfer.models.names import Names
from jaxinfer.models.processors import (
    BICUBIC,
    UNCHANGED,
    Colour,
    Spread,
    colours,
    normalized,
    stated,
)
from jaxinfer.models.tower import (
    Fields,
    Packed,
    Size,
    Small,
    Token,
    Tower,
    TowerKind,
    packed_by_token,
    table,
)


class GemmaVisionConfig(Struct, frozen=True):
    """The defaults are those of transformers."""

    kind: Literal["gemma4 vision"]
    out_hidden_size: Size
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Small = 16
    num_attention_heads: Small = 12
    num_key_value_heads: Small = 12
    head_dim: Annotated[int, Meta(ge=4, le=256, multiple_of=4)] = 64
    rms_norm_eps: Factor = 1e-6
    rope_theta: Factor = 100.0
    patch_size: Small = 16
    pooling_kernel_size: Small = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False
    max_soft_tokens: Size = 280
    image_mean: Colour = UNCHANGED["image_mean"]
    image_std: Spread = UNCHANGED["image_std"]
    boi_token_id: Token = 255_999
    image_token_id: Token = 258_880
    eoi_token_id: Token = 258_882
    use_bidirectional_attention: Literal["vision"] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        if self.max_soft_tokens * self.pooling_kernel_size > self.position_embedding_size:
            raise ValueError("position_embedding_size is too small for max_soft_tokens")

    @property
    def kv(self) -> PagedKV:
        return PagedKV(0, self.num_key_value_heads, self.head_dim, causal=False)


class Attention(nnx.Module):
    def __init__(self, c: GemmaVisionConfig) -> None:
        self.kv, hidden, clips = c.kv, c.hidden_size, c.use_clipped_linears
        queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            ClippedLinear(hidden, size, clips) for size in (queries, keys, keys)
        )
        self.q_norm, self.k_norm = (RMSNorm(("head_dim", c.head_dim), c.rms_norm_eps) for _ in "qk")
        self.o_proj = ClippedLinear(queries, hidden, clips)

    def __call__(self, x: Array, angles: Sequence[Angles], step: ForwardContext) -> Array:
        """Each half of a head turns by one axis."""
        maps = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(x, step).reshape(len(x), -1, self.kv.head_dim) for each in maps)
        halves = (jnp.split(a, 2, axis=2) for a in (self.q_norm(q, step), self.k_norm(k, step)))
        pairs = zip(angles, *halves, strict=True)
        turned = (step.ops.rotate(both, by.cos, by.sin, step.count) for by, *both in pairs)
        q, k = (jnp.concatenate(parts, axis=2) for parts in zip(*turned, strict=True))
        mixed = step.attend(self.kv, q, k, unit_rms(v, self.q_norm.epsilon), 1.0)
        return self.o_proj(step.ops.evaluate(mixed, step.count), step)


class MLP(nnx.Module):
    def __init__(self, hidden: int, inner: int, clips: bool) -> None:
        self.gate_proj, self.up_proj = (
            ClippedLinear(hidden, inner, clips),
            ClippedLinear(hidden, inner, clips),
        )
        self.down_proj = ClippedLinear(inner, hidden, clips)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        return self.down_proj(jax.nn.gelu(self.gate_proj(x, step)) * self.up_proj(x, step), step)


class Layer(nnx.Module):
    def __init__(self, c: GemmaVisionConfig) -> None:
        norm = partial(RMSNorm, ("hidden", c.hidden_size), c.rms_norm_eps)
        self.input_layernorm, self.self_attn = norm(), Attention(c)
        self.post_attention_layernorm, self.pre_feedforward_layernorm = norm(), norm()
        self.mlp = MLP(c.hidden_size, c.intermediate_size, c.use_clipped_linears)
        self.post_feedforward_layernorm = norm()

    def __call__(self, x: Array, angles: Sequence[Angles], step: ForwardContext) -> Array:
        mixed = self.self_attn(self.input_layernorm(x, step), angles, step)
        x += self.post_attention_layernorm(mixed, step)
        changed = self.mlp(self.pre_feedforward_layernorm(x, step), step)
        return x + self.post_feedforward_layernorm(changed, step)


class GemmaVision(Tower, Replicated):
    config: GemmaVisionConfig
    shrinks = True

    def __init__(self, config: GemmaVisionConfig) -> None:
        self.config = c = config
        self.most_tokens = self.least_tokens = c.max_soft_tokens
        self.is_seen_whole = bool(c.use_bidirectional_attention)
        self.patches, hidden = c.pooling_kernel_size**2, ("hidden", c.hidden_size)
        self.input_proj = Linear(("pixels", 3 * c.patch_size**2), hidden)
        self.positions = Embedding(hidden, ("positions", 2 * c.position_embedding_size))
        self.layers = nnx.List([Layer(c) for _ in range(c.num_hidden_layers)])
        if c.standardize:
            self.std_bias, self.std_scale = declare(hidden), declare(hidden)
        self.embedding_projection = Linear(hidden, ("features", c.out_hidden_size))

    @property
    def kv(self) -> PagedKV:
        return self.config.kv

    def token_bytes(self, attention: int) -> int:
        c = self.config
        return 4 * self.patches * (4 * c.hidden_size + max(attention, 3 * c.intermediate_size))

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return self.pack(np.zeros((0, self.input_proj.inputs[1]), np.uint8), (0, 0), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        return packed_by_token(patches, sizes, self.config.pooling_kernel_size, tokens)

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        c, (patches, places, count) = self.config, inputs
        step = EncoderContext.over(len(patches), replace(step, count=count), layout)
        mean, spread = (np.tile(x, c.patch_size**2) for x in (c.image_mean, c.image_std))
        x = self.input_proj(2 * normalized(patches, mean, spread) - 1, step)
        for axis, at in enumerate(places.T):
            x += self.positions.lookup(axis * c.position_embedding_size + at, step)
        angles = [Plain(rope_theta=c.rope_theta).angles(at, c.head_dim // 2) for at in places.T]
        for layer in self.layers:
            x = layer(x, angles, step)
        x = x.reshape(-1, self.patches, c.hidden_size).mean(axis=1) * c.hidden_size**0.5
        if c.standardize:
            x = (x - self.std_bias.get_value()) * self.std_scale.get_value()
        pooled = replace(step, count=count // self.patches)
        return self.embedding_projection(unit_rms(x, c.rms_norm_eps), pooled)[:, None]


def read_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    own, text = table(config, "vision_config"), table(config, "text_config")
    image = processors["image"]
    return (
        config
        | stated(image, "do_resize", "resample", "max_soft_tokens", "pooling_kernel_size")
        | colours(image, UNCHANGED | {"do_normalize": False})
        | own
        | {
            "rope_theta": (own | table(own, "rope_parameters")).get("rope_theta"),
            "out_hidden_size": text.get("hidden_size"),
            "use_bidirectional_attention": (both := text.get("use_bidirectional_attention")),
            "num_kv_shared_layers": text.get("num_kv_shared_layers") if both else None,
        }
    )


KIND: TowerKind = TowerKind(
    "gemma4 vision",
    "vision",
    GemmaVisionConfig,
    GemmaVision,
    read_config,
    r"(model\.)?(vision_tower\.(encoder\.|patch_embedder\.)?|embed_vision\.)",
    Names({"positions.weight": "position_embedding_table"}),
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "num_kv_shared_layers": 0,  # with attention to later tokens
        "do_resize": True,
        **BICUBIC,
    },
)
