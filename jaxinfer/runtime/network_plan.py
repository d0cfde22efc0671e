"""Where a model's networks run: the device, the kernels, and each rank's share of the weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from jax import Array

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.layers.ranks import Ranks
from jaxinfer.ops import Backend
from jaxinfer.ops.store import Changes, Store, device_bytes
from jaxinfer.platform.console import progress
from jaxinfer.platform.device import Device
from jaxinfer.platform.machine import release_freed_memory
from jaxinfer.quant import Tensor
from jaxinfer.quant.pieces import Piece, take
from jaxinfer.runtime.mesh import Mesh
from jaxinfer.runtime.packed_weights import PackedWeights

if TYPE_CHECKING:
    from jaxinfer.runtime.sharding import Sharding


class Networks:
    """The Flax modules, which are built once tracing or packing needs them."""

    def __init__(self, build: Callable[[], Sharding]) -> None:
        self._build, self._lock = cache(build), threading.Lock()

    def get(self) -> Sharding:
        with self._lock:
            return self._build()


@dataclass(frozen=True, kw_only=True)
class NetworkPlan:
    """All that a model without a KV cache needs. Its sizes and arrays are those of one rank."""

    bundle: Bundle
    ranks: Ranks
    device: Device
    ops: Backend
    weights: Store
    networks_key: str  # `Sharding.key`
    networks: Networks
    cuda_graph: bool = True

    @property
    def sharding(self) -> Sharding:
        return self.networks.get()

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.device, self.ranks)

    @property
    def identity(self) -> str:
        """All that shapes the programs which run the networks."""
        return self.networks_key

    @property
    def common_key(self) -> object:
        """What shapes every one of its programs."""
        return self.ops

    @property
    def weight_bytes(self) -> int:
        return device_bytes(self.weights)

    def load_weights(self) -> list[Array]:
        """For the ranks of this process."""
        each = (self._load(rank, device) for rank, device in self.mesh.here.items())
        weights = list(map(self.mesh.join, zip(*each, strict=True)))
        release_freed_memory()
        return weights

    def rewrite_weights(self, arrays: Sequence[Array], changes: Changes) -> list[Array]:
        """The changes are whole weights, in the formats of the bundle."""

        def of_rank(rank: int) -> Changes:
            if self.ranks.count == 1:
                return changes
            pieces = self.sharding.pieces(rank)
            return {n: partial(_piece, changes[n], pieces[n]) for n in changes if n in pieces}

        return self._by_rank(
            arrays, lambda own, rank, device: self.weights.rewritten(own, of_rank(rank), device)
        )

    def restore_weights(self, arrays: Sequence[Array]) -> list[Array]:
        """The inverse of `Store.offloaded`."""
        return self._by_rank(arrays, lambda own, _, at: self.weights.place(enumerate(own), at))

    def _by_rank(self, arrays: Sequence[Array], change: Callable[..., list[Array]]) -> list[Array]:
        mesh = self.mesh
        held = zip(zip(*map(mesh.split, arrays), strict=True), mesh.here.items(), strict=True)
        return list(map(mesh.join, zip(*(change(own, *at) for own, at in held), strict=True)))

    def _load(self, rank: int, device: Any) -> list[Array]:
        if not (stamp := self.bundle.stamp):
            return self.weights.fill(self._read(rank), device)
        packed = PackedWeights(self.weights, stamp, (self.networks_key, self.ranks), rank)
        return packed.load(lambda: self.weights.pack(self._read(rank)), device)

    def _read(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        with progress("Packing the weights", len(self.sharding.declared)) as advance:
            for named in self.sharding.read(rank):
                yield named
                advance(1)


def _piece(read: Callable[[], Tensor], piece: Piece) -> Tensor:
    return take(read(), piece)
