"""What a LoRA adapter adds to a linear map, and which maps may have one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from jaxinfer.layers.weights import modules

if TYPE_CHECKING:
    from flax import nnx

    from jaxinfer.layers.basic import Linear

LoRAWeights = tuple[NDArray[Any], NDArray[Any]]  # [rank, inputs] and [rank, outputs]
HALVES = "down", "up"


def adaptable(model: nnx.Module) -> dict[str, Linear]:
    """All linear maps but the head."""
    from jaxinfer.layers.basic import Linear

    return {name: m for name, m in modules(model) if isinstance(m, Linear) and name != "lm_head"}
