"""Qwen3-Next: Qwen3.5's layers, in files that keep each head's projections together."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.models import qwen3_5, qwen3_moe
from jaxinfer.models.family import Family


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    config = {"num_experts_per_tok": 10, "norm_topk_prob": True} | config
    mixture = qwen3_moe.read_mixture(config)
    return qwen3_5.read_config(config) | {
        "mixture": mixture | {"shared_size": config["shared_expert_intermediate_size"]},
        "dense_layers": qwen3_moe.dense_layers(config),
    }


def _by_key_head(heads: int, *sizes: int) -> list[NDArray[Any]]:
    """The rows of each of the parts that every head has in turn."""
    rows = np.arange(heads * sum(sizes)).reshape(heads, -1)
    return [part.ravel() for part in np.hsplit(rows, np.cumsum(sizes)[:-1])]


def _qkvz(c: qwen3_5.Qwen35Config) -> NDArray[Any]:
    keys, values, key_dim, value_dim, *_ = c.linear_heads
    return np.hstack(_by_key_head(keys, key_dim, key_dim, *[values // keys * value_dim] * 2))


def _ba(c: qwen3_5.Qwen35Config) -> NDArray[Any]:
    keys, values, *_ = c.linear_heads
    return np.hstack(_by_key_head(keys, *[values // keys] * 2)[::-1])


_JOINED = {"qkv": "qkvz", "z": "qkvz", "a": "ba", "b": "ba"}

FAMILY: Family = replace(
    qwen3_5.FAMILY,
    name="qwen3_next",
    read_config=read_config,
    safetensors_names=qwen3_5.SAFETENSORS_NAMES.in_layers(
        "model.layers.{}.linear_attn.in_proj_",
        {f"self_attn.in_proj_{ours}": theirs for ours, theirs in _JOINED.items()},
        orders={"in_proj_qkvz.weight": _qkvz, "in_proj_ba.weight": _ba},
    ),
    gguf_names=qwen3_5.GGUF_NAMES.in_layers(
        "blk.{}.",
        {f"self_attn.in_proj_{x}": "ssm_ba" for x in "ab"},
        joined={"ssm_in.weight": ("attn_qkv.weight", "attn_gate.weight")},
        orders={"ssm_in.weight": _qkvz, "ssm_ba.weight": _ba},
    ),
    aliases=("qwen3next",),
    proposal_rows=None,
    tower=None,
    mlx_names=None,
)
