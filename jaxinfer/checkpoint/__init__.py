"""A model's weights and all that goes with them, in memory and as an Orbax checkpoint."""

from jaxinfer.checkpoint.bundle import (
    TABLES,
    Bundle,
    GenerationDefaults,
    ModelInfo,
    Origin,
    TensorInfo,
    shape_of,
)
from jaxinfer.checkpoint.manifest import is_checkpoint
from jaxinfer.checkpoint.reader import checksum, read_checkpoint
from jaxinfer.checkpoint.writer import write_checkpoint

__all__ = [
    "TABLES",
    "Bundle",
    "GenerationDefaults",
    "ModelInfo",
    "Origin",
    "TensorInfo",
    "checksum",
    "is_checkpoint",
    "read_checkpoint",
    "shape_of",
    "write_checkpoint",
]
