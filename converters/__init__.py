"""Reading other people's model files, and writing them as checkpoints."""

from jaxinfer.converters.conversion import convert, read_model, source_settings

__all__ = ["convert", "read_model", "source_settings"]
