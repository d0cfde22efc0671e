"""The server's stats: metrics for Prometheus, and periodic throughput lines in the log."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxinfer.engine.stats import Counters, EngineStats
from jaxinfer.results import Completion
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.models import Models
from jaxinfer.serve.served import Served

log = logging.getLogger(__name__)

M = TypeVar("M", Counter, Histogram)

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_LINE = (
    "prefill %(prefill_tokens_per_s).1f tokens/s, decode %(decode_tokens_per_s).1f tokens/s, "
    "%(rows_per_step).1f requests a step, %(running)d running, %(waiting)d waiting, "
    "KV %(kv_percent).0f%% used"
)
_DRAFTS = ", %(accepted_percent).0f%% of drafts accepted"


def _gauges(engine: EngineStats) -> list[tuple[str, str, float]]:
    usage = engine.usage
    return [
        ("sequences_running", "Sequences that hold pages", usage.running),
        ("sequences_waiting", "Sequences in the queue", usage.waiting),
        ("kv_cache_usage_ratio", "The share of the pool in use", usage.used_share),
        ("kv_cache_kept_ratio", "The share that is kept for reuse", usage.kept_share),
        ("host_cache_usage_ratio", "The share of the host tier in use", usage.host_share),
        ("disk_cache_bytes", "The size of the disk tier's files", usage.disk_bytes),
    ]


def _counters(engine: EngineStats) -> list[tuple[str, str, float]]:
    counters, usage = engine.counters, engine.usage
    return [
        ("prefill_tokens", "Tokens of prompts that were run", counters.prefill_tokens),
        ("cached_tokens", "Tokens of prompts that were reused", counters.cached_tokens),
        ("restored_blocks", "Blocks brought back from the host", usage.restored),
        ("disk_restored_blocks", "Blocks brought back from the disk", usage.disk_restored),
        ("disk_errors", "Files of the disk tier that were damaged or unwritten", usage.disk_errors),
        ("generated_tokens", "Tokens that were generated", counters.generated_tokens),
        ("drafted_tokens", "Drafts that were verified", counters.drafted_tokens),
        ("accepted_tokens", "Drafts that were accepted", counters.accepted_tokens),
        ("steps", "Forward passes", counters.steps),
        ("preemptions", "Times that a sequence gave up its pages", usage.preemptions),
    ]


class _ModelCollector(Collector):
    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        families, models = dict[str, Any](), self._models

        def add(kind: Any, model: str, facts: list[tuple[str, str, float]]) -> None:
            for name, help, value in facts:
                new = kind(f"jaxinfer_{name}", help, labels=["model"] * models.are_several)
                families.setdefault(name, new).add_metric([model] * models.are_several, value)

        for model, served in models.residency:
            add(GaugeMetricFamily, model, _gauges(served.loaded.engine))
            add(CounterMetricFamily, model, _counters(served.loaded.engine))
        for slot in models.slots:
            gauges: list[tuple[str, str, float]] = [
                ("model_loaded", "Whether it is in memory", bool(slot.served)),
                ("model_memory_bytes", "Its share of server.model_memory", slot.size),
            ]
            add(GaugeMetricFamily, slot.name, gauges)
            add(CounterMetricFamily, slot.name, [("model_loads", "Times it loaded", slot.loads)])
        return families.values()


class Metrics:
    """With several models, each metric has the label `model`."""

    def __init__(self, has_several_models: bool) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._labels = labels = ["model"] * has_several_models

        def seconds(name: str, help: str) -> Histogram:
            name = f"jaxinfer_{name}_seconds"
            return Histogram(name, help, labels, buckets=_SECONDS, registry=registry)

        self._first = seconds("time_to_first_token", "From a request's arrival to its first text")
        self._queue = seconds("queue", "How long a reply waited for the engine")
        self._per_token = seconds("time_per_token", "A reply's mean time between tokens")
        count = partial(Counter, registry=registry)
        self._audio = count("jaxinfer_audio_seconds", "Audio transcribed", labels)
        self._requests = count(
            "jaxinfer_requests", "Requests answered", [*labels, "route", "status"]
        )

    def watch(self, models: Models) -> None:
        self.registry.register(_ModelCollector(models))

    def count_request(self, model: str, route: str, status: int) -> None:
        self._requests.labels(*[model] * len(self._labels), route, status).inc()

    def count_audio(self, model: str, seconds: float) -> None:
        self._of(model, self._audio).inc(seconds)

    def time_first_token(self, model: str, seconds: float) -> None:
        self._of(model, self._first).observe(seconds)

    def time_reply(self, model: str, done: Completion) -> None:
        self._of(model, self._queue).observe(done.timings.queue)
        if (later := done.usage.completion_tokens - 1) > 0:
            self._of(model, self._per_token).observe(done.timings.decode / later)

    def _of(self, model: str, metric: M) -> M:
        return metric.labels(model) if self._labels else metric


async def log_throughput(models: Models, journal: Journal, interval: float) -> None:
    """A line for each model and interval, in seconds, in which it worked. 0 logs nothing."""
    while interval:
        began = time.perf_counter()
        before = WeakKeyDictionary({its: its.loaded.engine.counters for _, its in models.residency})
        await asyncio.sleep(interval)
        for stats in _throughputs(models, before, time.perf_counter() - began):
            line = "%(model)s: " * models.are_several + _LINE
            log.info(line + _DRAFTS * ("accepted_percent" in stats), stats)
            journal.write("throughput", **stats)


def _throughputs(
    models: Models, earlier: Mapping[Served, Counters], elapsed: float
) -> Iterator[dict[str, Any]]:
    for model, served in models.residency:
        now, usage = served.loaded.engine.counters, served.loaded.engine.usage
        if now == (before := earlier.get(served, Counters())):
            continue
        stats = {
            "model": model,
            "prefill_tokens_per_s": (now.prefill_tokens - before.prefill_tokens) / elapsed,
            "decode_tokens_per_s": (now.generated_tokens - before.generated_tokens) / elapsed,
            "rows_per_step": (now.rows - before.rows) / max(1, now.steps - before.steps),
            "running": usage.running,
            "waiting": usage.waiting,
            "kv_percent": 100 * usage.used_share,
        }
        if drafted := now.drafted_tokens - before.drafted_tokens:
            accepted = now.accepted_tokens - before.accepted_tokens
            stats["accepted_percent"] = 100 * accepted / drafted
        yield stats
