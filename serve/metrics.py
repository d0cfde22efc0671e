"""The server's stats: metrics for Prometheus, and periodic throughput lines in the log."""

import asyncio
import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxinfer.engine.stats import EngineStats
from jaxinfer.results import Completion
from jaxinfer.serve.journal import Journal

log = logging.getLogger(__name__)

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_LINE = (
    "prefill %(prefill_tokens_per_s).1f tokens/s, decode %(decode_tokens_per_s).1f tokens/s, "
    "%(rows_per_step).1f requests a step, %(running)d running, %(waiting)d waiting, "
    "KV %(kv_percent).0f%% used"
)
_DRAFTS = ", %(accepted_percent).0f%% of drafts accepted"


class _EngineCollector(Collector):
    def __init__(self, engine: EngineStats) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        counters, usage = self._engine.counters, self._engine.usage
        for name, help, value in [
            ("sequences_running", "Sequences that hold pages", usage.running),
            ("sequences_waiting", "Sequences in the queue", usage.waiting),
            ("kv_cache_usage_ratio", "The share of the pool in use", usage.used_share),
            ("kv_cache_kept_ratio", "The share that is kept for reuse", usage.kept_share),
            ("host_cache_usage_ratio", "The share of the host tier in use", usage.host_share),
        ]:
            yield GaugeMetricFamily(f"jaxinfer_{name}", help, value)
        for name, help, value in [
            ("prefill_tokens", "Tokens of prompts that were run", counters.prefill_tokens),
            ("cached_tokens", "Tokens of prompts that were reused", counters.cached_tokens),
            ("restored_blocks", "Blocks brought back from the host", usage.restored),
            ("generated_tokens", "Tokens that were generated", counters.generated_tokens),
            ("drafted_tokens", "Drafts that were verified", counters.drafted_tokens),
            ("accepted_tokens", "Drafts that were accepted", counters.accepted_tokens),
            ("steps", "Forward passes", counters.steps),
            ("preemptions", "Times that a sequence gave up its pages", usage.preemptions),
        ]:
            yield CounterMetricFamily(f"jaxinfer_{name}", help, value)


class Metrics:
    def __init__(self, engine: EngineStats) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)

        def seconds(name: str, help: str) -> Histogram:
            return Histogram(f"jaxinfer_{name}_seconds", help, buckets=_SECONDS, registry=registry)

        self.first_token = seconds(
            "time_to_first_token", "From a request's arrival to its first text"
        )
        self._queue = seconds("queue", "How long a reply waited for the engine")
        self._per_token = seconds("time_per_token", "A reply's mean time between tokens")
        self.audio = Counter("jaxinfer_audio_seconds", "Audio transcribed", registry=registry)
        labels = ["route", "status"]
        self._requests = Counter(
            "jaxinfer_requests", "Requests answered", labels, registry=registry
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def time_reply(self, done: Completion) -> None:
        self._queue.observe(done.timings.queue)
        if done.usage.completion_tokens > 1:
            self._per_token.observe(done.timings.decode / (done.usage.completion_tokens - 1))


async def log_throughput(engine: EngineStats, journal: Journal, interval: float) -> None:
    """A line for each interval, in seconds, in which the engine worked. 0 logs nothing."""
    while interval:
        before, began = engine.counters, time.perf_counter()
        await asyncio.sleep(interval)
        now, usage, elapsed = engine.counters, engine.usage, time.perf_counter() - began
        if now != before:
            stats = {
                "prefill_tokens_per_s": (now.prefill_tokens - before.prefill_tokens) / elapsed,
                "decode_tokens_per_s": (now.generated_tokens - before.generated_tokens) / elapsed,
                "rows_per_step": (now.rows - before.rows) / max(1, now.steps - before.steps),
                "running": usage.running,
                "waiting": usage.waiting,
                "kv_percent": 100 * usage.used_share,
            }
            if drafted := now.drafted_tokens - before.drafted_tokens:
                stats["accepted_percent"] = (
                    100 * (now.accepted_tokens - before.accepted_tokens) / drafted
                )
            log.info(_LINE + _DRAFTS * bool(drafted), stats)
            journal.write("throughput", **stats)
