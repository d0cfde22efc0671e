"""Functions that are compiled by themselves, and closures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any, Generic, NamedTuple, ParamSpec

import jax
import numpy as np
from llvmlite import ir

from jaxinfer.cpu_kernels.language import tracing
from jaxinfer.cpu_kernels.language.refs import Ref, scratch
from jaxinfer.cpu_kernels.language.tracing import POINTER, WORD, Module, Target
from jaxinfer.cpu_kernels.language.values import Value, llvm_type
from jaxinfer.platform.storage import digest

P = ParamSpec("P")


class Parameter(NamedTuple):
    """Stands for a `Value` among the arguments."""

    dtype: np.dtype[Any]


class Symbol(NamedTuple):
    """A function that can be compiled."""

    target: Target
    name: str
    parameters: tuple[np.dtype[Any], ...]
    body: Callable[..., None]  # of a `Value` for each

    def trace(self) -> Module:
        types = list(map(llvm_type, self.parameters))
        with tracing.new_module(self.target) as module, module.function(self.name, types) as own:
            self.body(*map(Value, own.node.args, self.parameters))
        return module


def symbol_name(function: Callable[..., None], *known: object) -> str:
    """The same in every process, for the same function and values."""
    key = digest(function.__module__, function.__qualname__, *known)
    return f"jaxinfer_{function.__name__.strip('_')}_{key[:16]}"


class routine(Generic[P]):
    """Makes a function one that is called, and not traced into its caller.

    Its arguments are a pytree. It is compiled once for each value of the leaves that are no
    `Value`, and all kernels of all programs then share it.
    """

    def __init__(self, body: Callable[P, None]) -> None:
        self._body = body
        update_wrapper(self, body)

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> None:
        values = [x for x in jax.tree.leaves((arguments, named)) if isinstance(x, Value)]
        tracing.builder().call(self._declare((arguments, named)), [x.node for x in values])

    def address(self, *arguments: P.args, **named: P.kwargs) -> Value:
        """Of what such a call would reach."""
        return _address_of(self._declare((arguments, named)))

    def _declare(self, given: object) -> ir.Function:
        leaves, tree = jax.tree.flatten(given)
        kinds = [Parameter(x.dtype) if isinstance(x, Value) else x for x in leaves]

        def body(*values: Value) -> None:
            each = iter(values)
            leaves = [next(each) if isinstance(x, Parameter) else x for x in kinds]
            arguments, named = jax.tree.unflatten(tree, leaves)
            self._body(*arguments, **named)

        module, types = tracing.module(), tuple(x.dtype for x in kinds if isinstance(x, Parameter))
        name = symbol_name(self._body, module.target, tree, kinds)
        module.callees[name] = Symbol(module.target, name, types, body)
        return module.declare(name, ir.FunctionType(POINTER, list(map(llvm_type, types))))


def _address_of(function: ir.Function) -> Value:
    return Value(tracing.builder().ptrtoint(function, WORD), np.uintp)


class Closure:
    """A function of (an index, `environment`), which may use the values of the code around it."""

    address: Value
    environment: Ref

    @contextmanager
    def defined(self) -> Iterator[Value]:
        """The block is its body."""
        module = tracing.module()
        with module.function(module.node.get_unique_name("closure"), [WORD, POINTER]) as own:
            own.node.linkage = "internal"
            yield Value(own.node.args[0], np.int64)
        self.address = _address_of(own.node)
        self.environment = scratch(np.int64, len(own.captured))
        for slot, node in enumerate(own.captured):
            place = self.environment.at(slot).pointer.node
            tracing.builder().store(tracing.function().reach(node), place)
