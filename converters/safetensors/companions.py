"""The tensors of a quantized module, which its reader takes as it needs them."""

from dataclasses import dataclass
from typing import Any

from jaxinfer.converters.safetensors.shards import Stored
from jaxinfer.errors import ModelError

FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Companions:
    codes: Stored
    module: str
    left: dict[str, Stored]
    config: dict[str, Any]  # the folder's `quantization_config`

    def take(self, *leaves: str) -> Stored:
        for leaf in leaves:
            if tensor := self.optional(leaf):
                return tensor
        raise ModelError(f"{self.codes.path}: {self.codes.name} lacks its {' or '.join(leaves)}")

    def optional(self, leaf: str) -> Stored | None:
        return self.left.pop(f"{self.module}.{leaf}", None)


def misfit(scales: Stored, codes: Stored) -> ModelError:
    return ModelError(
        f"{scales.path}: {scales.name} is {scales.type} {scales.shape}, which is not a supported "
        f"way to scale {codes.type} {codes.shape}"
    )
