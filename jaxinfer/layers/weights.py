"""Modules declare their weights. The values arrive later, as arguments of a compiled program.

The runtime imports this on a warm start too, which has no use for Flax.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from flax import nnx

M = TypeVar("M", bound="nnx.Module")


@dataclass(frozen=True)
class Declared:
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # what each axis means, which decides how it may be sharded
    experts: int = 0  # if its rows are those of so many matrices

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        if not self.experts:
            return self.shape
        return self.experts, self.shape[0] // self.experts, self.shape[1]

    @property
    def turned(self) -> Declared:
        """Of a stack, with each matrix transposed."""
        experts, rows, columns = self.stacked_shape
        return Declared((experts * columns, rows), self.axes[::-1], experts)


def declare(*axes: tuple[str, int], experts: int = 0) -> nnx.Param[Any]:
    """A weight, from the name and size of each axis.

    Once bound, a matrix is a `Tensor`, and a vector is whatever `jnp.asarray` makes float32 of.
    """
    from flax import nnx

    names, (rows, *columns) = zip(*axes, strict=True)
    return nnx.Param(Declared((rows * (experts or 1), *columns), names, experts))


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def declared_weights(model: nnx.Module, prefix: str = "") -> dict[str, Declared]:
    """By dotted attribute path, such as `layers.0.mlp.up_proj.weight`."""
    from flax import nnx

    state = nnx.to_flat_state(nnx.state(model))
    return {prefix + _name(path): param.get_value() for path, param in state}


def modules(model: nnx.Module, prefix: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """All that a model contains, by dotted path, in the order in which they were made."""
    from flax import nnx

    for name, child in enumerate(model) if isinstance(model, nnx.List) else vars(model).items():
        if isinstance(child, nnx.Module):
            yield f"{prefix}{name}", child
            yield from modules(child, f"{prefix}{name}.")


def bind(model: M, weights: Mapping[str, Any], prefix: str = "") -> M:
    """A copy of `model` that holds these weights."""
    from flax import nnx

    graph, state = nnx.split(model)
    bound = nnx.map_state(lambda path, _: nnx.Param(weights[prefix + _name(path)]), state)
    return nnx.merge(graph, bound)
