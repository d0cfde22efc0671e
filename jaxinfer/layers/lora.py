"""What a LoRA adapter adds to a linear map, and which maps may have one."""

from typing import Any

from flax import nnx
from numpy.typing import NDArray

from jaxinfer.layers.basic import Linear
from jaxinfer.layers.weights import modules

LoRAWeights = tuple[NDArray[Any], NDArray[Any]]  # [rank, inputs] and [rank, outputs]
HALVES = "down", "up"


def adaptable(model: nnx.Module) -> dict[str, Linear]:
    """All linear maps but the head."""
    return {name: m for name, m in modules(model) if isinstance(m, Linear) and name != "lm_head"}
