"""Timing any OpenAI-compatible server under requests that arrive at random."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from jaxinfer.errors import ConfigError

_WORDS = "time year way day man thing world life hand part child eye place work week case point"
_MOST_AT_ONCE = 1024
_PATIENCE = 600  # seconds of silence


@dataclass(frozen=True)
class Traffic:
    url: str  # such as http://127.0.0.1:8080/v1
    model: str
    requests: int
    rate: float  # requests a second, as a Poisson process. 0 sends all at once
    prompt_tokens: int  # really words, most of which are one token
    tokens: int
    ignore_eos: bool


@dataclass(frozen=True)
class Report:
    completed: int
    failed: int
    first_failure: str | None
    seconds: float
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    time_to_first_token_s: dict[str, float]  # percentiles, as are the next two
    time_per_token_s: dict[str, float]
    latency_s: dict[str, float]


class _Timed(NamedTuple):
    first_token: float
    latency: float
    prompt_tokens: int
    tokens: int


def send_traffic(traffic: Traffic, api_key: str | None) -> Report:
    if not traffic.url.startswith(("http://", "https://")):
        raise ConfigError("--url must begin with http:// or https://, and usually ends in /v1")
    api_key = (api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("the API key has a character that a header cannot hold")
    arrivals, words = random.Random(0), random.Random()  # new prompts, so that no cache helps
    began = due = time.perf_counter()
    threads, futures = ThreadPoolExecutor(_MOST_AT_ONCE), []
    try:
        for _ in range(traffic.requests):
            prompt = " ".join(words.choices(_WORDS.split(), k=traffic.prompt_tokens))
            time.sleep(max(0, due - time.perf_counter()))
            futures.append(threads.submit(_ask, traffic, api_key, prompt, due))
            due += arrivals.expovariate(traffic.rate) if traffic.rate else 0
        outcomes = [future.result() for future in futures]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    seconds = time.perf_counter() - began
    done = [outcome for outcome in outcomes if isinstance(outcome, _Timed)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if not done:
        raise ConfigError(f"every request failed, the first with: {failures[0]}")
    return Report(
        len(done),
        len(failures),
        next(iter(failures), None),
        seconds,
        len(done) / seconds,
        sum(timed.prompt_tokens for timed in done) / seconds,
        sum(timed.tokens for timed in done) / seconds,
        _percentiles([timed.first_token for timed in done]),
        _percentiles([(t.latency - t.first_token) / max(t.tokens - 1, 1) for t in done]),
        _percentiles([timed.latency for timed in done]),
    )


def _ask(traffic: Traffic, api_key: str | None, prompt: str, due: float) -> _Timed | str:
    """Times count from when it was due, so that a late start is not hidden."""
    body: dict[str, Any] = {
        "model": traffic.model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": traffic.tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    } | ({"ignore_eos": True} if traffic.ignore_eos else {})
    headers = {"content-type": "application/json"}
    headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
    first, usage = 0.0, None
    try:
        url = urlsplit(traffic.url.rstrip("/"))
        connect = (
            http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        )
        with closing(connect(url.netloc, timeout=_PATIENCE)) as connection:
            connection.request("POST", f"{url.path}/chat/completions", json.dumps(body), headers)
            if (response := connection.getresponse()).status != 200:
                return f"{response.status} {response.read(300)!r}"
            for line in response:
                if not (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    continue
                if "error" in (chunk := json.loads(data)):
                    return repr(chunk["error"])[:300]
                if not first and any(map(_has_output, chunk.get("choices") or ())):
                    first = time.perf_counter() - due
                usage = chunk.get("usage") or usage
        if usage is None:
            return "the stream gave no usage"
        return _Timed(
            first, time.perf_counter() - due, usage["prompt_tokens"], usage["completion_tokens"]
        )
    except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
        return f"{type(error).__name__}: {error}"


def _has_output(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("finish_reason")) or any(v for k, v in delta.items() if k != "role")


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
