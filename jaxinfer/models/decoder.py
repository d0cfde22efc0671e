"""The pre-norm decoder that Llama introduced, with the variations that other families add."""

from typing import Annotated

from flax import nnx
from jax import Array
from msgspec import Meta, Struct, structs

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import Embedding, GatedMLP, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.layers.step import Step
from jaxinfer.models.family import LanguageModel

Size = Annotated[int, Meta(ge=1, le=2**24)]


class DecoderConfig(Struct, frozen=True, forbid_unknown_fields=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
    windows: Annotated[tuple[Size | None, ...], Meta(min_length=1)]  # one for each layer
    max_position_embeddings: Annotated[int, Meta(ge=2, lt=2**31)]
    rms_norm_eps: Annotated[float, Meta(gt=0)]
    rope: Rope
    tie_word_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rotary_dim: Annotated[int, Meta(ge=2, multiple_of=2)] | None = None  # if not a whole head

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        width = self.rotary_dim or self.head_dim
        tables = [field for field in structs.astuple(self.rope) if isinstance(field, tuple)]
        if width > self.head_dim or any(2 * len(table) != width for table in tables):
            raise ValueError("the RoPE factors do not match head_dim")


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        hidden = ("hidden", config.hidden_size)
        self.input_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.self_attn = Attention(
            index,
            hidden,
            config.num_attention_heads,
            PagedKV(config.num_key_value_heads, config.head_dim, config.windows[index]),
            qkv_bias=config.qkv_bias,
            output_bias=config.output_bias,
            qk_norm_epsilon=config.rms_norm_eps if config.qk_norm else None,
        )
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = GatedMLP(hidden, ("mlp", config.intermediate_size), bias=config.mlp_bias)

    def __call__(self, x: Array, angles: Angles, step: Step) -> Array:
        x = x + self.self_attn(self.input_layernorm.of(x), angles, step)
        return x + self.mlp(self.post_attention_layernorm.of(x), step)


class Decoder(LanguageModel):
    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.vocabulary = config.vocab_size
        self.trained_context = config.max_position_embeddings
        hidden, vocabulary = ("hidden", config.hidden_size), ("vocabulary", config.vocab_size)
        self.embed_tokens = Embedding(hidden, vocabulary)
        self.layers = nnx.List([DecoderLayer(config, i) for i in range(len(config.windows))])
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Linear(hidden, vocabulary)

    def caches(self) -> list[PagedKV]:
        return [layer.self_attn.cache for layer in self.layers]

    def embed(self, ids: Array, step: Step) -> Array:
        return self.embed_tokens.lookup(ids, step)

    def __call__(self, x: Array, positions: Array, step: Step) -> Array:
        rope = self.config.rope.for_context(step.max_context)
        angles = rope.angles(positions[0], self.config.rotary_dim or self.config.head_dim)
        for layer in self.layers:
            x = layer(x, angles, step)
        return x

    def logits(self, hidden: Array, step: Step) -> Array:
        return (self.lm_head or self.embed_tokens)(self.norm.of(hidden), step)
