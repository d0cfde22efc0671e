"""Holds the weights and the cache on the device, and launches steps."""

import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.console import progress
from jaxinfer.decoding.sampling import Draws
from jaxinfer.machine import release_freed_memory
from jaxinfer.quant import Tensor
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.timing import StepTimer
from jaxinfer.runtime.work import Chunk


class Launched(NamedTuple):
    """A step that may still be running. Reading its results waits for it."""

    sampled: Any
    logits: Array | None
    scored: slice
    ended: Callable[[], None] | None

    @property
    def is_done(self) -> bool:
        return self.sampled.is_ready()

    def tokens(self) -> list[int]:
        """One for each chunk that samples, in order, and then padding."""
        tokens = np.asarray(self.sampled).tolist()
        if self.ended:
            self.ended()
        return tokens

    def scores(self) -> NDArray[np.float32]:
        """The logits of the scored chunk."""
        return np.asarray(self.logits)[self.scored].copy()


class Runner:
    def __init__(self, plan: Plan, programs: Programs, *, timed: bool) -> None:
        self.plan = plan
        self._programs = programs
        self._batch_shape = plan.batch_shape
        self._timer = StepTimer() if timed else None
        if self._timer:
            weakref.finalize(self, self._timer.report)
        self._weights = _load_weights(plan)
        self._arenas = programs.reserve()()
        self._sampled = jax.device_put(
            np.zeros(plan.buckets.max_rows, np.int32), plan.device.handle
        )

    def launch(self, chunks: Sequence[Chunk]) -> Launched:
        bucket = self.plan.buckets.choose(chunks)
        draws = [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]
        greedy = not any(params.temperature for params, _ in draws)
        forward, sample = (
            self._programs.forward(bucket),
            self._programs.sample(bucket, greedy=greedy),
        )
        batch = self._batch_shape.pack(chunks, bucket)
        ended = (
            partial(self._timer.step_ended, bucket, time.perf_counter()) if self._timer else None
        )

        self._arenas, logits = forward(self._weights, self._arenas, batch, self._sampled)
        self._sampled = sample(logits, Draws.pack(draws, bucket.rows))
        self._sampled.copy_to_host_async()
        scored = slice(len(draws), int(batch.pick_count))
        return Launched(
            self._sampled, logits if scored.stop > scored.start else None, scored, ended
        )


def _load_weights(plan: Plan) -> list[Array]:
    """In the order of `plan.weights`' leaves. One tensor at a time is held twice."""
    weights = {}
    with progress("Loading", len(plan.weights)) as advance:
        for name, tensor in plan.bundle.read_tensors():
            if len(tensor.shape) == 1:
                host = tensor.decode()
            else:
                host = Tensor(tensor.format, tensor.shape, plan.ops.arrange(tensor))
            weights[name] = jax.device_put(host, plan.device.handle, may_alias=True)
            advance(1)
    release_freed_memory()
    return jax.tree.leaves(weights)
