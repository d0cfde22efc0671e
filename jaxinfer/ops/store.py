"""Where a model's weights are kept, and how a compiled program finds them there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.quant import Format, Tensor
from jaxinfer.quant.tensor import total_bytes

Shapes = Mapping[
    str, tuple[Format, tuple[int, ...]]
]  # by name, with experts on an axis of their own


class Store(Protocol):
    arrays: list[ShapeDtypeStruct]  # that a program takes

    def bytes_of(self, name: str) -> int: ...

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        """Repacks the weights for the kernels. One at a time is held twice."""

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """By name, a `Tensor` for each matrix, and each vector in float32."""


class Arranger(Protocol):
    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        """The arrays that `arrange` gives for such a matrix."""

    def arrange(self, matrix: Tensor) -> dict[str, NDArray[Any]]:
        """Repacks a matrix on the host into the layout that the kernels read."""


class SeparateArrays:
    """An array for each part of each weight."""

    def __init__(self, shapes: Shapes, arranger: Arranger) -> None:
        self._arranger = arranger
        self._weights = {
            name: ShapeDtypeStruct(shape, np.float32)
            if len(shape) == 1
            else Tensor(format, shape, arranger.layout(format, shape))
            for name, (format, shape) in shapes.items()
        }
        self.arrays, self._tree = jax.tree.flatten(self._weights)

    def bytes_of(self, name: str) -> int:
        return total_bytes(jax.tree.leaves(self._weights[name]))

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        weights = {}
        for name, tensor in tensors:
            if len(tensor.shape) == 1:
                host = tensor.decode()
            else:
                matrix = replace(tensor, shape=self._weights[name].shape)
                host = replace(matrix, parts=self._arranger.arrange(matrix))
            weights[name] = jax.device_put(host, device, may_alias=True)
        return jax.tree.leaves(weights)

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return jax.tree.unflatten(self._tree, arrays)
