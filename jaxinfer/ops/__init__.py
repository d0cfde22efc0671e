"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import (
    Activation,
    Adapters,
    Attending,
    Backend,
    DeltaHeads,
    Gated,
    Input,
    Normed,
    Pages,
    StatePlace,
)
from jaxinfer.ops.selection import Needs, select_backend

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
