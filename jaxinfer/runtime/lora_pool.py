"""Room for low-rank adapters: one array of fixed shape, so that loading one compiles nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.layers.lora import HALVES, LoRAWeights, adaptable
from jaxinfer.ops.backend import ADAPTER_HEADER
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.pieces import Piece

if TYPE_CHECKING:
    from jaxinfer.runtime.sharding import Sharding


class OwnAdapter(NamedTuple):
    """One that came with a model."""

    bundle: Bundle
    prefix: str

    @property
    def rank(self) -> int:
        """It is 0 if there is none."""
        return max(
            (t.shape[0] for t in self.bundle.within(self.prefix).tensors.values()), default=0
        )

    def read(self) -> dict[str, LoRAWeights]:
        halves = {
            n: tensor.decode() for n, tensor in self.bundle.within(self.prefix).read_tensors()
        }
        modules = {name.rpartition(".")[0] for name in halves}
        return {m: (halves[f"{m}.{HALVES[0]}"], halves[f"{m}.{HALVES[1]}"]) for m in modules}


@dataclass(frozen=True)
class LoRAPool:
    """`Adapters` in ops/backend.py has the layout."""

    slots: int
    rank: int
    floats: int  # of a slot
    dtype: str
    offsets: Mapping[str, int] = field(repr=False)  # of each linear map in a slot
    pieces: Mapping[str, Piece] = field(repr=False)  # `Sharding.maps`

    @staticmethod
    def install(sharding: Sharding, slots: int, rank: int, dtype: str) -> LoRAPool:
        """Tells each linear map where its part of a slot is."""
        floats, offsets = 0, {}
        for name, linear in adaptable(sharding.networks[""]).items() if slots else ():
            linear.adapter_offset = offsets[name] = floats
            floats += ADAPTER_HEADER + rank * (linear.inputs[1] + linear.outputs[1])
        pieces = {name: sharding.maps[name] for name in offsets if name in sharding.maps}
        return LoRAPool(slots, rank, floats, dtype, offsets, pieces)

    @property
    def array(self) -> ShapeDtypeStruct | None:
        return ShapeDtypeStruct((self.slots, self.floats), self.dtype) if self.slots else None

    @property
    def bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * self.slots * self.floats

    def pack(self, adapter: Mapping[str, LoRAWeights], share: int, old: Any = None) -> Any:
        """For a rank that may have just some outputs or inputs of the linear maps.

        Other maps keep what they have in the `old` slot, which also says where this is done.
        """
        old = np.zeros(self.floats, self.dtype) if old is None else old
        xp, parts = numpy_for(old), []

        def flat(half: Any, held: NDArray[Any] | None) -> Any:
            own = half if held is None else half[:, held[share]] * (held[share] >= 0)
            return xp.pad(own.astype(self.dtype), ((0, self.rank - len(own)), (0, 0))).ravel()

        ends = [*self.offsets.values(), self.floats][1:]
        for (name, start), end in zip(self.offsets.items(), ends, strict=True):
            if name not in adapter:
                parts.append(old[start:end])
                continue
            (down, up), piece = adapter[name], self.pieces.get(name, Piece())
            header = np.zeros(ADAPTER_HEADER, self.dtype)
            header[:2] = len(down) // 256 * 256, len(down) % 256  # each is exact in bfloat16
            parts += [header, flat(down, piece.columns), flat(up, piece.rows)]
        return xp.concatenate(parts)
