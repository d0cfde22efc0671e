"""Periodic throughput lines in the log and the journal."""

import asyncio
import logging
import time

from jaxinfer.engine.stats import Watched
from jaxinfer.serve.journal import Journal

log = logging.getLogger(__name__)

_LINE = (
    "prefill %(prefill_tokens_per_s).1f tokens/s, decode %(decode_tokens_per_s).1f tokens/s, "
    "%(rows_per_step).1f requests a step, %(running)d running, %(waiting)d waiting, "
    "KV %(kv_percent).0f%% used"
)
_DRAFTS = ", %(accepted_percent).0f%% of drafts accepted"


async def log_throughput(engine: Watched, journal: Journal, interval: float) -> None:
    """A line for each interval, in seconds, in which the engine worked. 0 logs nothing."""
    while interval:
        before, began = engine.counters, time.perf_counter()
        await asyncio.sleep(interval)
        now, usage, elapsed = engine.counters, engine.usage, time.perf_counter() - began
        if now != before:
            figures = {
                "prefill_tokens_per_s": (now.prefill_tokens - before.prefill_tokens) / elapsed,
                "decode_tokens_per_s": (now.generated_tokens - before.generated_tokens) / elapsed,
                "rows_per_step": (now.rows - before.rows) / max(1, now.steps - before.steps),
                "running": usage.running,
                "waiting": usage.waiting,
                "kv_percent": 100 * usage.used_share,
            }
            if drafted := now.drafted_tokens - before.drafted_tokens:
                figures["accepted_percent"] = (
                    100 * (now.accepted_tokens - before.accepted_tokens) / drafted
                )
            log.info(_LINE + _DRAFTS * bool(drafted), figures)
            journal.write("throughput", **figures)
