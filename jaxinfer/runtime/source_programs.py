"""Encodes a source, and stores every layer's keys and values for it."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled

from jaxinfer.layers.looking import Looking
from jaxinfer.layers.step import Cache, Pass, Step
from jaxinfer.layers.weights import bind
from jaxinfer.ops import Pages
from jaxinfer.runtime.compiler import Compiler, kept, side_by_side
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.work import Chunk


class SourcePrograms(Compiler[Plan]):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.reading
        self._reading = plan.reading

    def prepare(self) -> None:
        side_by_side([partial(self.encode, tokens) for tokens in self._reading.buckets])

    def read(self, weights: Any, arenas: list[Array], chunk: Chunk) -> list[Array]:
        assert chunk.source
        (length, values, _), reading = chunk.source, self._reading
        assert values is not None
        bucket = next(tokens for tokens in reading.buckets if tokens >= length)
        padded, table = reading.model.empty_source(bucket), np.zeros(reading.pages, np.int32)
        padded[: len(values)], table[: len(chunk.blocks[-1])] = values, chunk.blocks[-1]
        return self.encode(bucket)(weights, arenas, padded, np.int32(length), table)

    @kept
    def encode(self, tokens: int) -> Compiled:
        """(weights, donated arenas, values, their length in tokens, its blocks) -> arenas"""
        plan, reading = self.plan, self._reading

        def run(stored: Any, arenas: list[Array], values: Array, count: Array, table: Array) -> Any:
            model = bind(reading.model, plan.weights.open(stored))
            looking = Looking.over(tokens, Pass(plan.ops, count, ranks=plan.ranks), reading.layout)
            pages = Pages(jnp.stack([0 * count, count]), count[None], table[None])
            cache = Cache(plan.layout, list(arenas), [pages])
            model.remember(model.encode(values, looking), Step(plan.ops, count, cache))
            return cache.arenas

        def arguments() -> tuple[Any, ...]:
            values, table = reading.model.empty_source(tokens), np.zeros(reading.pages, np.int32)
            return plan.weights.arrays, plan.arenas, values, np.int32(0), table

        key = "source", plan.identity, reading.layout, tokens
        return self.get(key, f"the encoder for {tokens} tokens", run, arguments, donate=(1,))
