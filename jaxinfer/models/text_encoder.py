"""What the encoders that descend from BERT share."""

from typing import Annotated, Any, Literal

from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import ACTIVATIONS, Axis, LayerNorm, Linear, project
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.models.decoder import Positive, Size

FIXED: dict[str, Any] = {"is_decoder": False, "add_cross_attention": False, "is_causal": False}
FIXED |= {"position_embedding_type": "absolute", "per_layer_config": {}}


class EncoderConfig(Struct, frozen=True, forbid_unknown_fields=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1024)]
    num_attention_heads: Size
    max_position_embeddings: Size  # that a text may use
    layer_norm_eps: Positive
    hidden_act: Literal["gelu", "gelu_new", "relu", "silu", "swish"]
    is_gated: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size is no even multiple of num_attention_heads")

    @property
    def hidden(self) -> Axis:
        return "hidden", self.hidden_size

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden, self.layer_norm_eps, bias=self.norm_bias)

    def attention(self, window: int | None = None) -> Attention:
        heads, bias = self.num_attention_heads, self.attention_bias
        kv = PagedKV(0, heads, self.head_dim, window, causal=False)
        return Attention(
            self.hidden, heads, kv, qkv_bias=bias, output_bias=bias, qk_norm_epsilon=None
        )


class FeedForward(Replicated):
    def __init__(self, c: EncoderConfig) -> None:
        inner, self.activation = ("mlp", c.intermediate_size), c.hidden_act
        self.gate_proj = Linear(c.hidden, inner, bias=c.mlp_bias) if c.is_gated else None
        self.up_proj = Linear(c.hidden, inner, bias=c.mlp_bias)
        self.down_proj = Linear(inner, c.hidden, bias=c.mlp_bias)

    def __call__(self, x: Array, step: LayerContext) -> Array:
        x, *rest = project(x, step, *filter(None, [self.gate_proj, self.up_proj]))
        if self.activation == "gelu":
            return self.down_proj(step.ops.gelu(x, next(iter(rest), None), step.count), step)
        x = ACTIVATIONS[self.activation](x)
        return self.down_proj(x * rest[0] if rest else x, step)


def sizes(config: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The fields that have the same names in a config.json. The defaults are BERT's."""
    usual = {"vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072}
    usual |= {"num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512}
    every = usual | {"layer_norm_eps": 1e-12, "hidden_act": "gelu"} | defaults
    fields = {name: config.get(name, default) for name, default in every.items()}
    is_tanh = fields["hidden_act"] == "gelu_pytorch_tanh"
    return fields | {"hidden_act": "gelu_new"} if is_tanh else fields
