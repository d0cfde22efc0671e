"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import (
    SWIGLU,
    Activation,
    Adapters,
    Attending,
    Backend,
    DeltaHeads,
    Gated,
    Gating,
    Input,
    Needs,
    Normed,
    Pages,
    StatePlace,
)
from jaxinfer.ops.selection import select_backend

__all__ = [
    "SWIGLU",
    "Activation",
    "Adapters",
    "Attending",
    "Backend",
    "DeltaHeads",
    "Gated",
    "Gating",
    "Input",
    "Needs",
    "Normed",
    "Pages",
    "StatePlace",
    "select_backend",
]
