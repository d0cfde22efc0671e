"""ModernBERT: an encoder with its norms first, RoPE, and a window in two layers of three."""

from typing import Any

from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Embedding
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.layers.sharding import Replicated
from jaxinfer.models.config_json import layer_windows, rope_parameters
from jaxinfer.models.decoder import Size
from jaxinfer.models.family import Family, Network
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task
from jaxinfer.models.text_encoder import FIXED, EncoderConfig, FeedForward, sizes


class ModernBertConfig(EncoderConfig, frozen=True, kw_only=True):
    windows: tuple[Size | None, ...]  # for each layer, to each side and with the token itself
    rope: Rope
    window_rope: Rope


class Layer(nnx.Module):
    def __init__(self, c: ModernBertConfig, layer: int) -> None:
        self.attn_norm = c.norm() if layer else None
        self.self_attn = c.attention(c.windows[layer])
        self.mlp_norm, self.mlp = c.norm(), FeedForward(c)

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        normed = self.attn_norm.of_sum([x], step) if self.attn_norm else x
        mixed = self.self_attn(normed, angles, step)
        fed = self.mlp(self.mlp_norm.of_sum([x, mixed], step), step)
        return step.ops.add([x, mixed, fed], step.count)


class ModernBert(Network, Replicated):
    def __init__(self, c: ModernBertConfig) -> None:
        self.config, self.trained_context = c, c.max_position_embeddings
        self.embed_tokens = Embedding(c.hidden, ("vocabulary", c.vocab_size))
        self.embedding_norm = c.norm()
        self.layers = nnx.List([Layer(c, layer) for layer in range(len(c.windows))])
        self.final_norm = c.norm()

    def token_states(
        self, ids: Array, positions: Array, segments: Array, step: ForwardContext
    ) -> Array:
        c, x = self.config, self.embedding_norm.of_sum([self.embed_tokens.lookup(ids, step)], step)
        far, near = (rope.angles(positions, c.head_dim) for rope in (c.rope, c.window_rope))
        for layer, window in zip(self.layers, c.windows, strict=True):
            x = layer(x, near if window else far, step)
        return self.final_norm.of_sum([x], step)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    given = config | {"layer_norm_eps": config.get("norm_eps", 1e-5)}
    given["hidden_act"] = config.get("hidden_activation", "gelu")
    usual = {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22}
    biases = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias"], False)
    fields = sizes(given, **usual, **biases, max_position_embeddings=8192)
    layers, every = (
        min(fields["num_hidden_layers"], 2**16),
        config.get("global_attn_every_n_layers", 3),
    )
    kinds = ["sliding_attention" if i % every else "full_attention" for i in range(layers)]
    given |= {"num_hidden_layers": layers, "layer_types": config.get("layer_types") or kinds}

    def rope(kind: str, key: str, theta: float) -> dict[str, Any]:
        own = ((config.get("rope_parameters") or {}).get(kind) or {}) | (
            config.get("rope_scaling") or {}
        )
        told = {"rope_theta": config.get(key, theta), "rope_scaling": own}
        return rope_parameters(told, fields["max_position_embeddings"])

    return fields | {
        "is_gated": True,
        "windows": layer_windows(given, config.get("local_attention", 128) // 2 + 1),
        "rope": rope("full_attention", "global_rope_theta", 160_000.0),
        "window_rope": rope("sliding_attention", "local_rope_theta", 10_000.0),
    }


def _classifier(config: dict[str, Any]) -> dict[str, Any]:
    dense = {
        "width": config.get("hidden_size", 768),
        "activation": config.get("classifier_activation", "gelu"),
        "bias": config.get("classifier_bias", False),
        "norm_epsilon": config.get("norm_eps", 1e-5),
        "norm_bias": config.get("norm_bias", False),
    }
    return {"modes": [config.get("classifier_pooling", "cls")], "layers": [dense]}


NAMES = Names(
    {f"layers.{{}}.self_attn.{x}_proj": "layers.{}.attn.Wqkv" for x in "qkv"}
    | {f"layers.{{}}.mlp.{x}_proj": "layers.{}.mlp.Wi" for x in ("gate", "up")}
    | {
        "layers.{}.self_attn.o_proj": "layers.{}.attn.Wo",
        "layers.{}.mlp.down_proj": "layers.{}.mlp.Wo",
        "embed_tokens": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "pooler.layers.0.linear": "head.dense",
        "pooler.layers.0.norm": "head.norm",
        "pooler.layers.1.linear": "classifier",
    },
    renamed={r"^model\.": ""},
    unused=r"^decoder\.",
)
GGUF_NAMES = Names(
    {f"layers.{{}}.self_attn.{x}_proj": "blk.{}.attn_qkv" for x in "qkv"}
    | {f"layers.{{}}.mlp.{x}_proj": "blk.{}.ffn_up" for x in ("gate", "up")}
    | {
        "layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "layers.{}.attn_norm": "blk.{}.attn_norm",
        "layers.{}.mlp_norm": "blk.{}.ffn_norm",
        "embed_tokens": "token_embd",
        "embedding_norm": "token_embd_norm",
        "final_norm": "output_norm",
    }
)

FAMILY = Family(
    "modernbert",
    ModernBertConfig,
    ModernBert,
    read_config,
    NAMES,
    GGUF_NAMES,
    aliases=("modern-bert",),
    task=Task.POOL,
    fixed=FIXED,
    classifier=_classifier,
)
