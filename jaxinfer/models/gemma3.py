"""Gemma 3: a norm on both sides of each branch, and five windowed layers to each global one."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import GatedMLP, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.models import llama
from jaxinfer.models.config_json import attention_biases, layer_windows, two_ropes
from jaxinfer.models.decoder import Decoder, Positive, TwoRopesConfig, last_token
from jaxinfer.models.family import Family
from jaxinfer.models.names import PLUS_ONE, Names
from jaxinfer.ops import Gating

GEGLU = Gating("gelu")


class Gemma3Config(TwoRopesConfig, frozen=True, kw_only=True):
    query_pre_attn_scalar: Positive
    final_logit_softcapping: Positive | None
    is_bidirectional: bool = False  # as EmbeddingGemma is


class Layer(nnx.Module):
    def __init__(self, c: Gemma3Config, attention: Attention, mlp: GatedMLP) -> None:
        self.input_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)
        self.pre_feedforward_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)
        self.mlp = mlp
        self.post_feedforward_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        mixed = step.ranks.all_reduce(self.self_attn(self.input_layernorm.of(x), angles, step))
        x = x + self.post_attention_layernorm(mixed, step)
        return x + self.post_feedforward_layernorm(self.feed_forward(x, step), step)

    def feed_forward(self, x: Array, step: ForwardContext) -> Array:
        return step.ranks.all_reduce(self.mlp(self.pre_feedforward_layernorm.of(x), step))


class Gemma3(Decoder):
    config: Gemma3Config

    def layer(self, layer: int) -> Layer:
        c = self.config
        attention = self.attention(layer, Attention, c.query_pre_attn_scalar**-0.5)
        return Layer(c, attention, GatedMLP(c.hidden, ("mlp", c.intermediate_size), gating=GEGLU))

    def kv(self, layer: int) -> PagedKV:
        return replace(
            super().kv(layer), causal=not self.config.is_bidirectional, sees_pictures_whole=True
        )

    def embed(self, ids: Array, step: ForwardContext) -> Array:
        return super().embed(ids, step) * self.config.hidden_size**0.5

    def rope_of(self, layer: int) -> Rope:
        return self.config.window_rope if self.config.windows[layer] else self.config.rope

    def logits(self, hidden: Array, step: ForwardContext) -> Array:
        logits, cap = super().logits(hidden, step), self.config.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap else logits


# The published configs with a vision tower leave these out.
_DEFAULTS = {"vocab_size": 262_208, "head_dim": 256, "sliding_window": 4096}
_DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, `attn_logit_softcapping` means nothing."""
    config = _DEFAULTS | config
    if (activation := config.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise ValueError(f"hidden_activation {activation!r} is not supported")
    if is_bidirectional := bool(config.get("use_bidirectional_attention")):
        config["sliding_window"] = config["sliding_window"] // 2 + 1  # to each side
    fields = two_ropes(
        config | {"hidden_act": "silu"},
        config.get("rope_theta", 1e6),
        config.get("rope_local_base_freq", 1e4),
        trained_context=131_072,
    )
    pattern = config.get("sliding_window_pattern", 6)
    return fields | {
        "windows": layer_windows(config, config["sliding_window"], every=pattern),
        "qk_norm": True,
        "is_bidirectional": is_bidirectional,
        **attention_biases(config),
        "query_pre_attn_scalar": config.get("query_pre_attn_scalar", 256),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
    }


SAFETENSORS_NAMES: Names = llama.SAFETENSORS_NAMES.extended(
    {},
    values={r"norm\.weight$": PLUS_ONE},
)
GGUF_NAMES: Names = llama.GGUF_NAMES.extended(
    {
        "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
        "layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    }
)

FAMILY: Family = Family(
    "gemma3",
    Gemma3Config,
    Gemma3,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    aliases=("gemma3_text", "gemma-embedding"),
    tower="gemma3",
    classifier=last_token,
)
