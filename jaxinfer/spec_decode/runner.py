"""A runner that drafts before each forward pass, and follows it afterwards."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
from jax import Array

from jaxinfer.runtime.chunks import Chunk, Copy
from jaxinfer.runtime.compiler import Compiler
from jaxinfer.runtime.executor import Launched
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.runner import Runner
from jaxinfer.sampling.metadata import SamplingMetadata
from jaxinfer.spec_decode.drafting import Trials
from jaxinfer.spec_decode.programs import SpeculativePrograms, accepted


def runner_for(plan: Plan, *, timed: bool = False) -> Runner:
    return (SpeculativeRunner if plan.speculation.tokens else Runner)(plan, timed=timed)


class SpeculativeRunner(Runner):
    """It provides `DraftingExecutor`."""

    _with_drafts: Array  # what `_sampled` was in the latest forward pass

    def __init__(self, plan: Plan, *, timed: bool = False) -> None:
        super().__init__(plan, timed=timed)
        self.speculative = SpeculativePrograms(self.programs)
        self._drafter, self._draft_caches = self.speculative.drafter, plan.kv.draft_caches
        self._carried: Array | None = None
        self._trials: Trials = []  # the drafter's own, of the latest step

    @property
    def compilers(self) -> list[Compiler[Any]]:
        return [*super().compilers, self.speculative]

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> None:
        self._kv_cache.copy(copies)
        self._sampled = self._with_drafts = self._draft(chunks, self._sampled)
        self._launch(chunks, *self._pack(chunks))

    def drafts(self) -> list[list[int]]:
        chunks = self._latest.chunks
        return [self._read(c.drafted, self._with_drafts) if c.drafts else [] for c in chunks]

    def sample(self, metadata: Sequence[SamplingMetadata]) -> Launched:
        launched, latest = super().sample(metadata), self._latest
        if self._drafter:
            kv_caches, follow = self._kv_cache.arrays, self.speculative.follow(latest.bucket)
            given = kv_caches[self._draft_caches], latest.batch, latest.observed.seen, self._sampled
            kv_caches[self._draft_caches], self._carried, self._trials = follow(
                self._weights, *given
            )
        return launched

    def commit(self, counts: Sequence[int]) -> None:
        if not self.plan.kv.layout.state_blocks:
            return
        bucket, chunks = self._latest.bucket, self._latest.chunks
        firsts = accumulate((chunk.num_logits for chunk in chunks), initial=0)
        kept = [
            Chunk(
                range(first, first + 1 + count),
                chunk.position,
                chunk.blocks,
                adp_group=chunk.adp_group,
            )
            for chunk, count, first in zip(chunks, counts, firsts, strict=False)
            if chunk.drafts
        ]
        kv_caches, batch = self._kv_cache, self.plan.batch_shape.pack(kept, accepted(bucket))
        given = kv_caches.arrays, batch, self._latest.observed.trials, self._trials
        kv_caches.arrays = self.speculative.commit(bucket)(self._weights, *given)

    def _draft(self, chunks: Sequence[Chunk], sampled: Array) -> Array:
        """Gives `sampled` with the chunks' drafts in it."""
        if not (drafter := self._drafter):
            return sampled
        drawn, kv_caches = (sampled, self._carried), self._kv_cache.arrays
        shape = self.plan.batch_shape
        chunks = [chunk for chunk in chunks if chunk.drafts]
        for passes in zip_longest(*(drafter.passes(chunk.tokens) for chunk in chunks)):
            parts = [
                replace(
                    c, tokens=p.tokens, position=c.position + p.offset, num_logits=len(p.drafts)
                )
                for c, p in zip(chunks, passes, strict=True)
                if p
            ]
            bucket = next(b for b in self.speculative.draft_buckets if len(parts) <= b.rows)
            wanted = [-1 - token for p in passes if p for token in p.drafts]
            places = np.array(wanted + [len(sampled)] * (bucket.num_logits - len(wanted)), np.int32)
            given = kv_caches[self._draft_caches], shape.pack(parts, bucket), drawn, places
            kv_caches[self._draft_caches], drawn, _ = self.speculative.draft(bucket)(
                self._weights, *given
            )
        return drawn[0]
