"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import (
    Activation,
    Adapters,
    Attending,
    Backend,
    DeltaHeads,
    Gated,
    Input,
    Needs,
    Normed,
    Pages,
    StatePlace,
)
from jaxinfer.ops.selection import select_backend

__all__ = [
    "Activation",
    "Adapters",
    "Attending",
    "Backend",
    "DeltaHeads",
    "Gated",
    "Input",
    "Needs",
    "Normed",
    "Pages",
    "StatePlace",
    "select_backend",
]
