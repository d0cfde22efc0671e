"""A GGUF's RoPE, as `rope_parameters` would give it."""

import math
from collections.abc import Callable
from typing import Any

from jaxinfer.converters.gguf.blocks import read_tensor
from jaxinfer.converters.gguf.header import Header
from jaxinfer.errors import ModelError

# Tensors that hold one of its fields.
ROPE_TABLES = {
    "rope_freqs.weight": "factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}

_MAX_HEAD = 2**16

Get = Callable[..., Any]  # a key of the architecture, its type, and perhaps a default
Config = dict[str, Any]


def read_rope(header: Header, get: Get, head_dim: int) -> Config:
    rope = {
        "rope_type": get("rope.scaling.type", str, "linear"),
        "rope_theta": get("rope.freq_base", float, 10_000.0),
        "factor": get("rope.scaling.factor", float, get("rope.scale_linear", float, 0)) or 1.0,
        "original_max_position_embeddings": get("rope.scaling.original_context_length", int, None),
        "beta_fast": get("rope.scaling.yarn_beta_fast", float, None),
        "beta_slow": get("rope.scaling.yarn_beta_slow", float, None),
        "truncate": get("rope.scaling.yarn_truncate", bool, None),
        "attention_factor": get("rope.scaling.yarn_attn_factor", float, None),
        "partial_rotary_factor": get("rope.dimension_count", int, head_dim) / max(head_dim, 1),
    }
    if rope["rope_type"] == "none" or rope["factor"] == 1:
        rope["rope_type"] = "default"
    tables = {
        field: read_tensor(header.tensors[name]).decode().tolist()
        for name, field in ROPE_TABLES.items()
        if name in header.tensors
    }
    if tables:
        if rope["rope_type"] not in ("default", "longrope"):
            raise ModelError(f"{header.path} scales RoPE in two ways, which is not supported")
        rope |= tables | {"rope_type": "tabulated" if "factors" in tables else "longrope"}
        rope["attention_factor"] = 1.0
    return magnified(rope, get, head_dim)


def magnified(rope: Config, get: Get, head_dim: int) -> Config:
    """`attn_factor` multiplies the magnitude of any RoPE. A plain one has none, but a table has."""
    if (gain := get("rope.scaling.attn_factor", float, 1.0)) == 1:
        return rope
    factor = rope.get("factor", 1.0)
    if rope["rope_type"] in ("default", "linear"):
        pairs = min(get("rope.dimension_count", int, head_dim), _MAX_HEAD) // 2
        factors = [factor if rope["rope_type"] == "linear" else 1.0] * pairs
        return rope | {"rope_type": "tabulated", "factors": factors, "attention_factor": gain}
    magnitude = rope["attention_factor"] or 1 + 0.1 * math.log(max(factor, 1))
    return rope | {"attention_factor": gain * magnitude}
