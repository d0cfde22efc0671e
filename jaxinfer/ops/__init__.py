"""The operations that models are made of: a plain-JAX reference for each, and faster kernels."""

from jaxinfer.ops.backend import Backend, Pages
from jaxinfer.ops.selection import select_backend

__all__ = ["Backend", "Pages", "select_backend"]
