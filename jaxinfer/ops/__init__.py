"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import (
    AS_GIVEN,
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
    Positioning,
    StatePlace,
    rotate_start,
    side_by_side,
)
from jaxinfer.ops.selection import select_backend

__all__ = [
    "AS_GIVEN",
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
    "Positioning",
    "StatePlace",
    "rotate_start",
    "select_backend",
    "side_by_side",
]
