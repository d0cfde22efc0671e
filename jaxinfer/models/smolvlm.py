"""Idefics3 and SmolVLM: Llama, with SigLIP as its vision tower."""

from dataclasses import replace
from typing import Any

from jaxinfer.models import llama
from jaxinfer.models.family import Family


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    if (kind := config["model_type"]) not in ("llama", "idefics3", "smolvlm"):
        raise ValueError(f"a text model of type {kind!r} is not supported")
    usual = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    return llama.read_config(usual | {"num_hidden_layers": 32} | config)


IDEFICS3: Family = replace(
    llama.FAMILY,
    name="idefics3",
    read_config=read_config,
    safetensors_names=replace(llama.SAFETENSORS_NAMES, prefix="model.text_model."),
    tower="idefics3",
)
SMOLVLM: Family = replace(IDEFICS3, name="smolvlm")
