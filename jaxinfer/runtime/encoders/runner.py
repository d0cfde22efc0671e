"""The one runtime for encoders: a plan of padded lengths, and a program for each bucket."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

from flax import nnx
from jax import Array
from jax.stages import Compiled

from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.weights import bind
from jaxinfer.runtime.compiler import Compiler, compile_in_parallel, kept
from jaxinfer.runtime.network_plan import NetworkPlan

N = TypeVar("N", bound=nnx.Module)


@dataclass(frozen=True, kw_only=True)
class EncoderPlan(Generic[N]):
    network: N
    lengths: tuple[int, ...]  # that an input is padded to, ascending
    prefix: str = ""  # of its tensors' names
    layout: CacheLayout | None = None  # of one layer's keys and values, if it attends in pages

    @property
    def longest(self) -> int:
        return self.lengths[-1]

    def length_for(self, size: int) -> int:
        return next(length for length in self.lengths if length >= size)

    def rows_of(self, length: int) -> list[int]:
        """How many inputs of that length a pass may take. With the length, each is a bucket."""
        return [1]

    def stacked(self) -> Self:
        return replace(self, layout=self.layout and self.layout.stacked())


P = TypeVar("P", bound=NetworkPlan)
E = TypeVar("E", bound=EncoderPlan[Any])


class EncoderRunner(Compiler[P], Generic[P, E]):
    """A kind of encoder says what to trace, and what its inputs look like."""

    name: str
    donates = False  # its first input

    def __init__(self, plan: P, encoder: E) -> None:
        super().__init__(plan)
        self.encoder = encoder

    def trace(self, network: Any, length: int, *inputs: Any) -> Any:
        raise NotImplementedError

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def key(self) -> object:
        """What shapes its programs, besides the plan and the bucket."""
        return self.encoder.layout

    def prepare(self) -> None:
        encoder = self.encoder
        buckets = [(rows, length) for length in encoder.lengths for rows in encoder.rows_of(length)]
        compile_in_parallel([partial(self.program, *bucket) for bucket in buckets])

    @kept
    def program(self, rows: int, length: int) -> Compiled:
        """(weights, *inputs) -> what `trace` gives"""
        plan, encoder = self.plan, self.encoder

        def run(stored: list[Array], *inputs: Any) -> Any:
            network = bind(encoder.network, plan.weights.open(stored), encoder.prefix)
            return self.trace(network, length, *inputs)

        def arguments() -> tuple[Any, ...]:
            return plan.weights.arrays, *self.blank_inputs(rows, length)

        name = f"{self.name} for {rows} x {length}"
        return self.get((name, plan.identity, self.key), name, run, arguments, (1,) * self.donates)
