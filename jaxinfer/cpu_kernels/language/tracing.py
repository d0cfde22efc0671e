"""The LLVM module and function that are being written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

BYTE, WORD, POINTER = ir.IntType(8), ir.IntType(64), ir.PointerType()
CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str  # as in an LLVM triple
    cpu: str  # and features, by LLVM's names. The code is the same whichever machine makes it
    features: tuple[str, ...]
    lanes: int  # the 32-bit numbers in a vector
    registers: int  # for vectors

    @property
    def converts_float16(self) -> bool:
        return self.architecture == "aarch64" or "f16c" in self.features


class Function:
    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        """It returns a null pointer, which is success to XLA, and which other callers ignore."""
        self.node = ir.Function(module, ir.FunctionType(POINTER, parameters), name)
        self.node.attributes.add("nounwind")
        self.node.attributes.alignstack = CACHE_LINE  # or a spilled vector may straddle two lines
        self._entry = ir.IRBuilder(self.node.append_basic_block())
        self.builder = ir.IRBuilder(self.node.append_basic_block())
        self.captured: dict[ir.Value, ir.Value] = {}
        self.stack_bytes = 0

    def allocate(self, type: ir.Type, alignment: int | None = None) -> ir.Value:
        slot = self._entry.alloca(type)
        slot.type, slot.align = POINTER, alignment
        return slot

    def reach(self, node: ir.Value) -> ir.Value:
        """A closure finds the outer function's values in its last argument, a word for each."""
        owner = node.function if isinstance(node, ir.Instruction) else getattr(node, "parent", None)
        if not isinstance(owner, ir.Function) or owner is self.node:
            return node
        if isinstance(node.type, ir.VectorType):
            raise TypeError("a closure cannot capture a vector")
        if node not in self.captured:
            slot = self._entry.gep(
                self.node.args[-1], [WORD(len(self.captured))], source_etype=WORD
            )
            self.captured[node] = self._entry.load(slot, typ=node.type)
        return self.captured[node]

    def finish(self) -> None:
        self._entry.branch(self.node.blocks[1])
        self.builder.ret(POINTER(None))


class Module:
    def __init__(self, target: Target) -> None:
        self.target, self.node = target, ir.Module()
        self.functions: list[Function] = []  # a closure follows the function that it is in
        self.callees: dict[str, Any] = {}  # the `Symbol` of each routine that it calls

    def declare(self, name: str, type: ir.FunctionType) -> ir.Function:
        return self.node.globals.get(name) or ir.Function(self.node, type, name)

    @contextmanager
    def function(self, name: str, parameters: Sequence[ir.Type]) -> Iterator[Function]:
        self.functions.append(Function(self.node, name, parameters))
        yield self.functions[-1]
        self.functions.pop().finish()


_module: ContextVar[Module] = ContextVar("module")


@contextmanager
def new_module(target: Target) -> Iterator[Module]:
    token = _module.set(Module(target))
    try:
        yield _module.get()
    finally:
        _module.reset(token)


def module() -> Module:
    return _module.get()


def function() -> Function:
    return _module.get().functions[-1]


def builder() -> ir.IRBuilder:
    return _module.get().functions[-1].builder


def target() -> Target:
    return _module.get().target


def lanes() -> int:
    return _module.get().target.lanes
