"""The same functions pack weights with NumPy on the host, and with JAX on a device."""

from typing import Any


def numpy_for(array: Any) -> Any:
    """`numpy` or `jax.numpy`."""
    return array.__array_namespace__()
