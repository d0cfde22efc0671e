"""Llama 1 to 3, and the models that share its config, such as SmolLM2 and TinyLlama."""

from typing import Any

from jaxinfer.models.config_json import attention_biases, decoder_fields
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names

SAFETENSORS_NAMES: Names = Names({"lm_head": "lm_head"}, prefix="model.")
GGUF_NAMES: Names = Names(
    {
        "embed_tokens": "token_embd",
        "layers.{}.input_layernorm": "blk.{}.attn_norm",
        "layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
        "layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
        "layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "norm": "output_norm",
        "lm_head": "output",
    },
    joined={
        f"attn_qkv.{its}": tuple(f"attn_{x}.{its}" for x in "qkv") for its in ("weight", "bias")
    },
)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    return decoder_fields(config, trained_context=2048) | {
        **attention_biases(config),
        "mlp_bias": config.get("mlp_bias", False),
    }


FAMILY: Family = Family(
    "llama",
    DecoderConfig,
    Decoder,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    gguf_pairs_neighbours=True,
)
