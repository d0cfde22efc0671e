"""Encodes the frames that a step shows, and lays their outputs along its tokens."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.stages import Compiled
from numpy.typing import NDArray

from jaxinfer.layers.step import Pass
from jaxinfer.layers.weights import bind
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.compiler import Compiler, kept, side_by_side
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.work import Chunk, Frame


class TowerPrograms(Compiler[Plan]):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.staged
        self._staged = plan.staged

    def prepare(self) -> None:
        sizes = [(sense, n) for sense, its in self.plan.towers.items() for n in its.buckets]
        encoders = [partial(self.encode, sense, tokens) for sense, tokens in sizes]
        side_by_side([*encoders, *(partial(self.stage, n) for _, n in sizes), self.empty_stage])

    @kept
    def encode(self, sense: str, tokens: int) -> Compiled:
        """(weights, what the tower's `pack` gave) -> outputs"""
        plan, its = self.plan, self.plan.towers[sense]

        def run(stored: Any, inputs: list[Array]) -> Array:
            tower = bind(its.tower, plan.weights.open(stored), f"{sense}.")
            outputs = tower(inputs, Pass(plan.ops, jnp.int32(0), ranks=plan.ranks), its.layout)
            return jnp.pad(outputs, [(0, tokens - len(outputs)), (0, 0), (0, 0)])

        def arguments() -> tuple[Any, ...]:
            return plan.weights.arrays, list(its.tower.blank(tokens))

        key = "encode", sense, plan.identity, its.layout, tokens
        return self.get(key, f"{sense} for {tokens} tokens", run, arguments)

    @kept
    def stage(self, tokens: int) -> Compiled:
        """(donated staged, a frame's outputs, the one for each token or -1) -> staged"""

        def run(staged: Array, outputs: Array, rows: Array) -> Array:
            return jnp.where(rows[:, None, None] < 0, staged, outputs[rows])

        most, *each = self._staged.shape
        given = self._staged, ShapeDtypeStruct((tokens, *each), "float32"), np.empty(most, np.int32)
        return self.get(("stage", *given[:2]), "placing a frame", run, lambda: given, donate=(0,))

    @kept
    def empty_stage(self) -> Compiled:
        zeros = partial(jnp.zeros, self._staged.shape)
        return self.get(("staged", self._staged), "room for frames", zeros, lambda: ())


class _Encoded(NamedTuple):
    outputs: Array
    bucket: int
    bytes: int
    rows: NDArray[Any]  # of the outputs, for each of the frame's tokens


class Encoder:
    """What it keeps follows from the steps alone, and so is the same in every process."""

    def __init__(self, programs: TowerPrograms, weights: Any) -> None:
        self._programs, self._weights, self._towers = programs, weights, programs.plan.towers
        self._recent, self._bytes = OrderedDict[bytes, _Encoded](), 0
        self._staged = programs.empty_stage()()

    def stage(self, chunks: Sequence[Chunk]) -> Array:
        """Gives an output for each token of the step. Those for text are unspecified."""
        start = 0
        for chunk in chunks:
            for frame, parts, at in chunk.shown:
                outputs, bucket, _, rows = self._encoded(frame)
                taken = np.full(self._programs.plan.buckets.max_tokens, -1, np.int32)
                taken[start + at] = rows[parts]
                self._staged = self._programs.stage(bucket)(self._staged, outputs, taken)
            start += len(chunk.tokens)
        return self._staged

    def _encoded(self, frame: Frame) -> _Encoded:
        if frame.key not in self._recent:
            its, room = self._towers[frame.sense], sum(t.kept_bytes for t in self._towers.values())
            bucket = next(tokens for tokens in its.buckets if tokens >= frame.tokens)
            self._bytes += (size := total_bytes([its.outputs(bucket)]))
            while self._recent and self._bytes > room:
                self._bytes -= self._recent.popitem(last=False)[1].bytes
            inputs, rows = its.tower.pack(frame.patches, frame.sizes, bucket)
            outputs = self._programs.encode(frame.sense, bucket)(self._weights, list(inputs))
            self._recent[frame.key] = _Encoded(outputs, bucket, size, rows)
        self._recent.move_to_end(frame.key)
        return self._recent[frame.key]
