"""Where a model's weights are kept, and how a compiled program finds them there."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.platform.device import ON_DEVICE, PINNED, sharding_on
from jaxinfer.quant import Format, Tensor
from jaxinfer.quant.tensor import total_bytes

# By name, with experts on an axis of their own.
Shapes = Mapping[str, tuple[Format, tuple[int, ...]]]
# Of weights that one stage alone has. Those of different stages may take the same place.
Stages = Mapping[str, int]
# The names of matrices that take the same input, which one product can serve.
Joins = Sequence[Sequence[str]]
# All of a store's arrays on the host, each with its index, in any order.
Packed = Iterator[tuple[int, Any]]
# New values for some weights, each of which is made when it is asked for.
Changes = Mapping[str, Callable[[], Tensor]]

_JOINED_ROWS = 8  # the tensor cores want a multiple


class OnHost(ShapeDtypeStruct):
    """Of an array in the host's pinned memory, which a GPU can read."""


class Store:
    arrays: list[ShapeDtypeStruct]  # that a program takes
    layout_key: object  # all that decides what lies where in those

    def bytes_of(self, name: str) -> int:
        raise NotImplementedError

    def pack(self, tensors: Iterable[tuple[str, Tensor]]) -> Packed:
        """Repacks the weights for the kernels. One at a time is held twice."""
        raise NotImplementedError

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """By name, a `Tensor` for each matrix, and each vector in float32."""
        raise NotImplementedError

    def bring(self, array: Any, device: Any) -> Any:
        """A caller's array, where `rewritten` would work on it. It may be the very same."""
        raise NotImplementedError

    def rewritten(self, arrays: Sequence[Array], changes: Changes, device: Any) -> list[Array]:
        """With those weights changed. The old arrays stay whole, as requests may be using them."""
        raise NotImplementedError

    def offloaded(self, arrays: Sequence[Array]) -> list[Array]:
        """In the host's memory."""
        raise NotImplementedError

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        return self.place(self.pack(tensors), device)

    def place(self, packed: Packed, device: Any) -> list[Array]:
        """A CPU takes them where they are."""
        placed = {index: self._placed(index, values, device) for index, values in packed}
        return [placed[index] for index in range(len(self.arrays))]

    def _placed(self, index: int, values: Any, device: Any) -> Array:
        memory = PINNED if isinstance(self.arrays[index], OnHost) else ON_DEVICE
        return jax.device_put(values, sharding_on(device, memory), may_alias=True)


def device_bytes(store: Store) -> int:
    return total_bytes(array for array in store.arrays if not isinstance(array, OnHost))


class Arranger(Protocol):
    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        """The arrays that `arrange` gives for such a matrix."""

    def arrange(self, matrix: Tensor) -> dict[str, Any]:
        """Repacks a matrix into the layout that the kernels read, on the host or when traced."""


def _arranged(arranger: Arranger, tensor: Tensor) -> list[Any]:
    """Its parts, in the order of their places."""
    return (
        [tensor.decode()] if len(tensor.shape) == 1 else jax.tree.leaves(arranger.arrange(tensor))
    )


_arranged_on_device = jax.jit(_arranged, static_argnums=0)


