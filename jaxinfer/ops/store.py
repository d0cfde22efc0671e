"""Where a model's weights are kept, and how a compiled program finds them there."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.platform.device import PINNED, sharding_on
from jaxinfer.quant import Format, Tensor
from jaxinfer.quant.tensor import total_bytes

# By name, with experts on an axis of their own.
Shapes = Mapping[str, tuple[Format, tuple[int, ...]]]
# Of weights that one stage alone has. Those of different stages may take the same place.
Stages = Mapping[str, int]
# The names of matrices that take the same input, which one product can serve.
Joins = Sequence[Sequence[str]]

_JOINED_ROWS = 8  # the tensor cores want a multiple


class OnHost(ShapeDtypeStruct):
    """Of an array in the host's pinned memory, which a GPU can read."""


class Store(Protocol):
    arrays: list[ShapeDtypeStruct]  # that a program takes

    def bytes_of(self, name: str) -> int: ...

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        """Repacks the weights for the kernels. One at a time is held twice."""

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """By name, a `Tensor` for each matrix, and each vector in float32."""


def device_bytes(store: Store) -> int:
    return total_bytes(array for array in store.arrays if not isinstance(array, OnHost))


class Arranger(Protocol):
    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        """The arrays that `arrange` gives for such a matrix."""

    def arrange(self, matrix: Tensor) -> dict[str, NDArray[Any]]:
        """Repacks a matrix on the host into the layout that the kernels read."""


class SeparateArrays:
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

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        arrays: dict[int, Array] = {}
        waiting: dict[str, NDArray[Any]] = {}  # for the others that they are joined with

        def put(place: int, values: Any) -> Array:
            where = (
                sharding_on(device, PINNED) if isinstance(self.arrays[place], OnHost) else device
            )
            return jax.device_put(values, where, may_alias=True)

        for name, tensor in tensors:
            if len(tensor.shape) == 1:
                host = tensor.decode()
            else:
                matrix = replace(tensor, shape=self._weights[name].shape)
                host = replace(matrix, parts=self._arranger.arrange(matrix))
            places, parts = map(jax.tree.leaves, (self._places[name], host))
            if names := self._joined.get(name):
                (waiting[name],) = parts
                if not waiting.keys() >= set(names):
                    continue
                whole = np.zeros((like := self.arrays[places[0]]).shape, like.dtype)
                for other in names:
                    first, part = self._places[other].first_row, waiting.pop(other)
                    whole[first : first + len(part)] = part
                parts = [whole]
            pairs = zip(places, parts, strict=True)
            arrays |= {place: put(place, values) for place, values in pairs}
        return [
            arrays[n] if n in arrays else put(n, np.zeros(like.shape, like.dtype))
            for n, like in enumerate(self.arrays)
        ]

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return jax.tree.map(lambda place: arrays[place], self._places)
