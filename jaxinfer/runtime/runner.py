"""Holds the weights and the cache on this process's devices, and launches steps there."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.layers.lora import LoRAWeights
from jaxinfer.ops.store import Changes
from jaxinfer.platform.buffers import content_digest
from jaxinfer.platform.machine import release_freed_memory
from jaxinfer.platform.storage import digest
from jaxinfer.runtime.chunks import Bucket, Chunk, Copy
from jaxinfer.runtime.compiler import Compiler
from jaxinfer.runtime.executor import Commit, Launched, Step
from jaxinfer.runtime.kv_cache import KVCache
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.timing import StepTimer
from jaxinfer.sampling.logits import (
    pack_draws,
    pack_edits,
    pack_masks,
    pack_normalized,
    pack_ranked_draws,
)
from jaxinfer.sampling.metadata import Keepable, SamplerOutput, SamplingMetadata, TopLogprobs


class _Forwarded(NamedTuple):
    keepable: Mapping[Keepable, Array]  # each has a row for each draw, in order, and then padding
    bucket: Bucket
    chunks: Sequence[Chunk]
    batch: NDArray[np.int32]
    observed: Any  # by the plan's speculation
    ended: Callable[[], None] | None


class _Launched(NamedTuple):
    metadata: Sequence[SamplingMetadata]
    tokens: Any
    rankings: Mapping[Any, list[Array]]  # by when they were ranked
    kept: Mapping[Keepable, Array]
    ended: Callable[[], None] | None

    @property
    def is_done(self) -> bool:
        return self.tokens.is_ready()

    def results(self) -> list[SamplerOutput]:
        tokens = np.asarray(self.tokens).tolist()
        rankings = {when: list(map(np.asarray, ranks)) for when, ranks in self.rankings.items()}
        if self.ended:
            self.ended()
        if not rankings and not self.kept:
            return list(map(SamplerOutput, tokens[: len(self.metadata)]))
        return [
            SamplerOutput(
                tokens[row],
                _ranking(row, *rankings[meta.ranked]) if meta.ranked else None,
                np.asarray(self.kept[meta.keeps])[row].copy() if meta.keeps else None,
            )
            for row, meta in enumerate(self.metadata)
        ]


def _ranking(row: int, chosen: Any, best: Any, ids: Any, total: Any) -> TopLogprobs:
    likeliest = list(zip(ids[row].tolist(), best[row].tolist(), strict=True))
    return TopLogprobs(float(chosen[row]), likeliest, float(total[row]))


class Runner:
    """It provides `Executor`, once it is loaded."""

    _latest: _Forwarded

    def __init__(self, plan: Plan, *, timed: bool = False) -> None:
        self.plan, self._mesh, self._batch_shape = plan, plan.mesh, plan.batch_shape
        self.programs, self.encoder_cache, self.source = Programs(plan), None, None
        if plan.encoders.towers:
            from jaxinfer.runtime.encoders.cache import EncoderCache

            self.encoder_cache = EncoderCache(plan)
        if source := plan.encoders.source:
            from jaxinfer.runtime.encoders.sources import SourceRunner

            self.source = SourceRunner(plan, source, plan.kv)
        self._met, self._timer = set[Bucket](), StepTimer() if timed else None
        if self._timer:
            weakref.finalize(self, self._timer.report)

    @property
    def compilers(self) -> list[Compiler[Any]]:
        compilers: list[Compiler[Any]] = [self.programs]
        if cache := self.encoder_cache:
            compilers += [*cache.towers.values(), cache.programs]
        return [*compilers, self.source] if self.source else compilers

    def prepare(self) -> None:
        """Readies every program. Otherwise each is compiled when a step first needs it."""
        for compiler in self.compilers:
            compiler.prepare()

    def load(self, *, compile_all: bool = False) -> Self:
        if compile_all:  # first, while the memory is free
            self.prepare()
        else:
            self.programs.preload()
        plan, mesh = self.plan, self._mesh
        self._weights = plan.load_weights()
        self._weights_digest = plan.bundle.stamp and digest(plan.bundle.stamp)
        self._lora_pool = self.programs.empty_lora_pool()() if plan.lora_pool.slots else None
        self._kv_cache = KVCache(self.programs)
        if self.encoder_cache:
            self.encoder_cache.reserve()
        self._sampled = mesh.join([np.zeros(plan.sampled.shape, np.int32) for _ in mesh.here])
        return self

    def write_adapter(self, slot: int, adapter: Mapping[str, LoRAWeights]) -> None:
        shares = (rank % self.plan.ranks.tp for rank in self._mesh.here)
        self._write_slot(slot, [self.plan.lora_pool.pack(adapter, share) for share in shares])

    def _write_slot(self, slot: int, by_rank: Sequence[Any]) -> None:
        write, values = self.programs.write_adapter(), self._mesh.join([x[None] for x in by_rank])
        (self._lora_pool,) = write([self._lora_pool], np.int32(slot), [values])

    def read_block(self, block: int, adp_group: int, copies: Sequence[Copy]) -> list[Any]:
        self._kv_cache.copy(copies)
        return self._kv_cache.read(block, adp_group)

    def write_block(
        self, block: int, adp_group: int, data: memoryview, copies: Sequence[Copy]
    ) -> None:
        self._kv_cache.copy(copies)
        self._kv_cache.write(block, adp_group, data)

    def weights_digest(self) -> str:
        """Weights that no checkpoint stands for are read once. N-gram tables stay in theirs."""
        if not self._weights_digest:
            arrays = (part for whole in self._weights for part in self._mesh.split(whole))
            # Through an alias, as an array on a GPU would hold on to its copy on the host.
            aliases = (jax.device_put(part, may_alias=True) for part in arrays)
            self._weights_digest = content_digest(aliases, self.plan.bundle.stamp).hex()
        return self._weights_digest

    def stage_adapter(
        self, slot: int, changes: Mapping[str, LoRAWeights], *, is_new: bool
    ) -> Commit:
        assert self._lora_pool is not None
        plan, by_rank = self.plan, []
        pools = self._mesh.split(self._lora_pool)
        for (rank, device), pool in zip(self._mesh.here.items(), pools, strict=True):
            bring = partial(plan.weights.bring, device=device)
            old = bring(np.zeros(pool.shape[1], pool.dtype)) if is_new else bring(pool)[slot]
            own = jax.tree.map(bring, changes)
            by_rank.append(plan.lora_pool.pack(own, rank % plan.ranks.tp, old))
        return partial(self._write_slot, slot, jax.block_until_ready(by_rank))

    def stage_weights(self, changes: Changes) -> Commit:
        new = self.plan.rewrite_weights(self._weights, changes)

        def commit() -> None:
            self._weights, self._weights_digest = new, None
            if self.encoder_cache:
                self.encoder_cache.clear()

        return commit

    def stage_sleep(self) -> Commit:
        """Even weights from a file are kept, as the cache may have evicted that by the waking."""

        def commit() -> None:
            self.wait()
            self._kv_cache.free()
            if self.encoder_cache:
                self.encoder_cache.clear()
            self._weights = self.plan.weights.offloaded(self._weights)
            release_freed_memory()

        return commit

    def stage_waking(self) -> Commit:
        weights, kv_cache = self.plan.restore_weights(self._weights), KVCache(self.programs)

        def commit() -> None:
            self._weights, self._kv_cache = weights, kv_cache

        return commit

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> None:
        self._kv_cache.copy(copies)
        self._launch(chunks, *self._pack(chunks))

    def decode(self, steps: Sequence[Step], copies: Sequence[Copy]) -> Iterator[Launched]:
        self._kv_cache.copy(copies)
        for packed, (chunks, metadata) in [(self._pack(step[0]), step) for step in steps]:
            self._launch(chunks, *packed)
            yield self.sample(metadata)

    def _pack(self, chunks: Sequence[Chunk]) -> tuple[Bucket, NDArray[np.int32]]:
        if (bucket := self.plan.buckets.choose(chunks)) not in self._met:
            self._met.add(bucket)
            if not bucket.scores:
                self.programs.prepare_reply(bucket)
        return bucket, self._batch_shape.pack(chunks, bucket)

    def _launch(self, chunks: Sequence[Chunk], bucket: Bucket, batch: NDArray[np.int32]) -> None:
        forward, timer, cache = self.programs.forward(bucket), self._timer, self.encoder_cache
        ended = partial(timer.step_ended, bucket, time.perf_counter()) if timer else None
        weights, kv_caches, sampled = self._weights, self._kv_cache, self._sampled
        staged = cache.stage(weights, chunks) if cache else None
        for chunk in (chunk for chunk in chunks if chunk.encoded):
            assert self.source
            kv_caches.arrays = self.source.encode(weights, kv_caches.arrays, chunk)
        held = weights, self._lora_pool, staged, self._look_up(chunks, sampled, bucket)
        kv_caches.arrays, keepable, observed = forward(held, kv_caches.arrays, batch, sampled)
        kept = [
            replace(chunk, placeholders=()) if chunk.placeholders else chunk for chunk in chunks
        ]
        self._latest = _Forwarded(keepable, bucket, kept, batch, observed, ended)

    def _read(self, tokens: Sequence[int], sampled: Array) -> list[int]:
        """Waits for the device if that has any of them."""
        return [t if t >= 0 else int(np.asarray(self._mesh.first(sampled))[-1 - t]) for t in tokens]

    def _look_up(self, chunks: Sequence[Chunk], sampled: Array, bucket: Bucket) -> dict[int, Any]:
        if not self.plan.tables:
            return {}
        known = [replace(chunk, tokens=self._read(chunk.tokens, sampled)) for chunk in chunks]
        return self.plan.look_up(known, bucket)

    def _edited(self, logits: Array, metadata: Sequence[SamplingMetadata]) -> Array:
        programs, rows = self.programs, self._latest.bucket.num_logits
        if any(meta.edits_logprobs for meta in metadata):
            logits = programs.normalize(rows)(logits, pack_normalized(metadata, rows))
        if any(meta.edits is not None for meta in metadata):
            for edits in pack_edits(metadata, rows):
                logits = programs.edit(rows)(logits, edits)
        return logits

    def sample(self, metadata: Sequence[SamplingMetadata]) -> Launched:
        programs, latest, first = self.programs, self._latest, self._mesh.first
        logits, rows = latest.keepable["logits"], latest.bucket.num_logits
        if any(meta.edits is not None or meta.edits_logprobs for meta in metadata):
            logits = self._edited(logits, metadata)
        if any(meta.mask is not None for meta in metadata):
            logits = programs.mask(rows)(logits, pack_masks(metadata, rows, logits.shape[1]))
        is_greedy = not any(meta.draw.temperature for meta in metadata)
        self._sampled = programs.draw(rows, is_greedy)(logits, pack_draws(metadata, rows))
        tokens = first(self._sampled)
        if self.plan.device.platform != "cpu":
            tokens.copy_to_host_async()
        ranked = {"before": latest.keepable["logits"], "after": logits}
        if any(meta.ranked in ("tempered", "sampled") for meta in metadata):
            drawn = pack_ranked_draws(metadata, rows), self._sampled
            ranked["tempered"] = ranked["sampled"] = programs.as_sampled(rows)(logits, drawn)
        rankings = {
            when: list(map(first, programs.rank(rows)(ranked[when], self._sampled)))
            for when in sorted({meta.ranked for meta in metadata if meta.ranked})
        }
        kept = {meta.keeps: first(latest.keepable[meta.keeps]) for meta in metadata if meta.keeps}
        return _Launched(metadata, tokens, rankings, kept, latest.ended)

    def wait(self) -> None:
        """For all that has been launched."""
        jax.block_until_ready((self._kv_cache.arrays, self._sampled))
