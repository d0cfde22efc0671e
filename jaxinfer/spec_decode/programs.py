"""The executables for `drafting`, each compiled or loaded on first use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.stages import Compiled

from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.weights import bind
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.compiler import Compiler, compile_in_parallel, kept
from jaxinfer.runtime.forward import Batch
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.spec_decode import drafting
from jaxinfer.spec_decode.drafting import DRAFTER, Features, Trials, drafting_of

if TYPE_CHECKING:
    from jaxinfer.models.family import LanguageModel
    from jaxinfer.spec_decode.drafters.drafter import Drafter


def accepted(bucket: Bucket) -> Bucket:
    """For what is kept of a step's trials."""
    return bucket._replace(tokens=bucket.num_logits)


class SpeculativePrograms(Compiler[Plan]):
    def __init__(self, programs: Programs) -> None:
        super().__init__(programs.plan)
        self._programs, self.drafter = programs, drafting_of(programs.plan.speculation).drafter

    @cached_property
    def draft_buckets(self) -> list[Bucket]:
        if not self.drafter:
            return []
        blocks = self.plan.buckets.verifying()
        return blocks if self.drafter.runs_blocks else self.plan.buckets.decoding()[: len(blocks)]

    def prepare(self, buckets: Sequence[Bucket] | None = None) -> None:
        """Readies what drafts, and what runs around those buckets, or else around all."""
        plan = self.plan
        buckets = plan.buckets.every() if buckets is None else buckets
        wanted = [partial(self.draft, bucket) for bucket in self.draft_buckets]
        if self.drafter:
            wanted += [partial(self.follow, bucket) for bucket in buckets]
        if plan.kv.layout.state_blocks:
            wanted += [partial(self.commit, bucket) for bucket in buckets if bucket.verifies]
        compile_in_parallel(wanted)

    @kept
    def draft(self, bucket: Bucket) -> Compiled:
        """(weights, donated draft KV caches, packed batch, (sampled, carried), places)
        -> (draft KV caches, (sampled, carried), logits)
        """

        def run(
            stored: Any, kv_caches: list[Array], packed: Array, drawn: Any, places: Array
        ) -> Any:
            drafter, target, batch, step = self._open(stored, kv_caches, packed, bucket)
            drawn, logits = drafting.draft(drafter, target, drawn, places, batch, step)
            return step.cache.kv_caches, drawn, logits

        def more() -> tuple[Any, ...]:
            sampled, drafter = self.plan.sampled, self.drafter
            assert drafter
            carried = ShapeDtypeStruct((*sampled.shape, drafter.carried), np.float32)
            return (sampled, carried), np.zeros(bucket.num_logits, np.int32)

        return self._on_draft_caches(f"drafts for {bucket}", bucket, run, more)

    @kept
    def follow(self, bucket: Bucket) -> Compiled:
        """(weights, donated draft KV caches, packed batch, observed, sampled)
        -> (draft KV caches, carried, the drafter's trials)
        """

        def run(
            stored: Any, kv_caches: list[Array], packed: Array, seen: Features, sampled: Any
        ) -> Any:
            drafter, target, batch, step = self._open(stored, kv_caches, packed, bucket)
            carried = drafting.follow(drafter, target, seen, sampled, batch, step)
            tried = drafting.trials(drafter, batch, step) if bucket.verifies else []
            return step.cache.kv_caches, carried, tried

        def more() -> tuple[Any, ...]:
            return self.results_of(self._programs.forward(bucket))[-1].seen, self.plan.sampled

        return self._on_draft_caches(f"the drafter's part of {bucket}", bucket, run, more)

    @kept
    def commit(self, bucket: Bucket) -> Compiled:
        """(weights, donated KV arrays, packed batch, trials, the drafter's trials) -> KV arrays"""
        plan, shape = self.plan, accepted(bucket)

        def run(
            stored: Any, kv_caches: list[Array], packed: Array, own: Trials, its: Trials
        ) -> Any:
            batch = plan.batch_shape.unpack(packed, shape)
            step = plan.step(plan.kv.layout, kv_caches, batch)
            drafting.commit(bind(plan.model, plan.weights.open(stored)), own, batch, step)
            if not its:
                return step.cache.kv_caches
            drafter, _, _, draft_step = self._open(
                stored, kv_caches[plan.kv.draft_caches], packed, shape
            )
            drafting.commit(drafter, its, batch, draft_step)
            step.cache.kv_caches[plan.kv.draft_caches] = draft_step.cache.kv_caches
            return step.cache.kv_caches

        def arguments() -> tuple[Any, ...]:
            own = self.results_of(self._programs.forward(bucket))[-1].trials
            its = self.results_of(self.follow(bucket))[2] if self.drafter else []
            return (
                plan.weights.arrays,
                plan.kv.arrays,
                plan.batch_shape.pack([], shape),
                own,
                its,
            )

        key = "commit", plan.identity, *shape
        return self.get(key, f"accepting drafts in {bucket}", run, arguments, donate=(1,))

    def _open(
        self, stored: Any, kv_caches: list[Array], packed: Array, bucket: Bucket
    ) -> tuple[Drafter, LanguageModel, Batch, ForwardContext]:
        plan, weights = self.plan, self.plan.weights.open(stored)
        assert self.drafter
        assert plan.kv.layout.draft
        batch = plan.batch_shape.unpack(packed, bucket)
        networks = bind(self.drafter, weights, DRAFTER), bind(plan.model, weights)
        return *networks, batch, plan.step(plan.kv.layout.draft, kv_caches, batch)

    def _on_draft_caches(self, name: str, bucket: Bucket, run: Any, more: Any) -> Compiled:
        plan = self.plan

        def arguments() -> tuple[Any, ...]:
            packed = plan.batch_shape.pack([], bucket)
            return plan.weights.arrays, plan.kv.arrays[plan.kv.draft_caches], packed, *more()

        return self.get((name, plan.identity, *bucket), name, run, arguments, donate=(1,))
