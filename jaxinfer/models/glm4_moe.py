"""GLM-4.5 to 4.7: DeepSeek's experts, with plain attention and RoPE on half of each head."""

from typing import Any

from jaxinfer.models import deepseek_v3, qwen3_moe
from jaxinfer.models.config_json import decoder_fields
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    config = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "num_key_value_heads": 8} | config
    layers = range(config["num_hidden_layers"])
    return decoder_fields(config, trained_context=131_072, partial_rotary=True) | {
        "qkv_bias": config.get("attention_bias", False),
        "qk_norm": config.get("use_qk_norm", False),
        "mixture": deepseek_v3.read_mixture(config),
        "dense_layers": list(layers[: config.get("first_k_dense_replace", 1)]),
    }


FAMILY: Family = Family(
    "glm4_moe",
    DecoderConfig,
    Decoder,
    read_config,
    deepseek_v3.EXPERT_NAMES,
    qwen3_moe.GGUF_NAMES.in_layers("blk.{}.", {"post_attention_layernorm": "post_attention_norm"}),
    aliases=("glm4moe",),
    spare=deepseek_v3.predictor_layer,
)
