"""Phi-3 to Phi-4: Llama with fused matrices, a sliding window, and LongRoPE on part of a head."""

from typing import Any

from jaxinfer.models import llama
from jaxinfer.models.config_json import decoder_fields, layer_windows
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
        rope["rope_type"] = "longrope"
    rope.setdefault("original_max_position_embeddings", 4096)
    config = {"rms_norm_eps": 1e-5} | config | {"rope_scaling": rope}
    return decoder_fields(config, trained_context=4096, partial_rotary=True) | {
        "windows": layer_windows(config, config.get("sliding_window") or None),
    }


def _fused(names: Names, qkv: str, gate_up: str) -> Names:
    modules = {f"layers.{{}}.self_attn.{x}_proj": qkv for x in "qkv"}
    modules |= {f"layers.{{}}.mlp.{x}_proj": gate_up for x in ("gate", "up")}
    return names.extended(modules)


FAMILY: Family = Family(
    "phi3",
    DecoderConfig,
    Decoder,
    read_config,
    _fused(
        llama.SAFETENSORS_NAMES,
        "model.layers.{}.self_attn.qkv_proj",
        "model.layers.{}.mlp.gate_up_proj",
    ),
    _fused(llama.GGUF_NAMES, "blk.{}.attn_qkv", "blk.{}.ffn_up"),
)
