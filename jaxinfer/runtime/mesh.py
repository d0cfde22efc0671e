"""Running one rank's program on all ranks, some of which other processes may have.

On the devices, every array is each rank's own, and together they lie end to end. What a program
takes from the host as a NumPy array goes to all ranks alike.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.mlir import ir
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Lowered

from jaxinfer.layers.ranks import AXES, Ranks
from jaxinfer.ops.store import OnHost
from jaxinfer.platform.device import (
    ON_DEVICE,
    PINNED,
    Device,
    lowering_for,
    own_semantics,
    sharding_on,
)

# While it lowers a kernel, Mosaic keeps in a global whether one GPU thread runs the code at hand.
_lowering = threading.Lock()


class Mesh:
    def __init__(self, device: Device, ranks: Ranks) -> None:
        self._ranks, self._count, self._is_present = ranks, ranks.count, device.is_present
        self._device = device
        self._own = self._common = device.sharding
        self.here = {0: device.handle}  # the devices of this process, by rank
        if ranks.count > 1:
            mesh = jax.sharding.Mesh(np.reshape(device.peers, (ranks.pp, ranks.tp)), AXES)
            self._own = NamedSharding(mesh, PartitionSpec(AXES))
            self._common = NamedSharding(mesh, PartitionSpec())
            process = device.handle.process_index
            self.here = {n: d for n, d in enumerate(device.peers) if d.process_index == process}

    def lower(self, function: Callable[..., Any], arguments: Any, donate: Sequence[int]) -> Lowered:
        placed = jax.tree.map(self._placed, arguments)
        if isinstance(own := self._own, NamedSharding):
            specs = jax.tree.map(lambda x: x.sharding.spec, placed)
            each = partial(jax.shard_map, mesh=own.mesh, out_specs=own.spec, check_vma=False)
            function = each(function, in_specs=specs)
        leaves = [] if self._is_present else jax.tree.leaves(arguments)
        # From the end, as JAX may put constants before them.
        unmarked = [n - len(leaves) for n, x in enumerate(leaves) if isinstance(x, OnHost)]
        whole = jax.jit(
            function, donate_argnums=donate, out_shardings=own, keep_unused=bool(unmarked)
        )
        with _lowering, own_semantics(), lowering_for(self._device):
            lowered = whole.lower(*placed)
        return _pinning(lowered, unmarked) if unmarked else lowered

    def _placed(self, x: Any) -> ShapeDtypeStruct:
        if isinstance(x, np.ndarray | np.generic):
            return ShapeDtypeStruct(x.shape, x.dtype, sharding=self._common)
        own = self._own.with_memory_kind(PINNED) if isinstance(x, OnHost) else self._own
        return ShapeDtypeStruct(self._whole(x.shape), x.dtype, sharding=own)

    def _whole(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self._count == 1 else (shape[0] * self._count, *shape[1:])

    def greet(self) -> None:
        """Connects the ranks, which they would otherwise first try in a user's request."""

        def exchange(x: Array) -> list[Array]:
            x += jax.lax.axis_index(AXES)  # or XLA would know the sums
            return [self._ranks.send_to_next(x, 0), *(jax.lax.psum(x, axis) for axis in AXES)]

        if self._ranks.count > 1:
            ones = np.ones(1, np.float32)
            jax.block_until_ready(self.lower(exchange, (ones,), ()).compile()(ones))

    def as_one_rank(self, results: Any) -> Any:
        """The shapes of a compiled program's results."""
        return jax.tree.map(
            lambda x: ShapeDtypeStruct((x.shape[0] // self._count, *x.shape[1:]), x.dtype), results
        )

    def join(self, parts: Sequence[Any]) -> Array:
        """From an array for each rank that is here."""
        memory = PINNED if all(map(_is_pinned, parts)) else ON_DEVICE
        pairs = zip(parts, self.here.values(), strict=True)
        placed = [jax.device_put(x, sharding_on(at, memory), may_alias=True) for x, at in pairs]
        if self._count == 1:
            return placed[0]
        shape = self._whole(placed[0].shape)
        own = self._own.with_memory_kind(memory)
        return jax.make_array_from_single_device_arrays(shape, own, placed)

    def split(self, array: Array) -> list[Array]:
        """The inverse of `join`."""
        if self._count == 1:
            return [array]
        by_device = {shard.device: shard.data for shard in array.addressable_shards}
        return [by_device[device] for device in self.here.values()]

    def first(self, array: Array) -> Array:
        """For results that all ranks have alike."""
        return self.split(array)[0]


def _pinning(lowered: Lowered, arguments: Sequence[int]) -> Lowered:
    """A GPU that is only described has no kinds of memory, so JAX has not marked those."""
    module: Any = lowered.compiler_ir()
    with module.context:
        main: Any = ir.SymbolTable(module.operation)["main"]
        marks = [{its.name: its.attr for its in attributes} for attributes in main.arg_attrs]
        for n in arguments:
            marks[n]["mhlo.memory_kind"] = ir.StringAttr.get(PINNED)
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(its) for its in marks])
    return lowered


def _is_pinned(array: Any) -> bool:
    return isinstance(array, Array) and array.sharding.memory_kind == PINNED
