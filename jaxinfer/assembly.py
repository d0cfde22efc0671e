"""From settings to a plan, and to the scheduler and the proposer that serve it."""

import logging

from msgspec.structs import replace

from jaxinfer import machine
from jaxinfer.checkpoint import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.schema import MAX_ADAPTER_RANK, Engine
from jaxinfer.converters.peft import highest_rank
from jaxinfer.device import Device, find_device
from jaxinfer.drafting import check_reach, check_speculative, with_drafter
from jaxinfer.engine.contexts import ContextCache
from jaxinfer.engine.costs import Costs, with_presets
from jaxinfer.engine.pool import PagePool
from jaxinfer.engine.proposer import Drafted, Lookup, Proposer
from jaxinfer.engine.scheduler import Limits, Scheduler
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.models import dflash
from jaxinfer.runtime.plan import Plan, make_plan
from jaxinfer.sources import check_shape, open_model

log = logging.getLogger(__name__)

_CPU_TOKENS_BESIDE_REPLIES = 64  # enough to be bound by arithmetic, so prefill loses little
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.15, 0.01  # of one more token in a step, as a share of it
_ADAPTER_RANK = 16
_HOST_BYTES = 8 * 2**30


def plan_for(
    settings: Settings, bundle: Bundle | None = None, device: Device | None = None
) -> Plan:
    check_speculative(settings.speculative)
    engine, device = _with_adapters(settings), device or find_device(settings.engine.device)
    bundle = bundle or open_model(settings.model)
    if bundle.info.family == dflash.FAMILY.name:
        raise ModelError(
            f"{bundle.info.name} drafts for another model: name it as speculative.model"
        )
    check_shape(bundle, settings.model.expect, settings.model.card)
    bundle, drafting = with_drafter(bundle, settings)
    headroom = max(engine.memory_headroom, int((1 - engine.memory_share) * device.memory))
    plan = make_plan(bundle, replace(engine, memory_headroom=headroom), device, drafting)
    check_reach(plan)
    log.info("%s", plan.describe())
    return plan


def _with_adapters(settings: Settings) -> Engine:
    """What is automatic becomes just enough for the adapters that are configured."""
    engine, count = settings.engine, len(settings.adapters)
    if count > (slots := count if engine.max_adapters is None else engine.max_adapters):
        raise ConfigError(f"[adapters] has {count}, but engine.max_adapters is {slots}")
    highest = max([_ADAPTER_RANK, *map(highest_rank, settings.adapters.values())])
    rank = engine.max_adapter_rank or min(highest, MAX_ADAPTER_RANK)
    return replace(engine, max_adapters=slots, max_adapter_rank=rank)


def scheduler_for(settings: Settings, plan: Plan) -> Scheduler:
    cache, device, block_bytes = settings.context_cache, plan.device, plan.layout.block_bytes
    tokens, rows, is_cpu = plan.buckets.max_tokens, plan.buckets.max_rows, device.platform == "cpu"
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
    limits = Limits(rows, tokens, beside, is_static=settings.engine.batching == "static")
    pool = PagePool(plan.blocks, plan.layout.groups)
    contexts = ContextCache(pool, host // block_bytes, costs)
    return Scheduler(pool, contexts, limits, reuses=cache.prefix_reuse)


def proposer_for(plan: Plan) -> Proposer:
    source = Drafted(plan.buckets.max_picks) if plan.drafting.drafter else Lookup()
    cost = _CPU_TOKEN_COST if plan.device.platform == "cpu" else _GPU_TOKEN_COST
    return Proposer(source, plan.drafting.tokens, cost)
