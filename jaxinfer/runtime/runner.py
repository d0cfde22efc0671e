"""Holds the weights and the cache on this process's devices, and launches steps there."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.console import progress
from jaxinfer.decoding.logits import pack_draws, pack_edits, pack_masks, pack_normalized
from jaxinfer.decoding.picks import Keepable, Pick, Picked, Ranking
from jaxinfer.layers.low_rank import LowRank
from jaxinfer.machine import release_freed_memory
from jaxinfer.quant import Tensor
from jaxinfer.runtime.arenas import Arenas
from jaxinfer.runtime.bank import share_of
from jaxinfer.runtime.encoder import Encoder, TowerPrograms
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.source_programs import SourcePrograms
from jaxinfer.runtime.speculation import Observed, Trials
from jaxinfer.runtime.speculative_programs import SpeculativePrograms
from jaxinfer.runtime.speculator import Speculator
from jaxinfer.runtime.timing import StepTimer
from jaxinfer.runtime.work import Bucket, Chunk, Copy


class _Forwarded(NamedTuple):
    logits: Array  # a row for each pick, in order, and then padding
    attention: Array | None
    bucket: Bucket
    chunks: Sequence[Chunk]
    batch: NDArray[np.int32]
    trials: Trials
    observed: Observed | None
    ended: Callable[[], None] | None


class _Launched(NamedTuple):
    picks: Sequence[Pick]
    tokens: Any
    rankings: Mapping[Any, list[Array]]  # by when they were ranked
    kept: Mapping[Keepable, Array]
    ended: Callable[[], None] | None

    @property
    def is_done(self) -> bool:
        return self.tokens.is_ready()

    def results(self) -> list[Picked]:
        tokens = np.asarray(self.tokens).tolist()
        rankings = {when: list(map(np.asarray, ranks)) for when, ranks in self.rankings.items()}
        if self.ended:
            self.ended()
        if not rankings and not self.kept:
            return list(map(Picked, tokens[: len(self.picks)]))
        return [
            Picked(
                tokens[row],
                _ranking(row, *rankings[pick.ranked]) if pick.ranked else None,
                np.asarray(self.kept[pick.keeps])[row].copy() if pick.keeps else None,
            )
            for row, pick in enumerate(self.picks)
        ]


def _ranking(row: int, chosen: Any, best: Any, ids: Any, total: Any) -> Ranking:
    likeliest = list(zip(ids[row].tolist(), best[row].tolist(), strict=True))
    return Ranking(float(chosen[row]), likeliest, float(total[row]))


def companions(
    programs: Programs,
) -> tuple[SpeculativePrograms, TowerPrograms | None, SourcePrograms | None]:
    """The other programs of its plan."""
    plan = programs.plan
    towers = TowerPrograms(plan) if plan.towers else None
    return SpeculativePrograms(programs), towers, SourcePrograms(plan) if plan.reading else None


class Runner:
    """It provides `Steps`."""

    _latest: _Forwarded

    def __init__(self, plan: Plan, *, compile_all: bool, timed: bool) -> None:
        """Without `compile_all`, each program is compiled when a step first needs it."""
        self.plan, self._mesh = plan, plan.mesh
        self._programs = programs = Programs(plan)
        speculative, towers, self._sources = others = companions(programs)
        if compile_all:
            for compiler in filter(None, (programs, *others)):
                compiler.prepare()
        self._batch_shape = plan.batch_shape
        self._timer = StepTimer() if timed else None
        if self._timer:
            weakref.finalize(self, self._timer.report)
        here = self._mesh.here.items()
        filled = (plan.weights.fill(_read_weights(plan, rank), device) for rank, device in here)
        self._weights = list(map(self._mesh.join, zip(*filled, strict=True)))
        release_freed_memory()
        self._bank = programs.empty_bank()() if plan.bank.slots else None
        self._arenas = Arenas(programs)
        self._speculator = Speculator(speculative, self._weights, self._arenas)
        self._encoder = Encoder(towers, self._weights) if towers else None
        self._sampled = self._mesh.join([np.zeros(plan.sampled.shape, np.int32) for _ in here])

    @property
    def programs(self) -> Programs:
        return self._programs

    def write_adapter(self, slot: int, adapter: Mapping[str, LowRank]) -> None:
        plan, write = self.plan, self._programs.write_adapter()
        shares = (share_of(adapter, plan.sharding.maps, n % plan.ranks.tp) for n in self._mesh.here)
        values = self._mesh.join([plan.bank.pack(plan.model, share)[None] for share in shares])
        (self._bank,) = write([self._bank], np.int32(slot), [values])

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> list[list[int]]:
        bucket, timer = self.plan.buckets.choose(chunks), self._timer
        forward, batch = self._programs.forward(bucket), self._batch_shape.pack(chunks, bucket)
        ended = partial(timer.step_ended, bucket, time.perf_counter()) if timer else None
        staged = self._encoder.stage(chunks) if self._encoder else None
        arenas = self._arenas
        arenas.copy(copies)
        for chunk in (chunk for chunk in chunks if chunk.encoded):
            assert self._sources
            arenas.arrays = self._sources.read(self._weights, arenas.arrays, chunk)
        sampled = self._speculator.draft(chunks, self._sampled)
        held = self._weights, self._bank, staged, self._look_up(chunks, sampled, bucket)
        arenas.arrays, *outputs = forward(held, arenas.arrays, batch, sampled)
        logits, attention, trials, observed = outputs
        kept = [replace(chunk, shown=()) if chunk.shown else chunk for chunk in chunks]
        self._latest = _Forwarded(logits, attention, bucket, kept, batch, trials, observed, ended)
        return [self._read(chunk.drafted, sampled) if chunk.drafts else [] for chunk in chunks]

    def _read(self, tokens: Sequence[int], sampled: Array) -> list[int]:
        """Waits for the device if that has any of them."""
        return [t if t >= 0 else int(np.asarray(self._mesh.first(sampled))[-1 - t]) for t in tokens]

    def _look_up(self, chunks: Sequence[Chunk], sampled: Array, bucket: Bucket) -> dict[int, Any]:
        if not self.plan.tables:
            return {}
        known = [replace(chunk, tokens=self._read(chunk.tokens, sampled)) for chunk in chunks]
        return self.plan.look_up(known, bucket)

    def _edited(self, logits: Array, picks: Sequence[Pick]) -> Array:
        programs, rows = self._programs, self._latest.bucket.picks
        if any(pick.edits_logprobs for pick in picks):
            logits = programs.normalize(rows)(logits, pack_normalized(picks, rows))
        if any(pick.edits is not None for pick in picks):
            for edits in pack_edits(picks, rows):
                logits = programs.edit(rows)(logits, edits)
        return logits

    def choose(self, picks: Sequence[Pick]) -> _Launched:
        programs, latest, first = self._programs, self._latest, self._mesh.first
        logits, rows = latest.logits, latest.bucket.picks
        if any(pick.edits is not None or pick.edits_logprobs for pick in picks):
            logits = self._edited(logits, picks)
        if any(pick.mask is not None for pick in picks):
            logits = programs.mask(rows)(logits, pack_masks(picks, rows, logits.shape[1]))
        is_greedy = not any(pick.draw.temperature for pick in picks)
        self._sampled = programs.draw(rows, is_greedy)(logits, pack_draws(picks, rows))
        tokens = first(self._sampled)
        if self.plan.device.platform != "cpu":
            tokens.copy_to_host_async()
        ranked = {"before": latest.logits, "after": logits}
        rankings = {
            when: list(map(first, programs.rank(rows)(ranked[when], self._sampled)))
            for when in sorted({pick.ranked for pick in picks if pick.ranked})
        }
        self._speculator.follow(latest.bucket, latest.batch, latest.observed, self._sampled)
        kept = {pick.keeps: first(getattr(latest, pick.keeps)) for pick in picks if pick.keeps}
        return _Launched(picks, tokens, rankings, kept, latest.ended)

    def commit(self, accepted: Sequence[int]) -> None:
        latest = self._latest
        self._speculator.commit(latest.bucket, latest.chunks, latest.trials, accepted)

    def wait(self) -> None:
        """For all that has been launched."""
        jax.block_until_ready((self._arenas.arrays, self._sampled))


def _read_weights(plan: Plan, rank: int) -> Iterator[tuple[str, Tensor]]:
    with progress("Loading", len(plan.sharding.declared)) as advance:
        for named in plan.sharding.read(rank):
            yield named
            advance(1)
