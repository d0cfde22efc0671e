"""Mistral: Llama with a sliding window. Its GGUFs call themselves llama."""

from dataclasses import replace
from typing import Any

from jaxinfer.models import llama
from jaxinfer.models.config_json import decoder_fields, layer_windows
from jaxinfer.models.family import Family


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    return decoder_fields({"num_key_value_heads": 8} | config, trained_context=131_072) | {
        "windows": layer_windows(config, config.get("sliding_window", 4096)),
    }


FAMILY: Family = replace(llama.FAMILY, name="mistral", read_config=read_config)