class SeparateArrays(Store):
    """An array for each part of each weight. Float matrices that are joined share theirs."""

    def __init__(
        self,
        shapes: Shapes,
        stages: Stages,
        joins: Joins,
        arranger: Arranger,
        on_host: Container[str] = (),
    ) -> None:
        self._shapes, self._stages, self._joins, self._arranger = shapes, stages, joins, arranger
        self._weights: dict[str, Any] = {
            name: ShapeDtypeStruct(shape, np.float32)
            if len(shape) == 1
            else Tensor(format, shape, arranger.layout(format, shape))
            for name, (format, shape) in shapes.items()
        }
        numbers, seen = dict[Any, int](), Counter[Any]()

        def place(name: str, like: ShapeDtypeStruct) -> int:
            kind = like, name in on_host
            seen[stages.get(name), kind] += 1
            key = *kind, name in stages, seen[stages.get(name), kind]
            return numbers.setdefault(key, len(numbers))

        floats = ([n for n in names if "operand" in self._weights[n].parts] for names in joins)
        self._places: dict[str, Any] = {}
        self._joined = {name: names for names in floats if len(names) > 1 for name in names}
        for name, weight in self._weights.items():
            if name not in self._joined:
                self._places[name] = jax.tree.map(partial(place, name), weight)
            elif name not in self._places:
                self._places |= self._join(self._joined[name], partial(place, name))
        self.arrays = [OnHost(x.shape, x.dtype) if is_left else x for x, is_left, *_ in numbers]
        self.layout_key = shapes, self._places, arranger

    def _join(
        self, names: list[str], place: Callable[[ShapeDtypeStruct], int]
    ) -> dict[str, Tensor]:
        matrices = [self._weights[name] for name in names]
        *firsts, rows = accumulate((matrix.shape[0] for matrix in matrices), initial=0)
        like = matrices[0].parts["operand"]
        whole = ShapeDtypeStruct((rows + -rows % _JOINED_ROWS, like.shape[1]), like.dtype)
        parts = {"operand": place(whole)}
        each = zip(names, matrices, firsts, strict=True)
        return {name: replace(its, parts=parts, first_row=first) for name, its, first in each}

    def with_shapes(self, shapes: Shapes) -> "SeparateArrays":
        return SeparateArrays(shapes, self._stages, self._joins, self._arranger)

    def with_on_host(self, names: Container[str]) -> "SeparateArrays":
        return SeparateArrays(self._shapes, self._stages, self._joins, self._arranger, names)

    def bytes_of(self, name: str) -> int:
        return total_bytes(jax.tree.leaves(self._weights[name]))

    def pack(self, tensors: Iterable[tuple[str, Tensor]]) -> Packed:
        unfilled = set(range(len(self.arrays)))
        waiting: dict[str, NDArray[Any]] = {}  # for the others that they are joined with
        for name, tensor in tensors:
            places = jax.tree.leaves(self._places[name])
            parts = _arranged(self._arranger, replace(tensor, shape=self._shapes[name][1]))
            if names := self._joined.get(name):
                (waiting[name],) = parts
                if not waiting.keys() >= set(names):
                    continue
                whole = np.zeros((like := self.arrays[places[0]]).shape, like.dtype)
                for other in names:
                    first, part = self._places[other].first_row, waiting.pop(other)
                    whole[first : first + len(part)] = part
                parts = [whole]
            unfilled -= set(places)
            yield from zip(places, parts, strict=True)
        for index in unfilled:
            yield index, np.zeros(self.arrays[index].shape, self.arrays[index].dtype)

    def bring(self, array: Any, device: Any) -> Any:
        return jax.device_put(array, sharding_on(device, ON_DEVICE))

    def rewritten(self, arrays: Sequence[Array], changes: Changes, device: Any) -> list[Array]:
        new = list(arrays)
        for name, read in changes.items():
            tensor = replace(self.bring(read(), device), shape=self._shapes[name][1])
            parts = _arranged_on_device(self._arranger, tensor)
            for index, part in zip(jax.tree.leaves(self._places[name]), parts, strict=True):
                if name in self._joined:
                    whole, first = self.bring(new[index], device), self._places[name].first_row
                    part = jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)
                # Waiting keeps the temporaries of one weight from outliving it.
                new[index] = self._placed(index, part, device).block_until_ready()
        return new

    def offloaded(self, arrays: Sequence[Array]) -> list[Array]:
        moved = [jax.device_put(x, x.sharding.with_memory_kind(PINNED)) for x in arrays]
        return jax.block_until_ready(moved)

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return jax.tree.map(lambda place: arrays[place], self._places)
