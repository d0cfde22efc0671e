"""Qwen2.5-VL and Qwen3-VL. Their text models are those of Qwen2 and Qwen3, dense or MoE."""

from dataclasses import replace
from typing import Any

from jaxinfer.models import qwen2, qwen3, qwen3_moe
from jaxinfer.models.family import Family

_QWEN2_5_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_QWEN2_5_DEFAULTS |= {"num_key_value_heads": 8}


def _read_qwen2_5_config(config: dict[str, Any]) -> dict[str, Any]:
    """It calls its plain RoPE `mrope`."""
    fields = qwen2.read_config(_QWEN2_5_DEFAULTS | config)
    if fields["rope"]["rope_type"] == "mrope":
        fields["rope"]["rope_type"] = "default"
    return fields


def _read_qwen3_config(config: dict[str, Any]) -> dict[str, Any]:
    """It has no sliding windows."""
    defaults = {"rope_theta": 5e5, "max_position_embeddings": 128_000}
    return qwen3.read_config(defaults | config | {"use_sliding_window": False})


def _read_qwen3_moe_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = {"rope_theta": 5e5, "max_position_embeddings": 128_000, "num_experts_per_tok": 4}
    fixed = {"use_sliding_window": False, "norm_topk_prob": True}
    return qwen3_moe.read_config(usual | {"num_key_value_heads": 16} | config | fixed)


QWEN2_5: Family = replace(
    qwen2.FAMILY,
    name="qwen2_5_vl",
    read_config=_read_qwen2_5_config,
    aliases=("qwen2_5_vl_text", "qwen2vl"),
    tower="qwen2.5",
)
QWEN3: Family = replace(
    qwen3.FAMILY,
    name="qwen3_vl",
    read_config=_read_qwen3_config,
    aliases=("qwen3_vl_text", "qwen3vl"),
    tower="qwen3",
)
QWEN3_MOE: Family = replace(
    qwen3_moe.FAMILY,
    name="qwen3_vl_moe",
    read_config=_read_qwen3_moe_config,
    safetensors_names=qwen3_moe.SAFETENSORS_NAMES.extended(
        {}, either_way=("experts.gate_up_proj", "experts.down_proj"), has_experts_apart=False
    ),
    aliases=("qwen3_vl_moe_text", "qwen3vlmoe"),
    tower="qwen3",
)
