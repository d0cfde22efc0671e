"""Scalars and vectors, with NumPy's types and operators."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import ArrayLike, DTypeLike

from jaxinfer.cpu_kernels.language import narrow_floats, tracing
from jaxinfer.cpu_kernels.language.tracing import builder

ADDRESS = np.dtype(object)  # the type of a pointer

Int: TypeAlias = "Value | int"
Operand: TypeAlias = "Value | float"
Operator: TypeAlias = Callable[["Value", Operand], "Value"]

_FLOATS = {np.dtype(np.float32): ir.FloatType(), np.dtype(np.float64): ir.DoubleType()}
_OTHERS = {np.dtype(bool): ir.IntType(1), ADDRESS: tracing.POINTER}


@cache
def llvm_type(dtype: np.dtype[Any], size: int = 0) -> ir.Type:
    """Floats of under 32 bits are only stored and converted, so they are held as integers."""
    return _shaped((_FLOATS | _OTHERS).get(dtype) or ir.IntType(8 * dtype.itemsize), size)


def _shaped(element: ir.Type, size: int) -> ir.Type:
    return ir.VectorType(element, size) if size else element


def _operator(signed: str, unsigned: str = "", floating: str = "") -> tuple[Operator, Operator]:
    """From the names of LLVM's instructions. The second has its operands the other way round."""

    def apply(left: Operand, right: Operand) -> "Value":
        a, b = _alike(left, right)
        if a.dtype in _FLOATS:  # a product and a sum may become one fused multiply-add
            return Value(getattr(builder(), floating)(a.node, b.node, flags=["contract"]), a.dtype)
        name = signed if a.dtype.kind == "i" else unsigned or signed
        return Value(getattr(builder(), name)(a.node, b.node), a.dtype)

    return apply, lambda right, left: apply(left, right)


def _comparison(sign: str) -> Operator:
    def apply(left: Operand, right: Operand) -> "Value":
        a, b = _alike(left, right)
        if a.dtype in _FLOATS:
            compare = builder().fcmp_unordered if sign == "!=" else builder().fcmp_ordered
        else:
            compare = builder().icmp_signed if a.dtype.kind == "i" else builder().icmp_unsigned
        return Value(compare(sign, a.node, b.node), bool)

    return apply


