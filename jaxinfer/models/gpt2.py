"""GPT-2: learned positions, LayerNorm, and an MLP with no gate."""

from functools import partial
from typing import Annotated, Any

from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import MLP, Embedding, Head, LayerNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.models import llama
from jaxinfer.models.decoder import Size
from jaxinfer.models.family import Family, LanguageModel
from jaxinfer.models.names import Names


class GPT2Config(Struct, frozen=True, forbid_unknown_fields=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1024)]
    max_position_embeddings: Size
    layer_norm_epsilon: Annotated[float, Meta(gt=0)]
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("n_embd is no multiple of n_head")


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, index: int) -> None:
        hidden, heads = ("hidden", config.hidden_size), config.num_attention_heads
        cache = PagedKV(index, heads, config.hidden_size // heads)
        self.input_layernorm = LayerNorm(hidden, config.layer_norm_epsilon)
        self.self_attn = Attention(
            hidden, heads, cache, qkv_bias=True, output_bias=True, qk_norm_epsilon=None
        )
        self.post_attention_layernorm = LayerNorm(hidden, config.layer_norm_epsilon)
        self.mlp = MLP(hidden, ("mlp", config.intermediate_size))

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        x = x + step.ranks.all_reduce(self.self_attn(self.input_layernorm(x), None, step))
        return x + step.ranks.all_reduce(self.mlp(self.post_attention_layernorm(x), step))


class GPT2(LanguageModel):
    def __init__(self, config: GPT2Config) -> None:
        self.vocabulary = config.vocab_size
        self.trained_context = config.max_position_embeddings
        hidden, vocabulary = ("hidden", config.hidden_size), ("vocabulary", config.vocab_size)
        self.embed_tokens = Embedding(hidden, vocabulary)
        self.embed_positions = Embedding(hidden, ("positions", self.trained_context))
        self.layers = nnx.List([Block(config, i) for i in range(config.num_hidden_layers)])
        self.norm = LayerNorm(hidden, config.layer_norm_epsilon)
        self.lm_head = None if config.tie_word_embeddings else Head(hidden, vocabulary)

    def with_positions(self, x: Array, positions: Array, step: ForwardContext) -> Array:
        return x + self.embed_positions.lookup(positions[0], step)

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        x = self.with_positions(x, positions, step)
        return step.through([partial(layer, step=step) for layer in self.layers], x)

    def normed(self, hidden: Array, step: ForwardContext) -> Array:
        return self.norm(hidden)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, a size may also have the name that other families give it."""

    def size(common: str, own: str, default: int) -> Any:
        return config.get(common) or config.get(own) or default

    activation = config.get("activation_function", "gelu_new")
    if activation not in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        raise ValueError(f"activation_function {activation!r} is not supported")
    if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        raise ValueError("attention must be scaled by the head's size alone")
    hidden = size("hidden_size", "n_embd", 768)
    return {
        "vocab_size": config.get("vocab_size", 50257),
        "hidden_size": hidden,
        "intermediate_size": config.get("n_inner") or 4 * hidden,
        "num_attention_heads": size("num_attention_heads", "n_head", 12),
        "num_hidden_layers": size("num_hidden_layers", "n_layer", 12),
        "max_position_embeddings": size("max_position_embeddings", "n_positions", 1024),
        "layer_norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
    }


SAFETENSORS_NAMES = Names(
    {
        "embed_tokens": "transformer.wte",
        "embed_positions": "transformer.wpe",
        "layers.{}.input_layernorm": "transformer.h.{}.ln_1",
        **{f"layers.{{}}.self_attn.{x}_proj": "transformer.h.{}.attn.c_attn" for x in "qkv"},
        "layers.{}.self_attn.o_proj": "transformer.h.{}.attn.c_proj",
        "layers.{}.post_attention_layernorm": "transformer.h.{}.ln_2",
        "layers.{}.mlp.up_proj": "transformer.h.{}.mlp.c_fc",
        "layers.{}.mlp.down_proj": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "lm_head": "lm_head",
    },
    prefix="transformer.",
    transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight"),
    unused=r"\.attn\.(masked_)?bias$",  # the causal mask
)
GGUF_NAMES = llama.GGUF_NAMES.extended(
    {f"layers.{{}}.self_attn.{x}_proj": "blk.{}.attn_qkv" for x in "qkv"}
    | {"embed_positions": "position_embd"}
)

FAMILY: Family = Family("gpt2", GPT2Config, GPT2, read_config, SAFETENSORS_NAMES, GGUF_NAMES)
