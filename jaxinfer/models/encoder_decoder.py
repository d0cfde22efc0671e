"""The original transformer: an encoder, and a decoder that also attends to its outputs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.errors import ConfigError
from jaxinfer.layers.attention import Attention, CrossAttention
from jaxinfer.layers.basic import MLP, Axis, Embedding, Head, LayerNorm
from jaxinfer.layers.cache import CacheSpec, PagedKV
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.ranks import Ranks
from jaxinfer.models.decoder import Size
from jaxinfer.models.family import LanguageModel
from jaxinfer.quant.kv import PAGE_TOKENS

Layers = Annotated[int, Meta(ge=1, le=1024)]
Activation = Literal["gelu", "gelu_new", "relu", "silu", "swish"]

EPSILON = 1e-5


class EncoderDecoderConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """Sizes are the decoder's, unless their names say otherwise."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_hidden_layers: Layers
    max_position_embeddings: Annotated[int, Meta(ge=4, le=2**20)]
    encoder_ffn_dim: Size
    encoder_attention_heads: Size
    encoder_layers: Layers
    max_source_positions: Annotated[int, Meta(ge=1, le=2**20)]
    activation: Activation
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        for heads in (self.num_attention_heads, self.encoder_attention_heads):
            if self.hidden_size % heads or self.hidden_size > 512 * heads:
                raise ValueError("d_model must be whole heads, each of at most 512")

    @property
    def hidden(self) -> Axis:
        return "hidden", self.hidden_size


def common_fields(config: dict[str, Any]) -> dict[str, Any]:
    kept = "vocab_size", "encoder_ffn_dim", "encoder_attention_heads", "encoder_layers"
    return {name: config[name] for name in kept} | {
        "hidden_size": config["d_model"],
        "intermediate_size": config["decoder_ffn_dim"],
        "num_attention_heads": config["decoder_attention_heads"],
        "num_hidden_layers": config["decoder_layers"],
        "activation": config.get("activation_function", "gelu"),
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
    }


class Block(nnx.Module):
    """A decoder's block is the causal one."""

    def __init__(self, c: EncoderDecoderConfig, kv: PagedKV, inner: int, norms_first: bool) -> None:
        def attention(kind: type[Attention]) -> Any:
            biases = {"qkv_bias": True, "output_bias": True}
            return kind(c.hidden, kv.kv_heads, kv, qk_norm_epsilon=None, **biases)

        self.norms_first = norms_first
        self.self_attn_layer_norm = LayerNorm(c.hidden, EPSILON)
        self.self_attn = attention(Attention)
        self.encoder_attn_layer_norm = LayerNorm(c.hidden, EPSILON) if kv.causal else None
        self.encoder_attn = attention(CrossAttention) if kv.causal else None
        self.final_layer_norm = LayerNorm(c.hidden, EPSILON)
        self.mlp = MLP(c.hidden, ("mlp", inner), activation=c.activation)

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        def add(x: Array, norm: LayerNorm, branch: Callable[[Array], Array]) -> Array:
            if self.norms_first:
                return x + step.ranks.all_reduce(branch(norm(x)))
            return norm(x + step.ranks.all_reduce(branch(x)))

        x = add(x, self.self_attn_layer_norm, lambda x: self.self_attn(x, None, step))
        if (cross := self.encoder_attn) and self.encoder_attn_layer_norm:
            x = add(x, self.encoder_attn_layer_norm, lambda x: cross(x, None, step))
        return add(x, self.final_layer_norm, lambda x: self.mlp(x, step))


def blocks(c: EncoderDecoderConfig, *, norms_first: bool, causal: bool) -> list[Block]:
    """The decoder's, or else the encoder's, which all have one passing cache."""
    if causal:
        heads, inner, layers = c.num_attention_heads, c.intermediate_size, c.num_hidden_layers
    else:
        heads, inner, layers = c.encoder_attention_heads, c.encoder_ffn_dim, c.encoder_layers
    caches = (
        PagedKV(n * causal, heads, c.hidden_size // heads, causal=causal) for n in range(layers)
    )
    return [Block(c, kv, inner, norms_first) for kv in caches]


class Encoder(nnx.Module):
    def __init__(self, blocks: Iterable[Any]) -> None:
        self.layers = nnx.List(list(blocks))

    def through(self, x: Array, step: ForwardContext) -> Array:
        return step.through([partial(layer, step=step) for layer in self.layers], x)[-1]


class EncoderDecoder(LanguageModel):
    """Its context is a source, in whole pages, and then what the decoder has."""

    encoder: Encoder

    def __init__(self, c: Any, blocks: Iterable[Any]) -> None:
        """The config has those fields of `EncoderDecoderConfig` that are not about a block."""
        self.vocabulary, self.heads = c.vocab_size, c.num_attention_heads
        self.longest_source, self.longest_target = c.max_source_positions, c.max_position_embeddings
        source = self.longest_source + -self.longest_source % PAGE_TOKENS
        self.trained_context = source + self.longest_target
        vocabulary = "vocabulary", c.vocab_size
        self.embed_tokens = Embedding(c.hidden, vocabulary)
        self.layers = nnx.List(list(blocks))
        self.lm_head = None if c.tie_word_embeddings else Head(c.hidden, vocabulary)

    def check(self, ranks: Ranks) -> None:
        if ranks.tp > self.heads:
            raise ConfigError(
                f"distributed.parallel.tp exceeds the {self.heads} heads of this model"
            )

    def caches(self) -> list[CacheSpec]:
        return [layer.self_attn.cache for layer in self.layers]

    def source_buckets(self, context: int, growth: int) -> tuple[int, ...]:
        most = min(self.longest_source, context)
        return tuple(sorted({min(PAGE_TOKENS * growth**power, most) for power in range(16)}))

    def empty_source(self, tokens: int) -> NDArray[Any]:
        """Zeros, in the shape that `encode` takes for so many outputs."""
        return np.zeros(tokens, np.int32)

    def encode(self, values: Array, step: ForwardContext) -> Array:
        raise NotImplementedError

    def store_kv(self, encoded: Array, step: ForwardContext) -> None:
        for layer in self.layers:
            layer.encoder_attn.store_kv(encoded, None, step)

    def through(self, x: Array, step: ForwardContext) -> list[Array]:
        return step.through([partial(layer, step=step) for layer in self.layers], x)


def block_names() -> dict[str, str]:
    """As transformers has them in all of these families."""
    names = {f"{x}_layer_norm": f"{x}_layer_norm" for x in ("self_attn", "encoder_attn", "final")}
    names |= {"mlp.up_proj": "fc1", "mlp.down_proj": "fc2"}
    for attention in ("self_attn", "encoder_attn"):
        names |= {f"{attention}.{x}_proj": f"{attention}.{x}_proj" for x in "qkv"}
        names[f"{attention}.o_proj"] = f"{attention}.out_proj"
    return {
        f"{ours}layers.{{}}.{module}": f"model.{stack}.layers.{{}}.{name}"
        for ours, stack in [("", "decoder"), ("encoder.", "encoder")]
        for module, name in names.items()
    }
