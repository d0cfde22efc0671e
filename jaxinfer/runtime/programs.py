"""A plan's executables, each compiled or loaded on first use."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.stages import Compiled

from jaxinfer.layers.weights import bind
from jaxinfer.ops import Adapters
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.compiler import Compiler, compile_in_parallel, kept
from jaxinfer.runtime.forward import forward, hidden_states, resolve
from jaxinfer.runtime.plan import Plan
from jaxinfer.sampling import logits as shaping
from jaxinfer.sampling.metadata import Keepable

_FEW_LAYERS = 6  # compile too quickly to be worth doing ahead


def _read(arrays: list[Array], index: Array) -> list[Array]:
    return [lax.dynamic_slice_in_dim(array, index, 1) for array in arrays]


def _write(arrays: list[Array], index: Array, rows: list[Array]) -> list[Array]:
    pairs = zip(arrays, rows, strict=True)
    return [lax.dynamic_update_slice_in_dim(array, row, index, 0) for array, row in pairs]


class Programs(Compiler[Plan]):
    def prepare(self, buckets: Sequence[Bucket] | None = None) -> None:
        """Readies those buckets, or else all, with what samples from them and tends the pool."""
        buckets = self.plan.buckets.every() if buckets is None else buckets
        wanted: list[Callable[[], Compiled]] = [partial(self.forward, b) for b in buckets]
        for rows in {bucket.num_logits for bucket in buckets}:
            wanted += [partial(self.draw, rows, greedy) for greedy in (False, True)]
            shapers = self.normalize, self.edit, self.mask, self.as_sampled, self.rank
            wanted += [partial(program, rows) for program in shapers]
        wanted += [self.reserve, self.copy_block, self.read_block, self.write_block]
        if self.plan.lora_pool.slots:
            wanted += [self.empty_lora_pool, self.write_adapter]
        compile_in_parallel(wanted)

    def preload(self) -> None:
        """Starts to load what a short request begins with, as far as that is stored."""
        buckets = self.plan.buckets.generating()
        for bucket in [*islice((b for b in buckets if b.tokens > b.num_logits), 1), buckets[0]]:
            if self.is_stored(self._forward_key(bucket)):
                threading.Thread(target=self._try_forward, args=[bucket], name="loader").start()

    def _try_forward(self, bucket: Bucket) -> None:
        with suppress(Exception):  # the step that needs it will try again, and report
            self.forward(bucket)

    def prepare_reply(self, prefill: Bucket) -> None:
        """On a first start, compiles it side by side with those that one reply goes on to."""
        is_slow = self.plan.ranks.layers > _FEW_LAYERS
        if is_slow and not self.is_stored(self._forward_key(prefill)):
            buckets = self.plan.buckets
            wanted = dict.fromkeys([prefill, *buckets.decoding()[:1], *buckets.verifying()[:1]])
            compile_in_parallel([partial(self.forward, bucket) for bucket in wanted])

    def workspace_bytes(self, bucket: Bucket) -> int:
        analysis: Any = self.forward(bucket).memory_analysis()
        return analysis.temp_size_in_bytes

    @kept
    def reserve(self) -> Compiled:
        """() -> KV arrays"""
        ops = self.plan.ops
        return self.get(
            "reserve", "the KV pool", lambda: ops.reserve(self.plan.kv.arrays), lambda: ()
        )

    @kept
    def copy_block(self) -> Compiled:
        """(donated KV arrays, from, to) -> KV arrays. Each adp group is given a block."""

        def copy(kv_caches: list[Array], source: Array, target: Array) -> list[Array]:
            # The barrier keeps XLA from reading and writing in one loop, which copies the KV array.
            pages = lax.optimization_barrier(_read(kv_caches, self._own(source)))
            return _write(kv_caches, self._own(target), pages)

        arguments = self.plan.kv.arrays, self._blocks, self._blocks
        return self.get("copy", "copying a page", copy, lambda: arguments, donate=(0,))

    @kept
    def read_block(self) -> Compiled:
        """(KV arrays, block) -> `block_pages`"""

        def read(kv_caches: list[Array], blocks: Array) -> list[Array]:
            pages = iter(_read(kv_caches, self._own(blocks)))
            return [jnp.concatenate(list(islice(pages, x.shape[0]))) for x in self.block_pages]

        return self.get("read", "reading a page", read, lambda: (self.plan.kv.arrays, self._blocks))

    @kept
    def write_block(self) -> Compiled:
        """(donated KV arrays, block, `block_pages`) -> KV arrays"""

        def write(kv_caches: list[Array], blocks: Array, joined: list[Array]) -> list[Array]:
            pages = [page for its in joined for page in jnp.split(its, len(its))]
            return _write(kv_caches, self._own(blocks), pages)

        arguments = self.plan.kv.arrays, self._blocks, self.block_pages
        return self.get("write", "writing a page", write, lambda: arguments, donate=(0,))

    @cached_property
    def block_pages(self) -> list[ShapeDtypeStruct]:
        """A block's page of each KV array. Those alike are one array, as each costs a transfer."""
        return [
            ShapeDtypeStruct((len(list(alike)), *page.shape[1:]), page.dtype)
            for page, alike in groupby(self.plan.kv.layout.kv_caches(1))
        ]

    @property
    def _blocks(self) -> Any:
        return np.zeros(self.plan.ranks.adp, np.int32)

    def _own(self, blocks: Array) -> Array:
        return blocks[self.plan.ranks.group(len(blocks))]

    @kept
    def empty_lora_pool(self) -> Compiled:
        """() -> LoRA pool"""
        lora_pool = self.plan.lora_pool
        zeros = partial(jnp.zeros, (lora_pool.slots, lora_pool.floats), lora_pool.dtype)
        return self.get(("LoRA", lora_pool), "the LoRA pool", zeros, lambda: ())

    @kept
    def write_adapter(self) -> Compiled:
        """(donated [LoRA pool], slot, [values]) -> [LoRA pool]"""
        pool = self.plan.lora_pool
        arguments = [pool.array], np.int32(0), [ShapeDtypeStruct((1, pool.floats), pool.dtype)]
        return self.get(("adapter", pool), "adapters", _write, lambda: arguments, donate=(0,))

    @kept
    def forward(self, bucket: Bucket) -> Compiled:
        """((weights, LoRA pool, staged frames, rows of tables), donated KV arrays, packed batch,
        sampled tokens) -> (KV arrays, what results may keep, what speculation observed)
        """
        plan = self.plan

        def run(held: Any, kv_caches: list[Array], packed: Array, sampled: Array) -> Any:
            (stored, pool, staged, found), batch = held, plan.batch_shape.unpack(packed, bucket)
            weights, step = plan.weights.open(stored), plan.step(plan.kv.layout, kv_caches, batch)
            adapters = None if pool is None else Adapters(pool, batch.adapters, plan.lora_pool.rank)
            model, ids = bind(plan.model, weights), resolve(batch.tokens, sampled)
            own = replace(step, adapters=adapters, looked_up=found)
            logits, states = forward(model, ids, staged, batch, own)
            observed = plan.speculation.observe(
                weights, model, ids, states[1:], bucket, batch, step
            )
            keepable: dict[Keepable, Array | None] = {"logits": logits}
            if bucket.scores:
                wanted = batch.logits_indices, batch.num_logits
                keepable["attention"] = model.alignment_attention(*wanted, step)
            if bucket.keeps_hidden_states:
                keepable["hidden_states"] = hidden_states(model, states, batch, step)
            return step.cache.kv_caches, keepable, observed

        def arguments() -> tuple[Any, ...]:
            packed = plan.batch_shape.pack([], bucket)
            held = plan.weights.arrays, plan.lora_pool.array, plan.staged, plan.look_up([], bucket)
            return held, plan.kv.arrays, packed, plan.sampled

        return self.get(self._forward_key(bucket), str(bucket), run, arguments, donate=(1,))

    def _forward_key(self, bucket: Bucket) -> object:
        return self.plan.identity, *bucket

    @kept
    def normalize(self, rows: int) -> Compiled:
        """(logits, chosen rows) -> logits"""
        chosen = partial(shaping.pack_normalized, [], rows)
        return self._on_logits("log-softmax", rows, shaping.normalize, chosen)

    @kept
    def edit(self, rows: int) -> Compiled:
        """(logits, edits) -> logits"""
        return self._on_logits("penalties", rows, shaping.edit, lambda: shaping.no_edits(rows))

    @kept
    def mask(self, rows: int) -> Compiled:
        """(logits, masks) -> logits"""
        plan, family = self.plan, self.plan.bundle.info.family

        def mask(logits: Array, masks: Array) -> Array:
            return plan.model.after_mask(shaping.mask(logits, masks))

        masks = partial(shaping.pack_masks, [], rows, plan.vocabulary)
        return self._on_logits(f"{family} masks", rows, mask, masks)

    @kept
    def draw(self, rows: int, greedy: bool) -> Compiled:
        """(logits, draws) -> tokens, padded to the most rows so that any bucket can follow"""

        def draw(logits: Array, draws: Array) -> Array:
            tokens = self.plan.ops.sample(logits, draws, greedy=greedy)
            return jnp.pad(tokens, (0, self.plan.sampled.shape[0] - rows))

        name = f"{'greedy ' * greedy}sampling"
        return self._on_logits(name, rows, draw, lambda: shaping.pack_draws([], rows))

    @kept
    def as_sampled(self, rows: int) -> Compiled:
        """(logits, (draws, tokens)) -> logits"""
        drawn = shaping.pack_draws([], rows), self.plan.sampled
        return self._on_logits("processed logprobs", rows, shaping.as_sampled, lambda: drawn)

    @kept
    def rank(self, rows: int) -> Compiled:
        """(logits, tokens) -> what `logits.rank` gives"""
        return self._on_logits("logprobs", rows, shaping.rank, lambda: self.plan.sampled)

    def _on_logits(
        self, name: str, rows: int, function: Callable[..., Any], argument: Callable[[], Any]
    ) -> Compiled:
        shape = (rows, self.plan.vocabulary)
        return self.get(
            (name, shape),
            f"{name} x{rows}",
            function,
            lambda: (ShapeDtypeStruct(shape, np.float32), argument()),
        )
