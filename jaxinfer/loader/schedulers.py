"""From settings and a plan to the schedulers and the router that serve it."""

import errno

from jaxinfer.config import Settings
from jaxinfer.config.values import format_bytes
from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.costs import Costs, with_presets
from jaxinfer.engine.kv_cache.disk import DiskTier, disk_folder
from jaxinfer.engine.kv_cache.prefix_cache import PrefixCache
from jaxinfer.engine.routing import Router
from jaxinfer.engine.scheduler import Limits, Scheduler
from jaxinfer.errors import ConfigError
from jaxinfer.platform import machine
from jaxinfer.platform.file_store import FileStore, claim
from jaxinfer.platform.fingerprint import fingerprint
from jaxinfer.platform.storage import digest
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.chunks import SCORED_TOKENS
from jaxinfer.runtime.plan import Plan

_CPU_TOKENS_BESIDE_REPLIES = 64  # enough to be bound by arithmetic, so prefill loses little
_HOST_BYTES = 8 * 2**30
_FURTHER_STEPS = 15
_FURTHER_BYTES = 640 * 2**20  # of weights, for each core. A new request waits some 50 ms for those


def open_disk(settings: Settings, plan: Plan) -> FileStore | None:
    """The files of the disk tier, if there is one."""
    cache, layout = settings.context_cache, plan.kv.layout
    if not (folder := disk_folder(cache)):
        return None
    if not cache.prefix_reuse:
        raise ConfigError("context_cache.disk_capacity needs context_cache.prefix_reuse")
    if cache.disk_capacity <= (least := layout.blocks_for(PAGE_TOKENS) * _block_bytes(plan)):
        raise ConfigError(
            f"context_cache.disk_capacity must be more than the {format_bytes(least)} "
            f"that {PAGE_TOKENS} tokens of {plan.bundle.info.name} take"
        )
    try:
        claim(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass
            message = f"context_cache.disk_path: cannot use {folder}: {error.strerror}"
            raise ConfigError(message) from None
    return FileStore(folder, cache.disk_capacity)


def _block_bytes(plan: Plan) -> int:
    """On all the ranks of an adp group."""
    return plan.kv.layout.block_bytes * plan.ranks.count // plan.ranks.adp


def _disk_tier(store: FileStore | None, plan: Plan) -> DiskTier | None:
    if store is None:
        return None
    return DiskTier(store, digest(fingerprint(plan.device), plan.kv_identity), _block_bytes(plan))


def schedulers_for(settings: Settings, plan: Plan, disk: FileStore | None) -> list[Scheduler]:
    """For each adp group of a replica."""
    cache, device, block_bytes = settings.context_cache, plan.device, plan.kv.layout.block_bytes
    adp_groups, is_cpu = plan.ranks.adp, device.platform == "cpu"
    tokens, rows = plan.buckets.max_tokens // adp_groups, plan.buckets.max_rows // adp_groups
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
    scored, further = SCORED_TOKENS // adp_groups, _further_tokens(settings, plan)
    limits = Limits(rows, tokens, beside, is_static, scored, plan.short_context, further)
    places = host // (block_bytes * plan.ranks.count * settings.distributed.parallel.dp)
    pools = (BlockPool(plan.kv.blocks, plan.kv.layout.groups) for _ in range(adp_groups))
    caches = ((p, PrefixCache(p, places, costs, _disk_tier(disk, plan))) for p in pools)
    return [Scheduler(*pair, limits, reuses=_reuses(settings, plan)) for pair in caches]


def _further_tokens(settings: Settings, plan: Plan) -> int:
    """Python takes a core from the CPU kernels, and runs far faster for several steps in a row.

    That needs a model whose steps take nothing else from the host, and may run past a reply's end.
    """
    needs_each = plan.tables or plan.short_context or plan.speculation.networks
    is_timed, is_recurrent = settings.observability.gpu_timing, plan.kv.layout.state_blocks
    if plan.device.platform != "cpu" or needs_each or is_timed or is_recurrent:
        return 0
    cores = settings.engine.threads or machine.usable_cores()
    return min(_FURTHER_STEPS, int(cores * _FURTHER_BYTES // plan.active_bytes))


def _reuses(settings: Settings, plan: Plan) -> bool:
    """Whisper's requests for one window always share it. A salt keeps other sounds from that."""
    return settings.context_cache.prefix_reuse or plan.task.is_speech


def router_for(settings: Settings, plan: Plan) -> Router:
    adp_groups, pages = plan.ranks.adp, plan.kv.tokens // PAGE_TOKENS
    kept = pages if _reuses(settings, plan) else 0
    return Router(
        adp_groups * settings.distributed.parallel.dp, plan.buckets.max_rows // adp_groups, kept
    )
