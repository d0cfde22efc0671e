"""Random weights made on the device, already packed. Repacking billions would take a minute."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.checkpoint.bundle import TensorInfo
from jaxinfer.converters.random_weights import with_random_values
from jaxinfer.ops.store import SeparateArrays, Store
from jaxinfer.quant import Tensor
from jaxinfer.quant.tensor import flat_shape
from jaxinfer.runtime.plan import Plan

_ROWS, _EXPERTS = 256, 2  # of a sample, which so needs no padding in any layout


class Tiled(Store):
    """A `Store` like a plan's. It packs a sample of each matrix, and the device repeats that."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.arrays = plan, plan.weights.arrays

    def bytes_of(self, name: str) -> int:
        return self._plan.weights.bytes_of(name)

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return self._plan.weights.open(arrays)

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: Any) -> list[Array]:
        """The given tensors are never read."""
        plan = self._plan
        assert isinstance(plan.weights, SeparateArrays)
        shapes = {
            name: (its, _sample(shape)) for name, (its, shape) in plan.sharding.shapes.items()
        }
        flat = {
            name: TensorInfo(its, flat_shape(shape, 1)) for name, (its, shape) in shapes.items()
        }
        values = with_random_values(plan.bundle.info, flat).read_tensors()
        samples = plan.weights.with_shapes(shapes).fill(values, device)
        return [
            sample if sample.shape == like.shape else _tiled(sample, like.shape, seed)
            for seed, (sample, like) in enumerate(zip(samples, self.arrays, strict=True))
        ]


def with_tiled_weights(plan: Plan) -> Plan:
    return replace(plan, weights=Tiled(plan))


def _sample(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 1:
        return shape
    *experts, rows, columns = shape
    return *(min(count, _EXPERTS) for count in experts), min(rows, _ROWS), columns


@partial(jax.jit, static_argnames="shape")
def _tiled(sample: Array, shape: tuple[int, ...], seed: int) -> Array:
    """Floats are varied, or a head's repeated rows would tie for every token."""
    for axis, (size, wanted) in enumerate(zip(sample.shape, shape, strict=True)):
        if size != wanted:
            sample = jnp.take(sample, jnp.arange(wanted) % size, axis, mode="clip")
    if not jnp.issubdtype(sample.dtype, jnp.floating) or sample.dtype.itemsize == 1:
        return sample
    factors = jax.random.uniform(jax.random.key(seed), shape, minval=0.5, maxval=1.5)
    return (sample * factors).astype(sample.dtype)
