"""Variables, branches and loops. A loop is a generator, and what it yields to is its body."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from llvmlite import ir

from jaxinfer.cpu_kernels.language.refs import Lanes, Ref
from jaxinfer.cpu_kernels.language.tracing import builder, function, lanes
from jaxinfer.cpu_kernels.language.values import Int, Operand, Value, ceil_div, constant, full


class Var(Value):
    """What a loop or a branch can change. Each use reads it anew."""

    def __init__(self, first: Operand) -> None:
        value = constant(first)
        self.dtype, self.size, self._type = value.dtype, value.size, value.node.type
        self._slot = function().allocate(self._type)
        self.set(value)

    @classmethod
    def at(cls, vector: Ref) -> Self:
        """One that stays in that memory, which must be aligned."""
        variable = cls(vector[Lanes()])
        variable._slot = vector.pointer.node
        return variable

    @property
    def node(self) -> ir.Value:
        return builder().load(function().reach(self._slot), typ=self._type)

    def get(self) -> Value:
        """As it is now."""
        return Value(self.node, self.dtype)

    def set(self, value: Operand) -> Self:
        builder().store(full(value, self.dtype, self.size).node, function().reach(self._slot))
        return self

    def __iadd__(self, other: Operand) -> Self:
        return self.set(self + other)

    def __isub__(self, other: Operand) -> Self:
        return self.set(self - other)

    def __imul__(self, other: Operand) -> Self:
        return self.set(self * other)


def when(condition: Value | bool) -> AbstractContextManager[Any]:
    return builder().if_then(constant(condition).node)


def while_true(condition: Callable[[], Value | bool]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(constant(condition()).node, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(*bounds: Int) -> Iterator[Any]:
    """Takes what `range` takes, but only counts up."""
    if not any(isinstance(bound, Value) for bound in bounds) and len(few := range(*bounds)) < 2:  # type: ignore[arg-type]
        yield from few
        return
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    index = Var(constant(start, np.int64))
    for _ in while_true(lambda: index < stop):
        yield index.get()
        index += step


def cases(number: Int, possible: Iterable[int]) -> Iterator[int]:
    """The number as Python's own, so that it can shape registers: a branch for each value."""
    if not isinstance(number, Value):
        yield number
        return
    for value in possible:
        with when(number == value):
            yield value


def even_tiles(count: Int, most: int) -> Iterator[tuple[Any, Any]]:
    """The start and size of each of the fewest tiles that cover `count`, as even as can be."""
    if not isinstance(count, Value) and count <= most:
        yield 0, count
        return
    tiles, start = ceil_div(count, most), Var(0)
    for tile in loop(tiles):
        size = ceil_div(count - start, tiles - tile)
        yield start.get(), size
        start += size


def vector_groups(count: Int, most: int) -> Iterator[list[Lanes]]:
    """Covers a row with so many vectors at a time, and then with the few that are left."""
    whole = count // (most * lanes()) * (most * lanes())
    for start in loop(0, whole, most * lanes()):
        yield [Lanes(start + n * lanes()) for n in range(most)]
    if isinstance(count, Value) or isinstance(whole, Value):
        for start in loop(whole, count, lanes()):
            yield [Lanes(start, count - start)]
    elif starts := range(whole, count, lanes()):
        yield [Lanes(start, count - start if count - start < lanes() else None) for start in starts]


def vectors(count: Int) -> Iterator[Lanes]:
    for (part,) in vector_groups(count, 1):
        yield part
