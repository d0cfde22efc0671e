"""Everything that is decided before a weight is read: shapes, buckets and the size of the pool."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxinfer.config.values import format_bytes
from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.forward_context import Cache, ForwardContext, OwnedRows
from jaxinfer.models.task import Task
from jaxinfer.ops.store import OnHost
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.chunks import STEP_DRAFTS, Bucket, Buckets, Chunk
from jaxinfer.runtime.forward import Batch, BatchShape
from jaxinfer.runtime.kv_plan import KVCachePlan
from jaxinfer.runtime.lora_pool import LoRAPool, OwnAdapter
from jaxinfer.runtime.network_plan import NetworkPlan
from jaxinfer.runtime.speculation import Speculation

if TYPE_CHECKING:
    from jaxinfer.models.family import LanguageModel
    from jaxinfer.models.tower import Modality
    from jaxinfer.runtime.encoders.sources import SourcePlan
    from jaxinfer.runtime.encoders.towers import TowerPlan
    from jaxinfer.runtime.tables import Table


@dataclass(frozen=True, kw_only=True)
class Encoders:
    """Those that feed a decoder."""

    towers: dict[str, TowerPlan]  # by modality
    adapters: dict[Modality, OwnAdapter]  # that go with those
    source: SourcePlan | None

    @property
    def layouts(self) -> Iterator[CacheLayout]:
        return (its.layout for its in (self.source, *self.towers.values()) if its and its.layout)

    def stacked(self) -> Encoders:
        towers = {modality: its.stacked() for modality, its in self.towers.items()}
        return replace(self, towers=towers, source=self.source and self.source.stacked())


@dataclass(frozen=True, kw_only=True)
class Plan(NetworkPlan):
    """For a decoder. `planner.py` makes it."""

    task: Task
    vocabulary: int
    short_context: int | None
    position_axes: int
    active_bytes: float  # of the weights that one token reads
    fixed_bytes: int  # all but the pool
    kv: KVCachePlan
    buckets: Buckets
    max_context: int
    lora_pool: LoRAPool
    speculation: Speculation
    encoders: Encoders
    tables: list[Table]

    @property
    def model(self) -> LanguageModel:
        return cast("LanguageModel", self.sharding.networks[""])

    @cached_property
    def identity(self) -> str:
        towers = [its.network.config for its in self.encoders.towers.values()]
        others = self.speculation.identity, towers, self.staged
        sizes = self.kv.layout, self.batch_shape, self.lora_pool, self.host_bytes
        return repr((super().identity, others, sizes))

    @property
    def kv_identity(self) -> object:
        """All of it that decides the bytes of a block. The sizes of the pool and batch do not."""
        towers = [
            (its.network.config, its.longest, self.max_context)  # which decide a picture's size
            for its in self.encoders.towers.values()
        ]
        networks = self.networks_key, self.speculation.identity, towers
        return networks, self.ops, self.ranks, self.kv.layout, self.lora_pool.dtype

    @property
    def common_key(self) -> object:
        return self.ops, self.kv.arrays, self.sampled

    @property
    def sampled(self) -> ShapeDtypeStruct:
        """The tokens that stay on the device: a step's draws, and then a drafter's."""
        drafts = STEP_DRAFTS * bool(self.speculation.networks)
        return ShapeDtypeStruct((self.buckets.max_logits + drafts,), np.int32)

    @property
    def staged(self) -> ShapeDtypeStruct | None:
        """The towers' outputs for the tokens of one step."""
        towers = self.encoders.towers.values()
        return next((its.outputs(self.buckets.max_tokens) for its in towers), None)

    def look_up(self, chunks: Sequence[Chunk], bucket: Bucket) -> dict[int, Any]:
        """By layer, the rows of its tables for those tokens."""
        return {table.ngrams.layer: table.read(chunks, bucket.tokens) for table in self.tables}

    def step(self, layout: CacheLayout, kv_caches: list[Array], batch: Batch) -> ForwardContext:
        ranks, owned = self.ranks if layout is self.kv.layout else replace(self.ranks, pp=1), None
        if ranks.adp > 1:
            adp_group = ranks.group(ranks.adp)
            rows = (batch.adp_groups < adp_group).sum(), (batch.adp_groups <= adp_group).sum()
            owned = OwnedRows.of(rows, batch.starts, len(batch.tokens))
        cache = Cache(layout, list(kv_caches), self.batch_shape.pages_of(batch), owned)
        logits_indices = batch.logits_indices, batch.num_logits
        return ForwardContext(
            self.ops,
            batch.starts[-1],
            cache,
            ranks=ranks,
            logits_indices=logits_indices,
            long_rows=batch.is_long,
        )

    @cached_property
    def batch_shape(self) -> BatchShape:
        pages = tuple(len(group.pages(0, self.max_context)) for group in self.kv.layout.groups)
        source = (self.encoders.source.pages,) if self.encoders.source else ()
        axes, has_long_rows = self.position_axes, bool(self.short_context)
        return BatchShape(axes, pages + source, bool(source), has_long_rows)

    @property
    def host_bytes(self) -> int:
        """Of the experts that stay there."""
        return total_bytes(a for a in self.weights.arrays if isinstance(a, OnHost))

    def describe(self) -> str:
        count = self.ranks.count
        where = f"{count} ranks, each {self.device.name}" if count > 1 else self.device.name
        host = f" and {format_bytes(self.host_bytes)} on the host" if self.host_bytes else ""
        return (
            f"{self.bundle.info.name} on {where}, {self.ops.describe()}: "
            f"{format_bytes(self.weight_bytes)} of weights{host}, "
            f"{format_bytes(self.kv.bytes)} of "
            f"{self.kv.layout.format.name} KV for {self.kv.tokens} tokens, "
            f"{self.buckets.max_rows} requests at once, up to {self.max_context} a request"
        ) + (
            f" and {its.longest} a picture"
            if (its := self.encoders.towers.get("vision")) and its.network.shrinks
            else ""
        )
