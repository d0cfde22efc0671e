"""From a float model to one whose matrices are packed."""

from jaxinfer.converters.quantizing.formats import quantized

__all__ = ["quantized"]
