"""The encoder cache: the towers' outputs for recent frames, laid along a step's tokens."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.stages import Compiled
from numpy.typing import NDArray

from jaxinfer.multimodal.inputs import Frame
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.chunks import Chunk
from jaxinfer.runtime.compiler import Compiler, compile_in_parallel, kept
from jaxinfer.runtime.encoders.towers import TowerRunner
from jaxinfer.runtime.plan import Plan


class StagingPrograms(Compiler[Plan]):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.staged
        self._staged = plan.staged

    def prepare(self) -> None:
        lengths = {n for its in self.plan.encoders.towers.values() for n in its.lengths}
        compile_in_parallel(
            [*(partial(self.stage, length) for length in lengths), self.empty_stage]
        )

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


class EncoderCache:
    """What it keeps follows from the steps alone, and so is the same in every process."""

    def __init__(self, plan: Plan) -> None:
        self.towers = {
            modality: TowerRunner(plan, its) for modality, its in plan.encoders.towers.items()
        }
        self.programs, self._tokens = StagingPrograms(plan), plan.buckets.max_tokens
        self.clear()

    def clear(self) -> None:
        self._recent, self._bytes = OrderedDict[bytes, _Encoded](), 0

    def reserve(self) -> None:
        self._staged = self.programs.empty_stage()()

    def stage(self, weights: list[Array], chunks: Sequence[Chunk]) -> Array:
        """Gives an output for each token of the step. Those for text are unspecified."""
        start = 0
        for chunk in chunks:
            for frame, parts, at in chunk.placeholders:
                outputs, bucket, _, rows = self._encoded(weights, frame)
                taken = np.full(self._tokens, -1, np.int32)
                taken[start + at] = rows[parts]
                self._staged = self.programs.stage(bucket)(self._staged, outputs, taken)
            start += len(chunk.tokens)
        return self._staged

    def _encoded(self, weights: list[Array], frame: Frame) -> _Encoded:
        if frame.key not in self._recent:
            tower = self.towers[frame.modality]
            room = sum(its.encoder.kept_bytes for its in self.towers.values())
            length = tower.encoder.length_for(frame.tokens)
            self._bytes += (size := total_bytes([tower.encoder.outputs(length)]))
            while self._recent and self._bytes > room:
                self._bytes -= self._recent.popitem(last=False)[1].bytes
            inputs, rows = tower.encoder.network.pack(frame.patches, frame.sizes, length)
            outputs = tower.program(1, length)(weights, *inputs)
            self._recent[frame.key] = _Encoded(outputs, length, size, rows)
        self._recent.move_to_end(frame.key)
        return self._recent[frame.key]
