"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optional sliding windows."""

from typing import Any

from jaxinfer.models.config_json import decoder_fields, sliding_windows
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family
from jaxinfer.models.llama import GGUF_NAMES, SAFETENSORS_NAMES


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    return decoder_fields(config, trained_context=32768) | {
        "qkv_bias": True,
        "windows": sliding_windows(config),
    }


FAMILY: Family = Family("qwen2", DecoderConfig, Decoder, read_config, SAFETENSORS_NAMES, GGUF_NAMES)
