"""Number formats for weights and for the KV cache. None of them belongs to a device."""

from jaxinfer.quant.affine import Affine
from jaxinfer.quant.float8 import Float8
from jaxinfer.quant.floats import Floats
from jaxinfer.quant.nvfp4 import NVFP4
from jaxinfer.quant.table import Table
from jaxinfer.quant.tensor import Format, Tensor

__all__ = ["NVFP4", "Affine", "Float8", "Floats", "Format", "Table", "Tensor"]
