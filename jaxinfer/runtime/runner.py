"""Holds the weights and the cache on the device, and launches steps.

A step is launched in two parts. Its forward pass needs nothing that the step before it chose, so
the host works out penalties and masks while that pass runs.
"""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.console import progress
from jaxinfer.decoding.logits import pack_draws, pack_edits, pack_masks
from jaxinfer.decoding.picks import Pick, Picked, Ranking
from jaxinfer.machine import release_freed_memory
from jaxinfer.quant import Tensor
from jaxinfer.runtime.arenas import Arenas
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.speculation import Observed, Trials
from jaxinfer.runtime.speculative_programs import SpeculativePrograms
from jaxinfer.runtime.speculator import Speculator
from jaxinfer.runtime.timing import StepTimer
from jaxinfer.runtime.work import Bucket, Chunk, Copy


class Forwarded(NamedTuple):
    logits: Array  # a row for each pick, in order, and then padding
    bucket: Bucket
    chunks: Sequence[Chunk]
    batch: NDArray[np.int32]
    sampled: Array  # as it was before the step
    trials: Trials
    observed: Observed | None
    ended: Callable[[], None] | None

    def drafts(self, chunk: Chunk) -> list[int]:
        """Waits for the drafter, but not for the step."""
        tokens = chunk.tokens[len(chunk.tokens) - chunk.drafts :]
        return [t if t >= 0 else int(np.asarray(self.sampled)[-1 - t]) for t in tokens]


class Launched(NamedTuple):
    """A step that may still be running. Reading its results waits for it."""

    picks: Sequence[Pick]
    tokens: Any
    rankings: dict[str, Any]
    forwarded: Forwarded

    @property
    def is_done(self) -> bool:
        return self.tokens.is_ready()

    def results(self) -> list[Picked]:
        tokens = np.asarray(self.tokens).tolist()
        rankings = {when: list(map(np.asarray, ranks)) for when, ranks in self.rankings.items()}
        if self.forwarded.ended:
            self.forwarded.ended()
        return [
            Picked(
                tokens[row],
                _ranking(row, *rankings[pick.ranked]) if pick.ranked else None,
                np.asarray(self.forwarded.logits)[row].copy() if pick.keeps_logits else None,
            )
            for row, pick in enumerate(self.picks)
        ]


def _ranking(row: int, chosen: Any, best: Any, ids: Any) -> Ranking:
    return Ranking(
        float(chosen[row]), list(zip(ids[row].tolist(), best[row].tolist(), strict=True))
    )


class Runner:
    def __init__(self, plan: Plan, *, compile_all: bool, timed: bool) -> None:
        """Without `compile_all`, each program is compiled when a step first needs it."""
        self.plan = plan
        self._programs = programs = Programs(plan)
        speculative = SpeculativePrograms(programs)
        if compile_all:
            programs.prepare()
            speculative.prepare()
        self._batch_shape = plan.batch_shape
        self._timer = StepTimer() if timed else None
        if self._timer:
            weakref.finalize(self, self._timer.report)
        self._weights = plan.weights.fill(_read_weights(plan), plan.device.handle)
        release_freed_memory()
        self._bank = programs.empty_bank()() if plan.bank.slots else None
        self._arenas = Arenas(programs, plan.blocks)
        self._speculator = Speculator(speculative, self._weights, self._arenas)
        self._sampled = jax.device_put(np.zeros(plan.sampled.shape, np.int32), plan.device.handle)

    def write_adapter(self, slot: int, values: NDArray[np.float32]) -> None:
        (self._bank,) = self._programs.write_adapter()([self._bank], np.int32(slot), [values[None]])

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> Forwarded:
        bucket, timer = self.plan.buckets.choose(chunks), self._timer
        forward, batch = self._programs.forward(bucket), self._batch_shape.pack(chunks, bucket)
        ended = partial(timer.step_ended, bucket, time.perf_counter()) if timer else None
        arenas, held = self._arenas, (self._weights, self._bank)
        arenas.copy(copies)
        sampled = self._speculator.draft(chunks, self._sampled)
        arenas.arrays, logits, trials, observed = forward(held, arenas.arrays, batch, sampled)
        return Forwarded(logits, bucket, chunks, batch, sampled, trials, observed, ended)

    def choose(self, forwarded: Forwarded, picks: Sequence[Pick]) -> Launched:
        programs, logits = self._programs, forwarded.logits
        rows = forwarded.bucket.picks
        if any(pick.edits is not None for pick in picks):
            for edits in pack_edits(picks, rows):
                logits = programs.edit(rows)(logits, edits)
        if any(pick.mask is not None for pick in picks):
            logits = programs.mask(rows)(logits, pack_masks(picks, rows, logits.shape[1]))
        is_greedy = not any(pick.draw.temperature for pick in picks)
        self._sampled = programs.draw(rows, is_greedy)(logits, pack_draws(picks, rows))
        if self.plan.device.platform != "cpu":
            self._sampled.copy_to_host_async()
        rankings = {
            when: programs.rank(rows)(ranked, self._sampled)
            for when, ranked in [("before", forwarded.logits), ("after", logits)]
            if any(pick.ranked == when for pick in picks)
        }
        self._speculator.follow(
            forwarded.bucket, forwarded.batch, forwarded.observed, self._sampled
        )
        return Launched(picks, self._sampled, rankings, forwarded)

    def wait(self) -> None:
        """For all that has been launched."""
        jax.block_until_ready(self._arenas.arrays)

    def commit(self, forwarded: Forwarded, accepted: Sequence[int]) -> None:
        """Must follow a step with drafts, to say how many of each chunk's were accepted."""
        self._speculator.commit(forwarded.bucket, forwarded.chunks, forwarded.trials, accepted)


def _read_weights(plan: Plan) -> Iterator[tuple[str, Tensor]]:
    with progress("Loading", len(plan.bundle.tensors)) as advance:
        for named in plan.bundle.read_tensors():
            yield named
            advance(1)
