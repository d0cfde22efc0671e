"""Where a model's networks run: the device, the kernels, and each rank's share of the weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from flax import nnx
from jax import Array

from jaxinfer.checkpoint import Bundle
from jaxinfer.errors import ModelError
from jaxinfer.layers.ranks import SINGLE_RANK, Ranks
from jaxinfer.layers.weights import Declared, declared_weights
from jaxinfer.ops import Backend
from jaxinfer.ops.store import Store, device_bytes
from jaxinfer.platform.console import progress
from jaxinfer.platform.device import Device
from jaxinfer.platform.machine import release_freed_memory
from jaxinfer.quant import Tensor
from jaxinfer.runtime.mesh import Mesh
from jaxinfer.runtime.sharding import Sharding


@dataclass(frozen=True, kw_only=True)
class NetworkPlan:
    """All that a model without a KV cache needs. Its sizes and arrays are those of one rank."""

    sharding: Sharding
    device: Device
    ops: Backend
    weights: Store
    cuda_graph: bool = True

    @staticmethod
    def on_one_device(
        bundle: Bundle, network: nnx.Module, device: Device, ops: Backend, cuda_graph: bool = True
    ) -> "NetworkPlan":
        check_tensors(bundle, declared_weights(network))
        (sharding := Sharding(bundle, SINGLE_RANK)).shard({"": network})
        weights = ops.store(sharding.shapes, {})
        return NetworkPlan(
            sharding=sharding, device=device, ops=ops, weights=weights, cuda_graph=cuda_graph
        )

    @property
    def bundle(self) -> Bundle:
        return self.sharding.bundle

    @property
    def ranks(self) -> Ranks:
        return self.sharding.ranks

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.device, self.ranks)

    @property
    def identity(self) -> str:
        """All that shapes the programs which run the networks."""
        return repr((self.bundle.info.family, self.bundle.info.config, self.sharding.shapes))

    @property
    def common_key(self) -> object:
        """What shapes every one of its programs."""
        return self.ops

    @property
    def weight_bytes(self) -> int:
        return device_bytes(self.weights)

    def load_weights(self) -> list[Array]:
        """For the ranks of this process."""
        here = self.mesh.here.items()
        filled = (self.weights.fill(self._read(rank), device) for rank, device in here)
        weights = list(map(self.mesh.join, zip(*filled, strict=True)))
        release_freed_memory()
        return weights

    def _read(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        with progress("Loading", len(self.sharding.declared)) as advance:
            for named in self.sharding.read(rank):
                yield named
                advance(1)


def check_tensors(bundle: Bundle, declared: Mapping[str, Declared]) -> None:
    if {n: w.shape for n, w in declared.items()} != {n: t.shape for n, t in bundle.tensors.items()}:
        raise ModelError(f"the tensors of {bundle.info.name} do not match its config")
