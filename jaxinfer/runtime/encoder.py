"""Encodes the frames that a step shows, and lays their outputs along its tokens."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled
from numpy.typing import NDArray

from jaxinfer.layers.looking import Looking
from jaxinfer.layers.weights import bind
from jaxinfer.models.qwen_vision import PREFIX
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.compiler import Compiler, kept
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.work import Chunk, Frame


class VisionPrograms(Compiler[Plan]):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.sight
        assert plan.staged
        self.sight, self._staged = plan.sight, plan.staged

    def prepare(self) -> None:
        self.empty_stage()
        for tokens in self.sight.buckets:
            self.encode(tokens)
            self.stage(tokens)

    @kept
    def encode(self, tokens: int) -> Compiled:
        """(weights, patches, their places, the frame's rows and columns of them) -> outputs"""
        plan, config = self.plan, self.sight.tower.config

        def run(stored: Any, patches: Array, places: Array, size: Array) -> Array:
            step = Looking.over(places[2], size.prod(), self.sight.layout, plan.ops, plan.ranks)
            tower = bind(self.sight.tower, plan.weights.open(stored), PREFIX)
            return tower(patches, places, size, step)

        def arguments() -> tuple[Any, ...]:
            count = tokens * config.token_patches
            patches = np.empty((count, config.patch_values), np.uint8)
            return plan.weights.arrays, patches, np.empty((3, count), np.int32), np.empty(2, "i")

        key = "encode", plan.identity, self.sight.layout, tokens
        return self.get(key, f"vision for {tokens} tokens", run, arguments)

    @kept
    def stage(self, tokens: int) -> Compiled:
        """(donated staged, a frame's outputs, the one for each token or -1) -> staged"""

        def run(staged: Array, outputs: Array, rows: Array) -> Array:
            return jnp.where(rows[:, None, None] < 0, staged, outputs[rows])

        given = self._staged, self.sight.outputs(tokens), np.empty(self._staged.shape[0], np.int32)
        return self.get(("stage", *given[:2]), "placing a frame", run, lambda: given, donate=(0,))

    @kept
    def empty_stage(self) -> Compiled:
        zeros = partial(jnp.zeros, self._staged.shape)
        return self.get(("staged", self._staged), "room for frames", zeros, lambda: ())


class _Encoded(NamedTuple):
    outputs: Array
    bucket: int
    rows: NDArray[Any]  # of the outputs, for each of the frame's tokens


class Encoder:
    """What it keeps follows from the steps alone, and so is the same in every process."""

    def __init__(self, programs: VisionPrograms, weights: Any) -> None:
        self._programs, self._weights, self._sight = programs, weights, programs.sight
        self._recent, self._bytes = OrderedDict[bytes, _Encoded](), 0
        self._staged = programs.empty_stage()()

    def stage(self, chunks: Sequence[Chunk]) -> Array:
        """Gives an output for each token of the step. Those for text are unspecified."""
        start = 0
        for chunk in chunks:
            for frame, first, at, count in chunk.shown:
                outputs, bucket, rows = self._encoded(frame)
                taken = np.full(self._programs.plan.buckets.max_tokens, -1, np.int32)
                taken[start + at :][:count] = rows[first:][:count]
                self._staged = self._programs.stage(bucket)(self._staged, outputs, taken)
            start += len(chunk.tokens)
        return self._staged

    def _encoded(self, frame: Frame) -> _Encoded:
        if frame.key not in self._recent:
            bucket = next(tokens for tokens in self._sight.buckets if tokens >= frame.tokens)
            self._bytes += self._size(bucket)
            while self._recent and self._bytes > self._sight.kept_bytes:
                self._bytes -= self._size(self._recent.popitem(last=False)[1].bucket)
            self._recent[frame.key] = self._encode(frame, bucket)
        self._recent.move_to_end(frame.key)
        return self._recent[frame.key]

    def _size(self, bucket: int) -> int:
        return total_bytes([self._sight.outputs(bucket)])

    def _encode(self, frame: Frame, bucket: int) -> _Encoded:
        tower, config = self._sight.tower, self._sight.tower.config
        places = tower.places(frame.rows, frame.columns)
        order = np.argsort(places[2], kind="stable")
        padded = np.pad(order, (0, bucket * config.token_patches - len(order)))
        size = config.spatial_merge_size * np.array([frame.rows, frame.columns], np.int32)
        encode = self._programs.encode(bucket)
        outputs = encode(self._weights, frame.patches[padded], places[:, padded], size)
        return _Encoded(outputs, bucket, np.argsort(order[:: config.token_patches]))
