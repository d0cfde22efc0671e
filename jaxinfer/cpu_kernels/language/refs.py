"""Arrays in memory, indexed as NumPy's are. Nothing checks their bounds."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from jaxinfer.cpu_kernels.language import tracing
from jaxinfer.cpu_kernels.language.tracing import BYTE, CACHE_LINE, builder, lanes
from jaxinfer.cpu_kernels.language.values import (
    ADDRESS,
    Int,
    Operand,
    Value,
    call,
    constant,
    full,
    lane_numbers,
    llvm_type,
)
from jaxinfer.errors import ModelError

_MOST_STACK = 2**20  # for one function. XLA's threads and ours have 8 MiB


@dataclass(frozen=True, eq=False)
class Lanes:
    """As the last index, a vector. Lanes past `count` load as 0, and are not stored."""

    start: Int = 0
    count: "Int | None" = None

    def __add__(self, offset: Int) -> "Lanes":
        return Lanes(self.start + offset, self.count)

    @property
    def mask(self) -> Value | bool:
        return self.count is None or lane_numbers() < constant(self.count, np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ref:
    """Its dtype may be a structured one, whose fields are indexed by name."""

    pointer: Value
    dtype: np.dtype[Any] = field(metadata={"static": True})
    shape: tuple[Any, ...]  # the first may be None, if it is not known
    strides: tuple[Any, ...]  # in bytes

    @staticmethod
    def to(address: Value, dtype: DTypeLike, *shape: "Int | None") -> "Ref":
        """A row-major array."""
        type = np.dtype(dtype)
        sizes: tuple[Any, ...] = (*shape, *type.shape)
        strides = (type.base.itemsize * math.prod(sizes[n + 1 :]) for n in range(len(sizes)))
        return Ref(address.astype(ADDRESS), type.base, sizes, tuple(strides))

    def cast(self, dtype: DTypeLike, *shape: "Int | None") -> "Ref":
        """The memory that begins here, as another array."""
        return Ref.to(self.pointer, dtype, *shape)

    @property
    def T(self) -> "Ref":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def at(self, *index: "Int | slice | str") -> "Ref":
        """Like indexing, but a single element is not loaded."""
        if index and isinstance(index[0], str):
            type, offset = self.dtype.fields[index[0]][:2]  # type: ignore[index]
            own = Ref.to(self._moved(offset), type)
            whole = replace(own, shape=self.shape + own.shape, strides=self.strides + own.strides)
            return whole.at(*index[1:])
        pointer, shape, strides = self.pointer, [], []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            start: Any = index[axis] if axis < len(index) else slice(None)
            if isinstance(start, slice):
                stop = size if start.stop is None else start.stop
                start = start.start
                shape.append(stop if stop is None or start is None else stop - start)
                strides.append(stride)
            if isinstance(start, Value):
                start = start.astype(np.int64)
            if isinstance(start, Value) or start:
                pointer = _moved(pointer, start * stride)
        return Ref(pointer, self.dtype, tuple(shape), tuple(strides))

    def _moved(self, bytes: Int) -> Value:
        return _moved(self.pointer, bytes)

    def __getitem__(self, index: Any) -> Any:
        place, part = self._locate(index)
        if place.shape or place.dtype.fields:
            return place
        dtype, pointer = place.dtype, place.pointer
        if part and part.count is not None:
            zeros = full(0, f"u{dtype.itemsize}").view(dtype)
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            return call(name, pointer, part.mask, zeros, like=zeros)
        type = llvm_type(dtype, lanes() if part else 0)
        return Value(builder().load(pointer.node, align=1, typ=type), dtype)

    def __setitem__(self, index: Any, given: Operand) -> None:
        place, part = self._locate(index)
        if place.shape:
            raise TypeError("only an element or a vector can be stored")
        value = full(given, place.dtype, lanes() if part else 0)
        if part and part.count is not None:
            call(f"llvm.masked.store.{value.suffix}.p0", value, place, part.mask)
        else:
            builder().store(value.node, place.pointer.node, align=1)

    def _locate(self, index: Any) -> tuple["Ref", Lanes | None]:
        index = index if isinstance(index, tuple) else (index,)
        if index and isinstance(last := index[-1], Lanes):
            return self.at(*index[:-1], last.start), last
        return self.at(*index), None

    def prefetch(
        self, ahead: int = 0, size: int = 1, level: int = 2, *, to_write: bool = False
    ) -> None:
        """Asks for so many bytes, from so many ahead, into that level of the cache."""
        arguments = np.array([to_write, 4 - level, 1], np.int32)  # the last: they are data
        for line in range(ahead, ahead + size, CACHE_LINE):
            call("llvm.prefetch.p0", self._moved(line), *arguments)

    def atomic_load(self) -> Value:
        """This and the next three are sequentially consistent."""
        type, size = llvm_type(self.dtype), self.dtype.itemsize
        return Value(
            builder().load_atomic(self.pointer.node, "seq_cst", size, typ=type), self.dtype
        )

    def atomic_store(self, value: Operand) -> None:
        self._update("xchg", value)

    def atomic_add(self, value: Operand) -> Value:
        """Gives what was there."""
        return self._update("add", value)

    def compare_exchange(self, expected: Operand, wanted: Operand) -> Value:
        """Whether the expected value was there, and so has been replaced."""
        nodes = (constant(x, self.dtype).node for x in (expected, wanted))
        pair = builder().cmpxchg(self.pointer.node, *nodes, "seq_cst")
        return Value(builder().extract_value(pair, 1), bool)

    def _update(self, operation: str, value: Operand) -> Value:
        node = constant(value, self.dtype).node
        return Value(
            builder().atomic_rmw(operation, self.pointer.node, node, "seq_cst"), self.dtype
        )


def _moved(pointer: Value, bytes: Int) -> Value:
    offset = constant(bytes, np.int64).node
    return Value(builder().gep(pointer.node, [offset], source_etype=BYTE), ADDRESS)


def scratch(dtype: DTypeLike, *shape: int) -> Ref:
    """On the stack, with unspecified contents."""
    function, size = tracing.function(), math.prod(shape) * np.dtype(dtype).itemsize
    function.stack_bytes += size
    if function.stack_bytes > _MOST_STACK:
        raise ModelError(
            'its heads are too wide for the CPU kernels; engine.kernels = "reference" can run it'
        )
    slot = function.allocate(ir.ArrayType(BYTE, size), CACHE_LINE)
    return Ref.to(Value(slot, ADDRESS), dtype, *shape)


def static_memory(dtype: np.dtype[Any]) -> Ref:
    """Zeroed at first, and shared by all calls of this routine."""
    module, type = tracing.module().node, ir.ArrayType(BYTE, dtype.itemsize)
    memory = ir.GlobalVariable(module, type, module.get_unique_name("memory"))
    memory.initializer, memory.linkage, memory.align = type(None), "internal", CACHE_LINE
    memory.type = tracing.POINTER
    return Ref.to(Value(memory, ADDRESS), dtype)


def copy(target: Ref, source: Ref | None, count: "Int | None" = None) -> None:
    """A row, or its first elements. With no source, zeros."""
    size = constant(target.shape[0] if count is None else count, np.int64) * target.dtype.itemsize
    if source is None:
        call("llvm.memset.p0.i64", target, np.uint8(0), size, False)
    else:
        call("llvm.memcpy.p0.p0.i64", target, source, size, False)
