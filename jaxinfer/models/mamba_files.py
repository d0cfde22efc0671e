"""What the files of the families with Mamba-2 layers have in common."""

from typing import Any

import numpy as np

from jaxinfer.models.names import MINUS_EXP

KINDS = {"mamba": "linear_attention", "attention": "full_attention"}  # of layer, by older names
VALUES = {"A_log$": MINUS_EXP}

_LARGEST = float(np.finfo(np.float32).max)  # JSON has no infinity, so some configs say 1e308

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
    for key in ("time_step_limit", "mamba_dt_limit"):
        low, high = config.get(key) or (0, _LARGEST)
        if low or (high != {"__float__": "Infinity"} and high < _LARGEST):
            raise ValueError(f"{key} is not supported")
