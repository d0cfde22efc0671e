"""From a model and its settings to a plan that fits the device."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from flax import nnx

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.layers import predictor
from jaxinfer.layers.basic import Embedding, joins
from jaxinfer.layers.cache import CacheLayout, CacheSpec, PagedKV
from jaxinfer.layers.experts import Experts
from jaxinfer.layers.hyper_connections import SinkhornHyperConnection
from jaxinfer.layers.ranks import SINGLE_RANK, Ranks
from jaxinfer.layers.recurrent import DeltaRule
from jaxinfer.layers.weights import Declared, declared_weights, modules
from jaxinfer.models import silero
from jaxinfer.models.family import LanguageModel
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import ADAPTERS, PREFIXES, Modality
from jaxinfer.ops import Backend, Needs, select_backend
from jaxinfer.ops.store import Shapes, device_bytes
from jaxinfer.platform.device import Device
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.runtime.activations import with_activations
from jaxinfer.runtime.chunks import STEP_DRAFTS, Buckets
from jaxinfer.runtime.encoders.sources import SourcePlan
from jaxinfer.runtime.encoders.towers import TowerPlan, build_tower
from jaxinfer.runtime.kv_plan import KVCachePlan
from jaxinfer.runtime.lora_pool import LoRAPool, OwnAdapter
from jaxinfer.runtime.memory import Budget, most_requests, workspace
from jaxinfer.runtime.network_plan import NetworkPlan, Networks
from jaxinfer.runtime.plan import Encoders, Plan
from jaxinfer.runtime.sharding import Sharding
from jaxinfer.runtime.speculation import NO_SPECULATION, Speculation
from jaxinfer.runtime.tables import Table

_DEFAULT_CONTEXT = 65_536
_NO_TOWERS: Mapping[Modality, int] = {}


def step_tokens(settings: Engine, device: Device) -> int:
    return settings.prefill_chunk or (512 if device.platform == "cpu" else 2048)


def make_plan(
    bundle: Bundle,
    settings: Engine,
    device: Device,
    speculation: Speculation = NO_SPECULATION,
    ranks: Ranks = SINGLE_RANK,
    budgets: Mapping[Modality, int] = _NO_TOWERS,
    select: Callable[[Engine, Device, Needs], Backend] = select_backend,
) -> Plan:
    """A tower without one of the `budgets` is left out."""
    model = (family := find_family(bundle.info.family)).build(bundle.info.config)
    tables = [Table(its, bundle) for its in model.ngrams]
    towers = {modality: build_tower(bundle.info, modality) for modality in budgets}
    adapters = {s: its for s in budgets if (its := OwnAdapter(bundle, f"{ADAPTERS}{s}.")).rank}
    networks: dict[str, nnx.Module] = {"": model} | speculation.networks
    for modality, tower in towers.items():
        networks[f"{modality}."], model.rope_axes = tower, model.rope_axes or tower.rope_axes
    is_cpu, is_exact = device.platform == "cpu", settings.precision == "exact"
    ranks = replace(ranks, exchanged="float32" if is_cpu or is_exact else "bfloat16")
    bundle = _tensors_of(networks, bundle, settings)
    sharding = Sharding(bundle, ranks := _checked(ranks, model, bundle.info.name))
    sharding.shard(networks)

    context, adp_groups = _context(settings, model, bundle.info.name, speculation), ranks.adp
    buckets = _buckets(settings, device, adp_groups, context, speculation.tokens)
    whole = max((its.most_tokens for its in towers.values() if its.is_seen_whole), default=0)
    if buckets.max_tokens // adp_groups < min(whole, context):
        raise ConfigError(
            f"engine.prefill_chunk must be at least {whole * adp_groups}, as {bundle.info.name} "
            "reads a picture in one step"
        )
    how = {"is_cpu": is_cpu, "is_exact": is_exact}
    encoders = Encoders(
        towers={
            modality: TowerPlan.within(
                budgets[modality], modality, its, buckets.max_tokens, context, **how
            )
            for modality, its in towers.items()
        },
        adapters=adapters,
        source=SourcePlan.of(model, context, **how),
    )
    layout = _layout(
        sharding, model, speculation.caches(), settings, buckets.max_tokens // adp_groups
    )
    parts = [part for its in (model, *speculation.networks.values()) for _, part in modules(its)]
    layouts = [*filter(None, (layout, layout.draft)), *encoders.layouts]
    ops = select(settings, device, _needs(parts, sharding.shapes, layouts))
    if ops.stacks_kv_caches:
        layout, encoders = layout.stacked(), encoders.stacked()
    weights = ops.store(sharding.shapes, sharding.stages, joined := joins(networks))
    lora_pool = _lora_pool(settings, sharding, list(adapters.values()))

    widest = max(buckets.max_tokens, encoders.source.longest if encoders.source else 0)

    def workspace_for(rows: int) -> int:
        return workspace(
            parts, sharding, replace(buckets, max_tokens=widest, max_rows=rows * adp_groups)
        )

    fixed = lora_pool.bytes + sum(budgets.values()) + ops.widened_bytes(sharding.shapes, joined)
    budget = Budget(settings, device, layout, context, fixed)
    rows = budget.concurrency(weights, buckets.max_rows // adp_groups, adp_groups, workspace_for)
    budget.fixed += workspace_for(rows)
    weights = budget.place(weights, model, sharding)
    room, blocks = budget.room(weights), budget.blocks(weights, rows)
    shares = [(share, weights.bytes_of(n)) for n, share in active_shares(model).items()]
    read, active = sum(size for _, size in shares), sum(share * size for share, size in shares)
    return Plan(
        bundle=bundle,
        ranks=ranks,
        networks_key=sharding.key,
        networks=Networks(lambda: sharding),
        device=device,
        ops=ops,
        weights=weights,
        cuda_graph=settings.cuda_graph,
        task=family.task,
        vocabulary=model.vocabulary,
        short_context=model.short_context,
        position_axes=model.position_axes,
        active_bytes=active,
        fixed_bytes=budget.fixed + device_bytes(weights),
        kv=KVCachePlan(layout=layout, blocks=blocks, room=room, spare_blocks=int(adp_groups > 1)),
        buckets=replace(buckets, max_rows=rows * adp_groups, sparsity=read / active),
        max_context=budget.fitting_context(blocks),
        lora_pool=lora_pool,
        speculation=speculation,
        encoders=encoders,
        tables=tables,
    )


def plan_on_one_device(
    bundle: Bundle, network: nnx.Module, device: Device, ops: Backend, cuda_graph: bool = True
) -> NetworkPlan:
    _check_tensors(bundle, declared_weights(network))
    (sharding := Sharding(bundle, SINGLE_RANK)).shard({"": network})
    return NetworkPlan(
        bundle=bundle,
        ranks=SINGLE_RANK,
        device=device,
        ops=ops,
        weights=ops.store(sharding.shapes, {}),
        networks_key=sharding.key,
        networks=Networks(lambda: sharding),
        cuda_graph=cuda_graph,
    )


def active_shares(model: LanguageModel) -> dict[str, float]:
    """Of each weight, that one token reads: not all experts, nor an untied embedding table."""
    shares = dict.fromkeys(declared_weights(model), 1.0)
    for name, module in modules(model):
        if isinstance(module, Embedding) and module is not model.head:
            del shares[f"{name}.weight"]
        if isinstance(module, Experts):
            for stack in (n for n in shares if n.startswith(f"{name}.")):
                shares[stack] = module.mixture.chosen / module.mixture.experts
    return shares


def _check_tensors(bundle: Bundle, declared: Mapping[str, Declared]) -> None:
    if {n: w.shape for n, w in declared.items()} != {n: t.shape for n, t in bundle.tensors.items()}:
        raise ModelError(f"the tensors of {bundle.info.name} do not match its config")


def _tensors_of(networks: Mapping[str, nnx.Module], bundle: Bundle, settings: Engine) -> Bundle:
    unasked = (prefix for prefix in PREFIXES if prefix not in networks)
    bundle = bundle.without(predictor.PREFIX, silero.PREFIX, TABLES, ADAPTERS, *unasked)
    declared = {n: w for at, its in networks.items() for n, w in declared_weights(its, at).items()}
    _check_tensors(bundle, declared)
    return with_activations(bundle, declared, settings)


def _context(settings: Engine, model: LanguageModel, name: str, speculation: Speculation) -> int:
    reach = speculation.trained_context or model.trained_context
    context = settings.max_context or min(model.trained_context, reach, _DEFAULT_CONTEXT)
    if context > model.trained_context:
        raise ConfigError(
            f"engine.max_context is {context}, but {name} was trained for "
            f"{model.trained_context} tokens"
        )
    if context > reach:
        raise ConfigError(
            f"speculative.model was trained for {reach} tokens: lower engine.max_context"
        )
    return context


def _buckets(
    settings: Engine, device: Device, adp_groups: int, context: int, drafts: int
) -> Buckets:
    """For the most requests that are wanted. Memory may allow fewer."""
    chunk = step_tokens(settings, device)
    rows = -(
        -most_requests(settings, device, chunk) // adp_groups
    )  # of an adp group, as is the pool
    tokens = max(min(chunk // adp_groups, context * rows), rows + min(rows * drafts, STEP_DRAFTS))
    return Buckets(tokens * adp_groups, rows * adp_groups, drafts, device.platform != "cpu")


def _lora_pool(settings: Engine, sharding: Sharding, own: list[OwnAdapter]) -> LoRAPool:
    rank = max([settings.max_adapter_rank or 0, *(its.rank for its in own)])
    dtype = "float32" if settings.precision == "exact" else "bfloat16"
    return LoRAPool.install(sharding, (settings.max_adapters or 0) + len(own), rank, dtype)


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
    sharding: Sharding,
    model: LanguageModel,
    draft_caches: list[CacheSpec],
    settings: Engine,
    tokens: int,
) -> CacheLayout:
    kv_dtype = settings.kv_dtype or ("float32" if settings.precision == "exact" else "bf16")
    format, caches = KV_FORMATS[kv_dtype], model.caches()
    for name, owned in [(sharding.bundle.info.name, caches), ("the drafter", draft_caches)]:
        for kv in owned:
            if isinstance(kv, PagedKV) and not format.supports(kv.head_dim):
                raise ConfigError(
                    f'engine.kv_dtype = "{kv_dtype}" needs a head size that is a power of two and '
                    f"at least 32, and {name} has {kv.head_dim}"
                )
    layout = CacheLayout.of(caches, format, tokens, sharding.ranks)
    return layout.with_draft(draft_caches) if draft_caches else layout


def _needs(parts: list[nnx.Module], shapes: Shapes, layouts: list[CacheLayout]) -> Needs:
    kept = [(cache, its) for its in layouts for cache in its.places]
    nets = [part for part in parts if isinstance(part, DeltaRule)]
    return Needs(
        {format for format, shape in shapes.values() if len(shape) == 2},
        {
            (kv.head_dim, its.attention(kv, kv.head_dim**-0.5))
            for kv, its in kept
            if isinstance(kv, PagedKV) and not kv.sparse
        },
        {format for format, shape in shapes.values() if len(shape) == 3},
        {(n.heads, n.cache.page_floats(its.page)) for n in nets for c, its in kept if c is n.cache},
        {part.streams for part in parts if isinstance(part, SinkhornHyperConnection)},
        samples=True,
    )
