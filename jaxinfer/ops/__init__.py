"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import (
    NO_TRANSFORM,
    SWIGLU,
    Activation,
    Adapters,
    AttentionParams,
    Backend,
    DeltaHeads,
    Gated,
    Gating,
    Input,
    Needs,
    Normed,
    Pages,
    QKTransform,
    StatePlace,
    merge_heads,
    rotate_start,
)
from jaxinfer.ops.selection import select_backend

__all__ = [
    "NO_TRANSFORM",
    "SWIGLU",
    "Activation",
    "Adapters",
    "AttentionParams",
    "Backend",
    "DeltaHeads",
    "Gated",
    "Gating",
    "Input",
    "Needs",
    "Normed",
    "Pages",
    "QKTransform",
    "StatePlace",
    "merge_heads",
    "rotate_start",
    "select_backend",
]
