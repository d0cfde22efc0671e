"""The pre-norm decoder that Llama introduced, with the variations that other families add."""

from functools import partial
from typing import Annotated, Any, TypeVar

import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct, structs

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import Axis, Embedding, GatedMLP, Head, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.experts import MoEConfig, mixture_of_experts
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.models.family import LanguageModel
from jaxinfer.ops import SWIGLU, Gating, Input

Size = Annotated[int, Meta(ge=1, le=2**24)]
Taps = Annotated[int, Meta(ge=2, le=16)]
HeadDim = Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
Positive = Annotated[float, Meta(gt=0)]
A = TypeVar("A", bound=Attention)


class DecoderConfig(Struct, frozen=True, forbid_unknown_fields=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: HeadDim
    windows: Annotated[tuple[Size | None, ...], Meta(min_length=1)]  # one for each layer
    max_position_embeddings: Annotated[int, Meta(ge=2, lt=2**31)]
    rms_norm_eps: Positive
    rope: Rope
    tie_word_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rotary_dim: Annotated[int, Meta(ge=2, multiple_of=2)] | None = None  # if not a whole head
    mixture: MoEConfig | None = None
    dense_layers: tuple[int, ...] = ()  # those with a plain MLP even so

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        width = self.rope_width
        tables = [field for field in structs.astuple(self.rope) if isinstance(field, tuple)]
        if (self.rotary_dim or 0) > self.head_dim or any(
            2 * len(table) != width for table in tables
        ):
            raise ValueError("the RoPE factors do not match head_dim")

    @property
    def rope_width(self) -> int:
        return self.rotary_dim or self.head_dim

    @property
    def hidden(self) -> Axis:
        return "hidden", self.hidden_size


class HybridConfig(DecoderConfig, frozen=True, kw_only=True):
    attends: tuple[bool, ...]  # for each layer. The others are recurrent

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.attends) != len(self.windows) or not any(self.attends):
            raise ValueError("layer_types must name each layer, and one must be full_attention")


class TwoRopesConfig(DecoderConfig, frozen=True, kw_only=True):
    window_rope: Rope  # for the layers that have a window

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window_rope.short_context:
            raise ValueError("longrope is not supported for sliding_attention")


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, mixer: Any, mlp: Any) -> None:
        self.input_layernorm = RMSNorm(config.hidden, config.rms_norm_eps)
        self.self_attn = mixer
        self.post_attention_layernorm = RMSNorm(config.hidden, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        mixed = step.ranks.all_reduce(self.self_attn(self.input_layernorm.of(x), angles, step))
        fed = step.ranks.all_reduce(self.mlp(self.post_attention_layernorm.of(x, plus=mixed), step))
        return step.ops.add([x, mixed, fed], step.count)

    def store_kv(self, x: Array, angles: Angles, step: ForwardContext) -> None:
        self.self_attn.store_kv(self.input_layernorm.of(x), angles, step)


class DecoderStack(LanguageModel):
    """A family overrides `layer`, or the `mixer` of tokens or the `mlp` within it."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.vocabulary = config.vocab_size
        self.trained_context = config.max_position_embeddings
        self.short_context = config.rope.short_context
        self.layers = nnx.List([self.layer(i) for i in range(len(config.windows))])
        self.norm = RMSNorm(config.hidden, config.rms_norm_eps)

    def layer(self, layer: int) -> Any:
        return DecoderLayer(self.config, self.mixer(layer), self.mlp(layer))

    def mlp(self, layer: int, gating: Gating = SWIGLU) -> nnx.Module:
        c = self.config
        if c.mixture and layer not in c.dense_layers:
            return mixture_of_experts(c.hidden, c.mixture, gating)
        return GatedMLP(c.hidden, ("mlp", c.intermediate_size), bias=c.mlp_bias, gating=gating)

    def mixer(self, layer: int) -> nnx.Module:
        return self.attention(layer, Attention)

    def attention(self, layer: int, kind: type[A], scale: float | None = None) -> A:
        c = self.config
        return kind(
            c.hidden,
            c.num_attention_heads,
            self.kv(layer),
            qkv_bias=c.qkv_bias,
            output_bias=c.output_bias,
            qk_norm_epsilon=c.rms_norm_eps if c.qk_norm else None,
            scale=scale,
        )

    def kv(self, layer: int) -> PagedKV:
        c = self.config
        return PagedKV(layer, c.num_key_value_heads, c.head_dim, c.windows[layer])

    def angles(self, rope: Rope, positions: Array, step: ForwardContext) -> Angles:
        width = self.config.rope_width
        axes = self.rope_axes[: width // 2]
        followed = positions[np.array(axes)].T if axes else positions[0]
        return rope.angles_in(step, followed, width)

    def rope_of(self, layer: int) -> Rope | None:
        return self.config.rope

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        ropes = list(map(self.rope_of, range(len(self.layers))))
        angles = {
            rope: rope and self.angles(rope, positions, step) for rope in dict.fromkeys(ropes)
        }
        pairs = zip(self.layers, ropes, strict=True)
        return step.through([partial(f, angles=angles[rope], step=step) for f, rope in pairs], x)

    def normed(self, hidden: Array, step: ForwardContext) -> Input:
        return self.norm.of(hidden)


class Decoder(DecoderStack):
    def __init__(self, config: DecoderConfig) -> None:
        hidden, vocabulary = config.hidden, ("vocabulary", config.vocab_size)
        self.embed_tokens = Embedding(hidden, vocabulary)
        super().__init__(config)
        self.lm_head = None if config.tie_word_embeddings else Head(hidden, vocabulary)


def last_token(config_json: dict[str, Any]) -> dict[str, Any]:
    """How a decoder classifies."""
    return {"modes": ["lasttoken"]}
