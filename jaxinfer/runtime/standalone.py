"""A network with no paged cache: its kernels, weights and programs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from flax import nnx
from jax import Array
from jax.stages import Compiled

from jaxinfer.checkpoint import Bundle
from jaxinfer.device import Device
from jaxinfer.errors import ModelError
from jaxinfer.layers.ranks import ALONE, Ranks
from jaxinfer.layers.weights import bind, declared_weights
from jaxinfer.ops import Backend
from jaxinfer.ops.store import Store
from jaxinfer.runtime.compiler import Compiler
from jaxinfer.runtime.mesh import Mesh

N = TypeVar("N", bound=nnx.Module)


@dataclass(frozen=True)
class Standalone(Generic[N]):
    bundle: Bundle
    network: N
    device: Device
    ops: Backend
    cuda_graph: bool = True
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        declared = {name: weight.shape for name, weight in declared_weights(self.network).items()}
        if declared != {name: tensor.shape for name, tensor in self.bundle.tensors.items()}:
            raise ModelError(f"the tensors of {self.bundle.info.name} do not match its config")

    @cached_property
    def weights(self) -> Store:
        return self.ops.store({n: (t.format, t.shape) for n, t in self.bundle.tensors.items()}, {})

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.device, self.ranks)

    @cached_property
    def common_key(self) -> object:
        return self.ops, self.bundle.info.family, self.bundle.info.config, self.bundle.tensors

    def load(self) -> list[Array]:
        return self.weights.fill(self.bundle.read_tensors(), self.device.handle)


class StandalonePrograms(Compiler[Standalone[N]]):
    def of(self, name: str, key: object, function: Callable[..., Any], *shapes: Any) -> Compiled:
        """`function` takes the network, and the program its weights, before those arguments."""
        plan = self.plan

        def run(stored: Any, *arguments: Any) -> Any:
            return function(bind(plan.network, plan.weights.open(stored)), *arguments)

        return self.get((name, key), name, run, lambda: (plan.weights.arrays, *shapes))