class Value:
    """A scalar, or a vector of `size` lanes. `//` and `%` are for numbers that are not negative."""

    __array_ufunc__ = None  # or a NumPy scalar on the left would try to compute

    def __init__(self, node: ir.Value, dtype: DTypeLike) -> None:
        self._node, self.dtype = node, np.dtype(dtype)
        self.size: int = getattr(node.type, "count", 0)

    @property
    def node(self) -> ir.Value:
        return tracing.function().reach(self._node)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,) if self.size else ()

    @property
    def suffix(self) -> str:
        """Its type, as the name of an overloaded intrinsic has it."""
        element = f"{'f' if self.dtype in _FLOATS else 'i'}{8 * self.dtype.itemsize}"
        return f"v{self.size}{element}" if self.size else element

    __add__, __radd__ = _operator("add", floating="fadd")
    __sub__, __rsub__ = _operator("sub", floating="fsub")
    __mul__, __rmul__ = _operator("mul", floating="fmul")
    __truediv__, __rtruediv__ = _operator("", floating="fdiv")
    __floordiv__, __rfloordiv__ = _operator("udiv")
    __mod__, __rmod__ = _operator("urem")
    __lshift__, __rlshift__ = _operator("shl")
    __rshift__, __rrshift__ = _operator("ashr", "lshr")
    __and__, __rand__ = _operator("and_")
    __or__, __ror__ = _operator("or_")
    __xor__, __rxor__ = _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])
    __eq__, __ne__ = map(_comparison, ["==", "!="])  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.node), self.dtype) if self.dtype in _FLOATS else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return call(f"llvm.fabs.{self.suffix}", self, like=self)

    def __bool__(self) -> bool:
        raise TypeError("this is not known until the kernel runs: use `when` or `where`")

    def __getitem__(self, lane: int) -> "Value":
        return Value(builder().extract_element(self.node, tracing.WORD(lane)), self.dtype)

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits. The size of a vector changes with that of its elements."""
        new = np.dtype(dtype)
        size = self.size * self.dtype.itemsize // new.itemsize
        return Value(builder().bitcast(self.node, llvm_type(new, size)), new)

    def astype(self, dtype: DTypeLike) -> "Value":
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if old == np.float16 and tracing.target().converts_float16:
            halves = builder().bitcast(self.node, _shaped(ir.HalfType(), self.size))
            wide = builder().fpext(halves, _shaped(ir.FloatType(), self.size))
            return Value(wide, np.float32).astype(new)
        if old in narrow_floats.TYPES:
            return narrow_floats.widen(self).astype(new)
        if new in narrow_floats.TYPES:
            return narrow_floats.narrow(self.astype(np.float32), new)
        if old.kind in "bu" and old.itemsize < 4 and new in _FLOATS:
            return self.astype(np.int32).astype(new)  # x86 converts only signed integers quickly
        convert = getattr(builder(), _conversion(old, new))
        return Value(convert(self.node, llvm_type(new, self.size)), new)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        a, b = _alike(if_true, if_false, size=self.size)
        return Value(builder().select(self.node, a.node, b.node), a.dtype)

    def shuffle(self, order: ArrayLike, other: "Value | None" = None) -> "Value":
        """Lanes by their numbers, which run on from this vector into the other."""
        second = self if other is None else other
        numbers = constant(order, np.int32).node
        return Value(builder().shuffle_vector(self.node, second.node, numbers), self.dtype)

    def exchange(self, distance: int) -> "Value":
        """Lane i takes the value of lane i ^ distance."""
        return self.shuffle(np.arange(self.size) ^ distance)

    def clip(self, low: Operand, high: Operand) -> "Value":
        """A NaN stays one."""
        return minimum(high, maximum(low, self))

    def rint(self) -> "Value":
        """As int32: the nearest, ties to even, for sizes below 2^22."""
        return (self + 1.5 * 2**23).view(np.int32) - 0x4B400000

    def sum(self) -> "Value":
        return self._fold(Value.__add__)

    def max(self) -> "Value":
        return self._fold(maximum)

    def min(self) -> "Value":
        return self._fold(minimum)

    def any(self) -> "Value":
        return call(f"llvm.vector.reduce.or.v{self.size}i1", self, like=constant(False))

    def _fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        x = self
        for level in reversed(range(self.size.bit_length() - 1)):
            x = combine(x, x.exchange(2**level))
        return x[0]


def _conversion(old: np.dtype[Any], new: np.dtype[Any]) -> str:
    if ADDRESS in (old, new):
        return "ptrtoint" if old == ADDRESS else "inttoptr"
    if new in _FLOATS:
        if old in _FLOATS:
            return "fpext" if new.itemsize > old.itemsize else "fptrunc"
        return "sitofp" if old.kind == "i" else "uitofp"
    if old in _FLOATS:
        return "fptosi"
    if old.kind == "b" or new.itemsize > old.itemsize:
        return "sext" if old.kind == "i" else "zext"
    return "trunc"  # which passes over a type of the same size


def constant(x: Any, dtype: DTypeLike | None = None) -> Value:
    """From a number or a row of them. A `Value` is only converted."""
    if isinstance(x, Value):
        return x if dtype is None else x.astype(dtype)
    given = np.asarray(x)
    type = np.dtype(dtype or (np.float32 if given.dtype == float else given.dtype))
    return _constant(given.astype(type).tobytes(), type, given.size * given.ndim)


@cache  # llvmlite is slow to write out a vector, but keeps the text
def _constant(data: bytes, dtype: np.dtype[Any], size: int) -> Value:
    numbers = np.frombuffer(data, dtype).tolist()
    return Value(ir.Constant(llvm_type(dtype, size), numbers if size else numbers[0]), dtype)


def full(x: Operand, dtype: DTypeLike | None = None, size: int | None = None) -> Value:
    """A vector with x in every lane."""
    size = tracing.lanes() if size is None else size
    if not isinstance(x, Value):
        return constant([x] * size if size else x, dtype)
    x = constant(x, dtype)
    if x.size == size:
        return x
    if x.size:
        raise TypeError(f"a vector of {x.size} lanes meets one of {size}")
    first = builder().insert_element(full(0, x.dtype, size).node, x.node, tracing.WORD(0))
    return Value(first, x.dtype).shuffle([0] * size)


def lane_numbers() -> Value:
    return constant(np.arange(tracing.lanes()), np.int32)


def _alike(*operands: Operand, size: int = 0) -> list[Value]:
    """A float wins over an integer, and otherwise the wider type. A Python number adapts."""
    values = [x for x in operands if isinstance(x, Value)] or list(map(constant, operands))
    dtype = max((x.dtype for x in values), key=lambda t: (t in _FLOATS, t.kind != "b", t.itemsize))
    if dtype in narrow_floats.TYPES or (dtype not in _FLOATS and float in map(type, operands)):
        dtype = np.dtype(np.float32)
    return [full(x, dtype, max(size, *(x.size for x in values))) for x in operands]


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Any:
    if isinstance(condition, Value):
        return condition.select(if_true, if_false)
    return if_true if condition else if_false


def minimum(a: Operand, b: Operand) -> Any:
    """It is b if either is a NaN."""
    return where(a < b, a, b)


def maximum(a: Operand, b: Operand) -> Any:
    return where(a > b, a, b)


def ceil_div(a: Int, b: Int) -> Any:
    return (a + (b - 1)) // b


def sqrt(x: Value) -> Value:
    return call(f"llvm.sqrt.{x.suffix}", x, like=x)


def pinned(x: Value, registers: str) -> Value:
    """The same, worked out just here. `registers` is their class, as inline assembly names it."""
    node = x.node
    type = ir.FunctionType(node.type, [node.type])
    return Value(builder().asm(type, "", f"={registers},0", [node], side_effect=True), x.dtype)


def call(callee: str | Value, *arguments: Any, like: Value | None = None) -> Any:
    """An intrinsic or a function of C's, by name or address. Its result has the type of `like`."""
    nodes = [constant(getattr(x, "pointer", x)).node for x in arguments]
    result = ir.VoidType() if like is None else llvm_type(like.dtype, like.size)
    type = ir.FunctionType(result, [node.type for node in nodes])
    if isinstance(callee, str):
        function = tracing.module().declare(callee, type)
    else:
        function = builder().inttoptr(callee.astype(np.uintp).node, type.as_pointer())
    node = builder().call(function, nodes)
    return None if like is None else Value(node, like.dtype)
