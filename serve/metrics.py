"""What `/metrics` shows to Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxinfer.engine.stats import Watched
from jaxinfer.results import Completion

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class _EngineFigures(Collector):
    def __init__(self, engine: Watched) -> None:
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
    def __init__(self, engine: Watched) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineFigures(engine))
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
