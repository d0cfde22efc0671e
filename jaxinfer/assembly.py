"""From settings to a plan, and to the schedulers, router and proposer that serve it."""

from msgspec.structs import replace

from jaxinfer import machine
from jaxinfer.checkpoint import Bundle
from jaxinfer.cluster.topology import topology_of
from jaxinfer.config import Settings
from jaxinfer.config.schema import MAX_ADAPTER_RANK, Engine
from jaxinfer.converters.peft import highest_rank
from jaxinfer.device import Device, find_device
from jaxinfer.drafting import check_reach, check_speculative, with_drafter
from jaxinfer.engine.contexts import ContextCache
from jaxinfer.engine.costs import Costs, with_presets
from jaxinfer.engine.pool import PagePool
from jaxinfer.engine.proposer import Drafted, Lookup, Proposer
from jaxinfer.engine.routing import Router
from jaxinfer.engine.scheduler import Limits, Scheduler
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.models import dflash, find_family, parakeet
from jaxinfer.models.encoder_decoder import EncoderDecoderConfig
from jaxinfer.models.tower import SENSES
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.acoustic_plan import AcousticPlan, make_acoustic_plan
from jaxinfer.runtime.plan import Plan, make_plan
from jaxinfer.runtime.work import SCORED_TOKENS
from jaxinfer.sources import check_shape, open_model
from jaxinfer.suitability import check_suits

_CPU_TOKENS_BESIDE_REPLIES = 64  # enough to be bound by arithmetic, so prefill loses little
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.15, 0.01  # of one more token in a step, as a share of it
_ADAPTER_RANK = 16
_HOST_BYTES = 8 * 2**30


def plan_for(
    settings: Settings, bundle: Bundle | None = None, device: Device | None = None
) -> Plan:
    check_speculative(settings.speculative)
    engine, device = with_adapters(settings), device or find_device(settings.engine.device)
    bundle = bundle or open_model(settings.model)
    if bundle.info.family == dflash.FAMILY.name:
        raise ModelError(
            f"{bundle.info.name} drafts for another model: name it as speculative.model"
        )
    check_shape(bundle, settings.model.expect, settings.model.card)
    check_suits(settings, _kind_of(bundle), bundle.info.name)
    bundle, drafting = with_drafter(bundle, settings)
    headroom = max(engine.memory_headroom, int((1 - engine.memory_share) * device.memory))
    engine, ranks = replace(engine, memory_headroom=headroom), topology_of(settings).ranks
    budgets = {s: settings.vision.memory_budget for s in SENSES if getattr(settings.model, s)}
    plan = make_plan(bundle, engine, device, drafting, ranks, budgets)
    check_reach(plan)
    return plan


def is_acoustic(bundle: Bundle) -> bool:
    return find_family(bundle.info.family) in parakeet.FAMILIES


def acoustic_plan_for(
    settings: Settings, bundle: Bundle, device: Device | None = None
) -> AcousticPlan:
    check_shape(bundle, settings.model.expect, settings.model.card)
    check_suits(settings, _kind_of(bundle), bundle.info.name)
    return make_acoustic_plan(bundle, settings, device or find_device(settings.engine.device))


def _kind_of(bundle: Bundle) -> str:
    family = find_family(bundle.info.family)
    if family.hears:
        return "CTC or transducer" if is_acoustic(bundle) else "Whisper"
    return "encoder-decoder" if issubclass(family.config_type, EncoderDecoderConfig) else "text"


def with_adapters(settings: Settings) -> Engine:
    """What is automatic becomes just enough for the adapters that are configured."""
    engine, count = settings.engine, len(settings.adapters)
    if count > (slots := count if engine.max_adapters is None else engine.max_adapters):
        raise ConfigError(f"[adapters] has {count}, but engine.max_adapters is {slots}")
    highest = max([_ADAPTER_RANK, *map(highest_rank, settings.adapters.values())])
    rank = engine.max_adapter_rank or min(highest, MAX_ADAPTER_RANK)
    return replace(engine, max_adapters=slots, max_adapter_rank=rank)


def schedulers_for(settings: Settings, plan: Plan) -> list[Scheduler]:
    """For each lane of a replica."""
    cache, device, block_bytes = settings.context_cache, plan.device, plan.layout.block_bytes
    lanes, is_cpu = plan.ranks.adp, device.platform == "cpu"
    tokens, rows = plan.buckets.max_tokens // lanes, plan.buckets.max_rows // lanes
    costs = Costs.guess(is_cpu, plan.active_bytes, block_bytes, tokens)
    if presets := cache.cost_presets:
        costs = with_presets(costs, presets, device.name, device.platform, plan.bundle.info.name)
    host = cache.host_capacity
    if host is None:  # a CPU's pool is in the same memory, and is the better place for it
        host = 0 if is_cpu else min(_HOST_BYTES, machine.total_memory() // 4)
    elif host > machine.total_memory():
        raise ConfigError("context_cache.host_capacity exceeds this machine's memory")

    is_slow = is_cpu and not settings.engine.prefill_chunk
    beside = min(tokens, rows + _CPU_TOKENS_BESIDE_REPLIES) if is_slow else tokens
    is_static = settings.engine.batching == "static"
    limits = Limits(rows, tokens, beside, is_static, SCORED_TOKENS // lanes)
    places = host // (block_bytes * plan.ranks.count * settings.distributed.parallel.dp)
    pools = (PagePool(plan.blocks, plan.layout.groups) for _ in range(lanes))
    reuses = _reuses(settings, plan)
    return [Scheduler(p, ContextCache(p, places, costs), limits, reuses=reuses) for p in pools]


def _reuses(settings: Settings, plan: Plan) -> bool:
    """Whisper's requests for one window always share it. A salt keeps other sounds from that."""
    return settings.context_cache.prefix_reuse or find_family(plan.bundle.info.family).hears


def router_for(settings: Settings, plan: Plan) -> Router:
    lanes, pages = plan.ranks.adp, plan.pool_tokens // PAGE_TOKENS
    kept = pages if _reuses(settings, plan) else 0
    return Router(lanes * settings.distributed.parallel.dp, plan.buckets.max_rows // lanes, kept)


def proposer_for(plan: Plan) -> Proposer:
    source = Drafted(plan.buckets.max_picks) if plan.drafting.drafter else Lookup()
    cost = _CPU_TOKEN_COST if plan.device.platform == "cpu" else _GPU_TOKEN_COST
    return Proposer(source, plan.drafting.tokens, cost)
