"""Room for low-rank adapters: one array of fixed shape, so that loading one compiles nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.layers.lora import HALVES, LoRAWeights, adaptable
from jaxinfer.quant.pieces import Piece

if TYPE_CHECKING:
    from jaxinfer.models.family import LanguageModel


def own_adapter(bundle: Bundle) -> dict[str, LoRAWeights]:
    """One that came with a model."""
    halves = {name: tensor.decode() for name, tensor in bundle.read_tensors()}
    modules = {name.rpartition(".")[0] for name in halves}
    return {m: (halves[f"{m}.{HALVES[0]}"], halves[f"{m}.{HALVES[1]}"]) for m in modules}


def share_of(
    adapter: Mapping[str, LoRAWeights], maps: Mapping[str, Piece], share: int
) -> dict[str, LoRAWeights]:
    """For a rank that has just some outputs or inputs of those linear maps."""

    def cut(half: NDArray[Any], held: NDArray[Any] | None) -> NDArray[Any]:
        return half if held is None else half[:, held[share]] * (held[share] >= 0)

    pieces = ((name, halves, maps.get(name, Piece())) for name, halves in adapter.items())
    return {n: (cut(down, p.columns), cut(up, p.rows)) for n, (down, up), p in pieces}


@dataclass(frozen=True)
class LoRAPool:
    """`Adapters` in ops/backend.py has the layout."""

    slots: int
    rank: int
    floats: int  # of a slot

    @staticmethod
    def install(model: LanguageModel, slots: int, rank: int) -> LoRAPool:
        """Tells each linear map where its part of a slot is."""
        floats = 0
        for linear in adaptable(model).values() if slots else ():
            linear.adapter_offset = floats
            floats += 1 + rank * (linear.inputs[1] + linear.outputs[1])
        return LoRAPool(slots, rank, floats)

    @property
    def array(self) -> ShapeDtypeStruct | None:
        return ShapeDtypeStruct((self.slots, self.floats), np.float32) if self.slots else None

    @property
    def bytes(self) -> int:
        return 4 * self.slots * self.floats

    def pack(self, model: LanguageModel, adapter: Mapping[str, LoRAWeights]) -> NDArray[np.float32]:
        slot, linears = np.zeros(self.floats, np.float32), adaptable(model)
        for name, (down, up) in adapter.items():
            rest = slot[linears[name].adapter_offset :]
            rest[0] = len(down)
            rest[1:][: down.size] = down.ravel()
            rest[1 + self.rank * down.shape[1] :][: up.size] = up.ravel()
        return slot
