"""Everything that is decided before a weight is read: shapes, buckets and the size of the pool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax import Array, ShapeDtypeStruct

from jaxinfer.checkpoint import TABLES, Bundle
from jaxinfer.config.schema import Engine
from jaxinfer.config.values import format_bytes
from jaxinfer.device import Device
from jaxinfer.drafters.drafter import Drafter
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.layers import predictor
from jaxinfer.layers.basic import Embedding, joins
from jaxinfer.layers.cache import CacheLayout, PagedKV
from jaxinfer.layers.experts import Experts
from jaxinfer.layers.ranks import ALONE, Ranks
from jaxinfer.layers.recurrent import DeltaRule
from jaxinfer.layers.step import Cache, Owned, Step
from jaxinfer.layers.streams import BalancedResidual
from jaxinfer.layers.weights import declared_weights, modules
from jaxinfer.models import LanguageModel, find_family, silero
from jaxinfer.models.tower import ADAPTERS, SENSES, Sense
from jaxinfer.ops import Attending, Backend, Needs, select_backend
from jaxinfer.ops.store import OnHost, Shapes, Store, device_bytes
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.activations import with_activations
from jaxinfer.runtime.bank import Bank
from jaxinfer.runtime.forward import Batch, BatchShape
from jaxinfer.runtime.memory import Budget, most_requests, workspace
from jaxinfer.runtime.mesh import Mesh
from jaxinfer.runtime.reading import Reading
from jaxinfer.runtime.sharding import Sharding
from jaxinfer.runtime.tables import Table
from jaxinfer.runtime.towers import TowerPlan, build_tower
from jaxinfer.runtime.work import STEP_DRAFTS, Bucket, Buckets, Chunk

_DEFAULT_CONTEXT = 8192

DRAFTER = "drafter."  # before the names of its tensors


class Drafting(NamedTuple):
    tokens: int = 0  # the most that a request drafts in a step
    drafter: Drafter | None = None  # without one, the host supplies them
    companion: tuple[str, dict[str, Any]] | None = None  # the family and config of another model


_NO_DRAFTS = Drafting()
_NO_TOWERS: Mapping[Sense, int] = {}


@dataclass(frozen=True)
class Plan:
    """Its model, sizes and arrays are those of one rank."""

    sharding: Sharding
    model: LanguageModel
    device: Device
    ops: Backend
    weights: Store
    bank: Bank
    layout: CacheLayout
    buckets: Buckets
    max_context: int
    blocks: int
    room: int  # the most bytes that the pool could have
    cuda_graph: bool
    drafting: Drafting
    towers: dict[str, TowerPlan]  # by sense
    adapters: dict[Sense, Bundle]  # that go with those
    reading: Reading | None
    tables: list[Table]

    @property
    def bundle(self) -> Bundle:
        return self.sharding.bundle

    @property
    def ranks(self) -> Ranks:
        return self.sharding.ranks

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.device, self.ranks)

    @cached_property
    def identity(self) -> str:
        """All that shapes the programs which run the model."""
        model = self.bundle.info.family, self.bundle.info.config, self.sharding.shapes
        towers = [its.tower.config for its in self.towers.values()]
        guests = self.drafting.companion, towers, self.staged
        return repr((model, self.layout, self.batch_shape, self.bank, guests, self.host_bytes))

    @property
    def common_key(self) -> object:
        return self.ops, self.arenas, self.sampled

    @property
    def arenas(self) -> list[ShapeDtypeStruct]:
        """With several lanes, each has a spare block to copy while another lane copies."""
        return self.layout.arenas(self.blocks + (self.ranks.adp > 1))

    @property
    def guest_arenas(self) -> slice:
        count = len(self.layout.guest.arenas(1)) if self.layout.guest else 0
        return slice(len(self.arenas) - count, None)

    @property
    def sampled(self) -> ShapeDtypeStruct:
        """The tokens that stay on the device: a step's draws, and then a drafter's."""
        drafts = STEP_DRAFTS * bool(self.drafting.drafter)
        return ShapeDtypeStruct((self.buckets.max_picks + drafts,), np.int32)

    @property
    def staged(self) -> ShapeDtypeStruct | None:
        """The towers' outputs for the tokens of one step."""
        return next((its.outputs(self.buckets.max_tokens) for its in self.towers.values()), None)

    def look_up(self, chunks: Sequence[Chunk], bucket: Bucket) -> dict[int, Any]:
        """By layer, the rows of its tables for those tokens."""
        return {table.ngrams.layer: table.read(chunks, bucket.tokens) for table in self.tables}

    @cached_property
    def draft_buckets(self) -> list[Bucket]:
        if not (drafter := self.drafting.drafter):
            return []
        blocks = self.buckets.verifying()
        return blocks if drafter.runs_blocks else self.buckets.decoding()[: len(blocks)]

    def step(self, layout: CacheLayout, arenas: list[Array], batch: Batch) -> Step:
        ranks, owned = self.ranks if layout is self.layout else replace(self.ranks, pp=1), None
        if ranks.adp > 1:
            lane = ranks.group(ranks.adp)
            owned = Owned((batch.lanes < lane).sum(), (batch.lanes <= lane).sum())
        cache = Cache(layout, list(arenas), self.batch_shape.pages_of(batch), owned)
        picks = batch.picks, batch.pick_count
        return Step(
            self.ops, batch.starts[-1], cache, ranks=ranks, picks=picks, long_rows=batch.is_long
        )

    @cached_property
    def batch_shape(self) -> BatchShape:
        pages = tuple(len(group.pages(0, self.max_context)) for group in self.layout.groups)
        source = (self.reading.pages,) if self.reading else ()
        axes, has_long_rows = self.model.position_axes, bool(self.model.short_context)
        return BatchShape(axes, pages + source, bool(source), has_long_rows)

    @property
    def weight_bytes(self) -> int:
        return device_bytes(self.weights)

    @property
    def host_bytes(self) -> int:
        """Of the experts that stay there."""
        return total_bytes(a for a in self.weights.arrays if isinstance(a, OnHost))

    @property
    def pool_bytes(self) -> int:
        return self.blocks * self.layout.block_bytes

    @property
    def pool_tokens(self) -> int:
        return self.layout.tokens_in(self.blocks)

    @property
    def fitting_tokens(self) -> int:
        return self.layout.tokens_in(self.room // self.layout.block_bytes)

    @property
    def active_bytes(self) -> float:
        """Of the weights that one token reads: not all experts, nor an untied embedding table."""
        declared = declared_weights(self.model)
        sizes: dict[str, float] = {name: self.weights.bytes_of(name) for name in declared}
        for name, module in modules(self.model):
            if isinstance(module, Embedding) and module is not self.model.head:
                del sizes[f"{name}.weight"]
            if isinstance(module, Experts):
                for stack in (n for n in declared if n.startswith(f"{name}.")):
                    sizes[stack] *= module.mixture.chosen / module.mixture.experts
        return sum(sizes.values())

    def describe(self) -> str:
        count = self.ranks.count
        where = f"{count} ranks, each {self.device.name}" if count > 1 else self.device.name
        host = f" and {format_bytes(self.host_bytes)} on the host" if self.host_bytes else ""
        return (
            f"{self.bundle.info.name} on {where}, {self.ops.describe()}: "
            f"{format_bytes(self.weight_bytes)} of weights{host}, "
            f"{format_bytes(self.pool_bytes)} of "
            f"{self.layout.format.name} KV for {self.pool_tokens} tokens, "
            f"{self.buckets.max_rows} requests at once, up to {self.max_context} a request"
        ) + (
            f" and {its.buckets[-1]} a picture"
            if (its := self.towers.get("vision")) and its.tower.shrinks
            else ""
        )


def step_tokens(settings: Engine, device: Device) -> int:
    return settings.prefill_chunk or (512 if device.platform == "cpu" else 2048)


def make_plan(
    bundle: Bundle,
    settings: Engine,
    device: Device,
    drafting: Drafting = _NO_DRAFTS,
    ranks: Ranks = ALONE,
    budgets: Mapping[Sense, int] = _NO_TOWERS,
    select: Callable[[Engine, Device, Needs], Backend] = select_backend,
) -> Plan:
    """A tower without one of the `budgets` is left out."""
    model, drafter = find_family(bundle.info.family).build(bundle.info.config), drafting.drafter
    tables = [Table(its, bundle) for its in model.ngrams]
    towers = {sense: build_tower(bundle.info, sense) for sense in budgets}
    adapters = {s: its for s in budgets if (its := bundle.within(f"{ADAPTERS}{s}.")).tensors}
    unasked = (f"{sense}." for sense in SENSES if sense not in budgets)
    bundle = bundle.without(predictor.PREFIX, silero.PREFIX, TABLES, ADAPTERS, *unasked)
    networks: dict[str, nnx.Module] = {"": model} | ({DRAFTER: drafter} if drafter else {})
    for sense, tower in towers.items():
        networks[f"{sense}."], model.rope_axes = tower, model.rope_axes or tower.rope_axes
    declared = {n: w for at, its in networks.items() for n, w in declared_weights(its, at).items()}
    if {n: w.shape for n, w in declared.items()} != {n: t.shape for n, t in bundle.tensors.items()}:
        raise ModelError(f"the tensors of {bundle.info.name} do not match its config")
    bundle = with_activations(bundle, declared, settings)
    is_cpu, is_exact = device.platform == "cpu", settings.precision == "exact"
    ranks = replace(ranks, exchanged="float32" if is_cpu or is_exact else "bfloat16")
    sharding = Sharding(bundle, ranks := _checked(ranks, model, bundle.info.name))
    sharding.divide(networks)

    context = settings.max_context or min(model.trained_context, _DEFAULT_CONTEXT)
    if context > model.trained_context:
        raise ConfigError(
            f"engine.max_context is {context}, but {bundle.info.name} was trained for "
            f"{model.trained_context} tokens"
        )
    chunk = step_tokens(settings, device)
    rows = -(-most_requests(settings, device, chunk) // ranks.adp)  # of a lane, as is the pool
    least = rows + min(rows * drafting.tokens, STEP_DRAFTS)
    tokens = max(min(chunk // ranks.adp, context * rows), least)
    buckets = Buckets(tokens * ranks.adp, rows * ranks.adp, drafting.tokens, not is_cpu)

    layout, shapes = _layout(sharding, model, drafter, settings, tokens), sharding.shapes
    parts = [module for network in (model, drafter) if network for _, module in modules(network)]
    how = {"is_cpu": is_cpu, "is_exact": is_exact}
    encoders: dict[str, TowerPlan] = {
        sense: TowerPlan.within(budgets[sense], tower, buckets.max_tokens, context, **how)
        for sense, tower in towers.items()
    }
    reading = Reading.of(model, context, **how)
    layouts = [layout, layout.guest, *(e.layout for e in (reading, *encoders.values()) if e)]
    ops = select(settings, device, _needs(parts, shapes, list(filter(None, layouts))))
    if ops.stacks_arenas:
        layout = layout.stacked()
        reading = reading and replace(reading, layout=reading.layout.stacked())
        encoders = {
            s: replace(e, layout=e.layout and e.layout.stacked()) for s, e in encoders.items()
        }
    weights = ops.store(shapes, sharding.stages, joins(networks))
    own_ranks = (tensor.shape[0] for its in adapters.values() for tensor in its.tensors.values())
    rank = max([settings.max_adapter_rank or 0, *own_ranks])
    bank = Bank.install(model, (settings.max_adapters or 0) + len(adapters), rank)

    widest = replace(buckets, max_tokens=max(buckets.max_tokens, reading.most if reading else 0))

    def workspace_for(rows: int) -> int:
        return workspace(parts, sharding, replace(widest, max_rows=rows * ranks.adp))

    budget = Budget(settings, device, layout, context, bank.bytes + sum(budgets.values()))
    rows = budget.concurrency(weights, rows, ranks.adp, workspace_for)
    buckets = replace(buckets, max_rows=rows * ranks.adp)
    budget.fixed += workspace_for(rows)
    weights = budget.place(weights, model, sharding)
    room, blocks = budget.room(weights), budget.blocks(weights, rows)
    context = budget.fitting_context(blocks)
    return Plan(
        sharding,
        model,
        device,
        ops,
        weights,
        bank,
        layout,
        buckets,
        context,
        blocks,
        room,
        settings.cuda_graph,
        drafting,
        encoders,
        adapters,
        reading,
        tables,
    )


def _checked(ranks: Ranks, model: LanguageModel, name: str) -> Ranks:
    mixtures = [m.mixture.experts for _, m in modules(model) if isinstance(m, Experts)]
    for key, given, most, what in [
        ("pp", ranks.pp, len(model.layers), "layers"),
        ("ep", ranks.ep, max(mixtures, default=0), "experts"),
    ]:
        if given > max(1, most):
            raise ConfigError(
                f"distributed.parallel.{key} is {given}, but {name} has {most} {what}"
            )
    ranks = replace(ranks, layers=len(model.layers))
    model.check(ranks)
    return ranks


def _layout(
    sharding: Sharding, model: LanguageModel, drafter: Drafter | None, settings: Engine, tokens: int
) -> CacheLayout:
    kv_dtype = settings.kv_dtype or ("float32" if settings.precision == "exact" else "bf16")
    format, caches, guests = KV_FORMATS[kv_dtype], model.caches(), drafter and drafter.caches()
    for name, owned in [(sharding.bundle.info.name, caches), ("the drafter", guests or [])]:
        for kv in owned:
            if isinstance(kv, PagedKV) and not format.supports(kv.head_dim):
                raise ConfigError(
                    f'engine.kv_dtype = "{kv_dtype}" needs a head size that is a power of two and '
                    f"at least 32, and {name} has {kv.head_dim}"
                )
    layout = CacheLayout.of(caches, format, tokens, sharding.ranks)
    return layout.hosting(guests) if guests else layout


def _needs(parts: list[nnx.Module], shapes: Shapes, layouts: list[CacheLayout]) -> Needs:
    kept = [(cache, its) for its in layouts for cache in its.places]
    nets = [part for part in parts if isinstance(part, DeltaRule)]
    return Needs(
        {format for format, shape in shapes.values() if len(shape) == 2},
        {
            (
                kv.head_dim,
                Attending(its.format, kv.head_dim**-0.5, its.window(kv), causal=kv.causal),
            )
            for kv, its in kept
            if isinstance(kv, PagedKV) and not kv.sparse
        },
        {format for format, shape in shapes.values() if len(shape) == 3},
        {(n.heads, n.cache.page_floats(its.page)) for n in nets for c, its in kept if c is n.cache},
        {part.streams for part in parts if isinstance(part, BalancedResidual)},
        samples=True,
    )
