"""Where a model's weights are kept, and how a compiled program finds them there."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.device import PINNED, sharding_on
from jaxinfer.quant import Format, Tensor
from jaxinfer.quant.tensor import total_bytes

# By name, with experts on an axis of their own.
Shapes = Mapping[str, tuple[Format, tuple[int, ...]]]
# Of weights that one stage alone has. Those of different stages may take the same place.
Stages = Mapping[str, int]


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
    """An array for each part of each weight."""

    def __init__(
        self, shapes: Shapes, stages: Stages, arranger: Arranger, on_host: Container[str] = ()
    ) -> None:
        self._shapes, self._stages, self._arranger = shapes, stages, arranger
        self._weights = {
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

        self._places = {n: jax.tree.map(partial(place, n), w) for n, w in self._weights.items()}
        self.arrays = [OnHost(x.shape, x.dtype) if is_left else x for x, is_left, *_ in numbers]

    def with_on_host(self, names: Container[str]) -> "SeparateArrays":
        return SeparateArrays(self._shapes, self._stages, self._arranger, names)

    def bytes_of(self, name: str) -> int:
        return total_bytes(jax.tree.leaves(self._weights[name]))

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        arrays: dict[int, Array] = {}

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
            pairs = zip(*map(jax.tree.leaves, (self._places[name], host)), strict=True)
            arrays |= {place: put(place, values) for place, values in pairs}
        return [
            arrays[n] if n in arrays else put(n, np.zeros(like.shape, like.dtype))
            for n, like in enumerate(self.arrays)
        ]

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return jax.tree.map(lambda place: arrays[place], self._places)
