"""Launches what `speculation` adds around a step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
from jax import Array

from jaxinfer.runtime.arenas import Arenas
from jaxinfer.runtime.speculation import Observed, Trials
from jaxinfer.runtime.speculative_programs import SpeculativePrograms, accepted
from jaxinfer.runtime.work import Bucket, Chunk


class Speculator:
    def __init__(self, programs: SpeculativePrograms, weights: Any, arenas: Arenas) -> None:
        self._programs, self._weights, self._arenas = programs, weights, arenas
        self._plan, self._guest = programs.plan, programs.plan.guest_arenas
        self._carried: Array | None = None
        self._trials: Trials = []  # the drafter's own, of the latest step

    def draft(self, chunks: Sequence[Chunk], sampled: Array) -> Array:
        """Gives `sampled` with the chunks' drafts in it."""
        plan, drawn, arenas = self._plan, (sampled, self._carried), self._arenas
        if not (drafter := plan.drafting.drafter):
            return sampled
        chunks = [chunk for chunk in chunks if chunk.drafts]
        for passes in zip_longest(*(drafter.passes(chunk.tokens) for chunk in chunks)):
            parts = [
                replace(c, tokens=p.tokens, position=c.position + p.offset, picks=len(p.drafts))
                for c, p in zip(chunks, passes, strict=True)
                if p
            ]
            bucket = next(b for b in plan.draft_buckets if len(parts) <= b.rows)
            wanted = [-1 - token for p in passes if p for token in p.drafts]
            places = np.array(wanted + [len(sampled)] * (bucket.picks - len(wanted)), np.int32)
            given = arenas.arrays[self._guest], plan.batch_shape.pack(parts, bucket), drawn, places
            arenas.arrays[self._guest], drawn, _ = self._programs.draft(bucket)(
                self._weights, *given
            )
        return drawn[0]

    def follow(self, bucket: Bucket, batch: Any, observed: Observed | None, sampled: Array) -> None:
        if observed:
            arenas, follow = self._arenas.arrays, self._programs.follow(bucket)
            given = arenas[self._guest], batch, observed, sampled
            arenas[self._guest], self._carried, self._trials = follow(self._weights, *given)

    def commit(
        self, bucket: Bucket, chunks: Sequence[Chunk], trials: Trials, counts: Sequence[int]
    ) -> None:
        """`counts` say how many of each chunk's drafts were accepted."""
        if not self._plan.layout.state_blocks:
            return
        firsts = accumulate((chunk.picks for chunk in chunks), initial=0)
        kept = [
            Chunk(range(first, first + 1 + count), chunk.position, chunk.blocks, lane=chunk.lane)
            for chunk, count, first in zip(chunks, counts, firsts, strict=False)
            if chunk.drafts
        ]
        arenas, batch = self._arenas, self._plan.batch_shape.pack(kept, accepted(bucket))
        given = arenas.arrays, batch, trials, self._trials
        arenas.arrays = self._programs.commit(bucket)(self._weights, *given)
