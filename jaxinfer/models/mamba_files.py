"""What the files of the families with Mamba-2 layers have in common."""

import math
from typing import Any

from jaxinfer.models.names import MINUS_EXP

KINDS = {"mamba": "linear_attention", "attention": "full_attention"}  # of layer, by older names
VALUES = {"A_log$": MINUS_EXP}

_PARTS = {
    **{f"in_proj_{part}": ("in_proj", "ssm_in") for part in ("z", "xbc", "dt")},
    "conv1d": ("conv1d", "ssm_conv1d"),
    "decay.weight": ("A_log", "ssm_a"),
    "decay.bias": ("dt_bias", "ssm_dt.bias"),
    "skip": ("D", "ssm_d"),
    "norm": ("norm", "ssm_norm"),
    "out_proj": ("out_proj", "ssm_out"),
}


def safetensors_names(ours: str, theirs: str) -> dict[str, str]:
    """Within a layer, whose module has those names."""
    return {f"{ours}.{part}": f"{theirs}.{its}" for part, (its, _) in _PARTS.items()}


def gguf_names(ours: str) -> dict[str, str]:
    return {f"{ours}.{part}": its for part, (_, its) in _PARTS.items()}


def require_free_steps(config: dict[str, Any]) -> None:
    """transformers limits the time step in a prompt, but not in a reply."""
    low, high = config.get("time_step_limit") or (0, math.inf)
    if low or high not in (math.inf, {"__float__": "Infinity"}):
        raise ValueError("time_step_limit is not supported")
