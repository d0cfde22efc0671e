"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import Attending, Backend, Gated, Input, Normed, Pages
from jaxinfer.ops.selection import Needs, select_backend

__all__ = ["Attending", "Backend", "Gated", "Input", "Needs", "Normed", "Pages", "select_backend"]
