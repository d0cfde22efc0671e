"""Qwen3: Llama with a norm on each head of q and k, and optional sliding windows."""

from typing import Any

from jaxinfer.models.config_json import attention_biases, decoder_fields, sliding_windows
from jaxinfer.models.decoder import Decoder, DecoderConfig, last_token
from jaxinfer.models.family import Family
from jaxinfer.models.llama import GGUF_NAMES, SAFETENSORS_NAMES


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    return decoder_fields({"head_dim": 128} | config, trained_context=32768) | {
        "qk_norm": True,
        **attention_biases(config),
        "windows": sliding_windows(config),
    }


FAMILY: Family = Family(
    "qwen3",
    DecoderConfig,
    Decoder,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    classifier=last_token,
)
