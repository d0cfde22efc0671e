"""Number formats for weights and for the KV cache. None of them belongs to a device."""

from jaxinfer.quant.affine import Affine
from jaxinfer.quant.floats import Floats
from jaxinfer.quant.tensor import Format, Tensor

__all__ = ["Affine", "Floats", "Format", "Tensor"]
