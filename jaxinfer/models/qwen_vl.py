"""Qwen2.5-VL and Qwen3-VL. Their text models are those of Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

from jaxinfer.models import qwen2, qwen3
from jaxinfer.models.family import Family


def _read_qwen2_5_config(config: dict[str, Any]) -> dict[str, Any]:
    """It calls its plain RoPE `mrope`."""
    fields = qwen2.read_config(config)
    if fields["rope"]["rope_type"] == "mrope":
        fields["rope"]["rope_type"] = "default"
    return fields


QWEN2_5: Family = replace(
    qwen2.FAMILY,
    name="qwen2_5_vl",
    read_config=_read_qwen2_5_config,
    aliases=("qwen2_5_vl_text", "qwen2vl"),
    tower="qwen2.5",
)
QWEN3: Family = replace(
    qwen3.FAMILY, name="qwen3_vl", aliases=("qwen3_vl_text", "qwen3vl"), tower="qwen3"
)
