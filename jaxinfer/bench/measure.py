"""Timing a model through the engine."""

import dataclasses
import queue
import statistics
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from jaxinfer.config import Settings
from jaxinfer.config.keys import replace
from jaxinfer.engine.request import Event, Failed, Finished, Token
from jaxinfer.errors import ConfigError
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.prompts import EncodedPrompt
from jaxinfer.loader.models import TextModel
from jaxinfer.platform import machine
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.plan import Plan
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.sampler import Sampler

_GREEDY = SamplingParams()


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    tokens: int
    depth: int
    requests: int
    repeat: int


@dataclass(frozen=True)
class Result:
    model: str
    device: str
    kernels: str
    load_s: float
    prefill_tokens_per_s: float
    time_to_first_token_s: float
    decode_tokens_per_s: float  # of all requests together
    decode_gb_per_s: float
    weight_bytes: int
    kv_bytes: int  # the part of the pool that the workload fills
    peak_memory_bytes: int  # of the device, or of the process on a CPU


@dataclass(frozen=True)
class Throughput:
    tokens_per_s: float  # generated, from the submission of all requests to the end of the last
    median_gap_s: float  # between a request's tokens
    p99_gap_s: float


def measure(settings: Settings, work: Workload) -> Result:
    began = time.perf_counter()
    with closing(TextModel(without_shortcuts(settings), compile_all=False)) as processor:
        return measure_loaded(processor, work, time.perf_counter() - began)


def measure_loaded(processor: Processor, work: Workload, load_s: float) -> Result:
    plan = processor.plan
    blocks = _blocks_needed(plan, work)
    token_times(processor, work.prompt_tokens, 2, 1)  # compiles, if this start is cold
    first_token = statistics.median(
        token_times(processor, work.prompt_tokens, 1, 1)[0][0] for _ in range(work.repeat)
    )
    token_times(processor, min(work.depth, 8), 4, work.requests)
    decode = statistics.median(
        decode_rate(token_times(processor, work.depth, work.tokens, work.requests))
        for _ in range(work.repeat)
    )
    context = work.requests * (work.depth + work.tokens / 2)
    stats = plan.device.handle.memory_stats() if plan.device.is_present else None
    peak = (stats or {}).get("peak_bytes_in_use")
    return Result(
        model=plan.bundle.info.name,
        device=plan.device.name,
        kernels=plan.ops.describe(),
        load_s=load_s,
        prefill_tokens_per_s=work.prompt_tokens / first_token,
        time_to_first_token_s=first_token,
        decode_tokens_per_s=decode,
        decode_gb_per_s=decode / work.requests * bytes_a_step(plan, context) / 1e9,
        weight_bytes=plan.weight_bytes,
        kv_bytes=blocks * plan.kv.layout.block_bytes,
        peak_memory_bytes=peak or machine.peak_memory(),
    )


def measure_throughput(
    processor: Processor, prompt: int, tokens: int, requests: int, sampling: SamplingParams
) -> Throughput:
    """Of requests that come all at once. Each decode bucket and a full prefill run once before."""
    plan = processor.plan
    _blocks_needed(plan, Workload(prompt, tokens, prompt, requests, 1))
    for bucket in plan.buckets.decoding():
        token_times(processor, min(prompt, 8), min(tokens, 4), bucket.rows, sampling)
    token_times(processor, prompt, 1, -(-plan.buckets.max_tokens // prompt), sampling)
    times = np.array(token_times(processor, prompt, tokens, requests, sampling))
    median, p99 = np.percentile(np.diff(times), [50, 99]).tolist()
    return Throughput(float(times.size / times.max()), median, p99)


def without_shortcuts(settings: Settings) -> Settings:
    """A prompt that is timed again must run again, and replies to random ones tend to repeat."""
    drafts = {"speculative.draft_tokens": 0} if settings.speculative.backend == "auto" else {}
    return replace(settings, {"context_cache.prefix_reuse": False} | drafts)


def _blocks_needed(plan: Plan, work: Workload) -> int:
    prefill, decode = work.prompt_tokens + 2, work.depth + work.tokens
    layout = plan.kv.layout
    blocks = max(layout.blocks_for(prefill), work.requests * layout.blocks_for(decode))
    for key, needed, given in [
        ("max_context", max(prefill, decode), plan.max_context),
        ("max_concurrency", work.requests, plan.buckets.max_rows),
        ("context_capacity", blocks * layout.block_bytes, plan.kv.bytes),
    ]:
        if needed > given:
            raise ConfigError(f"this benchmark needs engine.{key} of {needed}, not {given}")
    return blocks


def token_times(
    processor: Processor,
    prompt: int,
    tokens: int,
    requests: int,
    sampling: SamplingParams = _GREEDY,
) -> list[list[float]]:
    """When each token of each request arrived, in seconds from their submission."""
    ids = np.random.default_rng(0).integers(processor.plan.vocabulary, size=(requests, prompt))
    times: list[list[float]] = [[] for _ in ids]
    ended: queue.SimpleQueue[Finished | Failed] = queue.SimpleQueue()
    began = time.perf_counter()
    for seed, (row, arrivals) in enumerate(zip(ids.tolist(), times, strict=True)):

        def listener(event: Event, arrivals: list[float] = arrivals) -> None:
            if isinstance(event, Token):
                arrivals.append(time.perf_counter() - began)
            elif isinstance(event, Finished | Failed):
                ended.put(event)

        request = processor.prompts.longest_request(EncodedPrompt(row), tokens)
        sampler = Sampler(dataclasses.replace(sampling, seed=seed), request.prompt)
        request = dataclasses.replace(request, max_tokens=tokens, sampler=sampler)
        processor.engine.submit(request, listener)
    for _ in ids:
        if isinstance(end := ended.get(), Failed):
            raise end.error
    return times


def decode_rate(times: list[list[float]]) -> float:
    """Counts from the moment that every request is past its prompt."""
    start, end = max(row[0] for row in times), max(row[-1] for row in times)
    return sum(moment > start for row in times for moment in row) / (end - start)


def bytes_a_step(plan: Plan, context: float) -> float:
    """The weights that a token reads, the KV of `context` tokens, and a recurrent state."""
    layout = plan.kv.layout
    tokens = sum(min(context, g.window or context) for g in layout.groups if not g.state_pages)
    return plan.active_bytes + (tokens / PAGE_TOKENS + layout.state_blocks) * layout.block_bytes
