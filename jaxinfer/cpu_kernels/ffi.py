"""Calling a kernel from a JAX program.

A kernel's arguments are a pytree, whose leaves it sees as follows:

    a JAX or NumPy array, or a `Region`   a `Ref` to read, or a `Value` if it has no axes
    a `ShapeDtypeStruct`                  a `Ref` to fill, which is a result of the call
    `InPlace(array)`                      a `Ref` to change, likewise
    a NumPy scalar                        a `Value`
    anything else                         itself: the kernel is compiled for that value

Sizes are `Value`s too, so one compiled kernel serves every layer and bucket.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import DTypeLike

from jaxinfer.cpu_kernels import library
from jaxinfer.cpu_kernels.call_frame import CallFrame
from jaxinfer.cpu_kernels.language import Ref, Symbol, Target, Value
from jaxinfer.cpu_kernels.language.routines import Parameter, symbol_name


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Region:
    """Stands for an array within another. The kernels read it in place, and JAX slices it out."""

    slab: Any  # of uint8, if it is to be sliced
    offset: int = field(metadata={"static": True})  # in bytes
    like: ShapeDtypeStruct = field(metadata={"static": True})

    @property
    def bytes(self) -> int:
        return self.like.size * self.like.dtype.itemsize

    def cast(self, dtype: DTypeLike, *shape: int) -> "Region":
        return replace(self, like=ShapeDtypeStruct(shape, dtype))

    def view(self) -> Any:
        data = self.slab[self.offset : self.offset + self.bytes]
        return data.view(self.like.dtype).reshape(self.like.shape)

    __jax_array__ = view


def as_region(x: Any) -> Region:
    return x if isinstance(x, Region) else Region(x, 0, ShapeDtypeStruct(x.shape, x.dtype))


@dataclass(frozen=True)
class InPlace:
    array: Array | Region


class _Buffer(NamedTuple):
    """Its words are its number among the call's buffers, an offset in that, and its shape."""

    kind: str  # "args" or "rets"
    dtype: np.dtype[Any]
    axes: int


class Call:
    """A kernel with its arguments, in XLA's terms."""

    def __init__(self, target: Target, kernel: Callable[..., None], *arguments: Any) -> None:
        self.operands: list[Any] = []
        self.results: list[ShapeDtypeStruct] = []
        self.aliases: dict[int, int] = {}  # from an operand to a result
        self.words: list[int] = []
        leaves, tree = jax.tree.flatten(arguments, lambda x: isinstance(x, Region))
        self.symbol = _handler(target, kernel, tree, tuple(map(self._add, leaves)))

    def _add(self, x: Any) -> object:
        if isinstance(x, np.generic):
            self.words.append(int(x.view(np.int32) if x.dtype == np.float32 else x))
            return Parameter(x.dtype)
        if isinstance(x, InPlace):
            whole = (region := as_region(x.array)).slab
            self.aliases[len(self.operands)] = len(self.results)
            self.operands.append(whole)
            return self._add_result(ShapeDtypeStruct(whole.shape, whole.dtype), region)
        if isinstance(x, ShapeDtypeStruct):
            return self._add_result(x, as_region(x))
        if isinstance(x, Array | np.ndarray | Region):
            whole = (region := as_region(x)).slab  # many weights lie in one, which is passed once
            same = (
                n for n, it in enumerate(self.operands) if it is whole and n not in self.aliases
            )
            if (number := next(same, len(self.operands))) == len(self.operands):
                self.operands.append(whole)
            return self._add_buffer("args", number, region)
        return x

    def _add_result(self, whole: ShapeDtypeStruct, region: Region) -> _Buffer:
        self.results.append(whole)
        return self._add_buffer("rets", len(self.results) - 1, region)

    def _add_buffer(self, kind: str, number: int, region: Region) -> _Buffer:
        self.words += [number, region.offset, *region.like.shape]
        return _Buffer(kind, region.like.dtype, region.like.ndim)

    def run(self) -> list[Array]:
        """Gives the results in the order of the arguments."""
        library.build(self.symbol)
        library.register(self.symbol.name)
        call = jax.ffi.ffi_call(self.symbol.name, self.results, input_output_aliases=self.aliases)
        return list(call(*self.operands, words=np.array(self.words, np.int64)))


@cache
def _handler(
    target: Target, kernel: Callable[..., None], tree: Any, leaves: tuple[object, ...]
) -> Symbol:
    def handle(address: Value) -> None:
        frame = CallFrame(address)
        for _ in frame.execution():
            given = frame.words()
            words = (given[n] for n in itertools.count())
            kernel(*tree.unflatten([_decode(leaf, frame, words) for leaf in leaves]))

    return Symbol(target, symbol_name(kernel, target, tree, leaves), (np.dtype(np.uintp),), handle)


def _decode(leaf: object, frame: CallFrame, words: Iterator[Value]) -> object:
    if isinstance(leaf, Parameter):
        word = next(words)
        is_float = leaf.dtype == np.float32
        return word.astype(np.int32).view(np.float32) if is_float else word.astype(leaf.dtype)
    if not isinstance(leaf, _Buffer):
        return leaf
    whole = Ref.to(frame.data(leaf.kind, next(words)), np.uint8, None)
    array = whole[next(words) :].cast(leaf.dtype, *(next(words) for _ in range(leaf.axes)))
    return array if leaf.axes else array[()]
