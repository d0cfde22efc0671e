"""Periodic throughput lines in the log."""

import asyncio
import logging
import time
from dataclasses import replace

from jaxinfer.engine.loop import Engine

log = logging.getLogger(__name__)


async def log_throughput(engine: Engine, interval: float) -> None:
    """A line for each interval, in seconds, in which the engine worked. 0 logs nothing."""
    scheduler = engine.scheduler
    while interval:
        before, began = replace(engine.counters), time.perf_counter()
        await asyncio.sleep(interval)
        now, elapsed = engine.counters, time.perf_counter() - began
        if steps := now.steps - before.steps:
            log.info(
                "prefill %.1f tokens/s, decode %.1f tokens/s, %.1f requests a step, "
                "%d running, %d waiting, KV %.0f%% used",
                (now.prefill_tokens - before.prefill_tokens) / elapsed,
                (now.generated_tokens - before.generated_tokens) / elapsed,
                (now.rows - before.rows) / steps,
                len(scheduler.running),
                len(scheduler.waiting),
                100 * (1 - scheduler.pool.free / scheduler.pool.size),
            )
