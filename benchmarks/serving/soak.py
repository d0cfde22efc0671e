"""Thousands of mixed requests from many clients, a fifth of them malformed or abandoned."""

import argparse
import http.client
import json
import os
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from benchmarks.serving.server import serving

_PATIENCE = 120  # seconds of silence that count as a hang
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_RETRIEVAL = [
    "models.embed.path=sentence-transformers/all-MiniLM-L6-v2",
    "models.rerank.path=cross-encoder/ms-marco-MiniLM-L6-v2",
]
_MALFORMED = [b"", b"{", b"[]", b'{"messages": 1, "prompt": {}, "input": 1}', b'{"a":' + b"[" * 999]


def some_request(luck: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(map(str, range(luck.choice([1, 1, 1, 2, 4, 30]))))
    turns, tokens = [{"role": "user", "content": text}], luck.randint(1, 8)
    common = {"stream": luck.random() < 0.5, "temperature": luck.choice([0, 1]), "top_p": 0.9}
    extras: list[dict[str, Any]] = [
        {},
        {"n": 2},
        {"stop": " "},
        {"json_schema": _SCHEMA},
        {"logprobs": 2},
    ]
    extras += [
        {"repetition_penalty": 1.2},
        {"num_beams": 2, "temperature": 0, "top_p": 1},
        {"prompt_logprobs": 1},
    ]
    forced = {"tools": [{"name": "f", "parameters": _SCHEMA}], "tool_choice": "required"}
    requests: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", {"messages": turns} | (forced if luck.random() < 0.1 else {})),
        *[("/v1/completions", {"prompt": text} | luck.choice(extras))] * 4,
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": turns}),
        ("/tokenize", {"messages": turns}),
    ]
    route, body = luck.choice(requests)
    return route, common | body | {"max_tokens": tokens}


def retrieval_request(luck: random.Random) -> tuple[str, dict[str, Any]]:
    texts = ["some words " * luck.randint(1, 40) for _ in range(luck.randint(1, 8))]
    if luck.random() < 0.5:
        return "/v1/embeddings", {"model": "embed", "input": texts}
    return "/v1/rerank", {"model": "rerank", "query": "words", "documents": texts}


def send(address: str, retrieves: bool, number: int) -> str:
    luck = random.Random(number)
    kind = retrieval_request if retrieves and luck.random() < 0.6 else some_request
    (route, body), fate = kind(luck), number % 10
    if fate == 1:
        body |= {"max_tokens": 400}
    data = luck.choice(_MALFORMED) if fate == 0 else json.dumps(body).encode()
    try:
        with closing(http.client.HTTPConnection(address, timeout=_PATIENCE)) as connection:
            connection.request("POST", route, data)
            if fate == 1:  # from the queue, or while it runs
                if body.get("stream") and luck.random() < 0.5:
                    connection.getresponse().readline()
                time.sleep(luck.random() / 20)
                return "abandoned"
            response = connection.getresponse()
            is_broken = re.search(rb'"(server_error|api_error)"', response.read())
    except (OSError, http.client.HTTPException) as error:
        return f"FAULT: {error!r}"
    if is_broken or response.status != (400 if fate == 0 else 200):
        return f"FAULT: {response.status} from {route}"
    return "refused" if fate == 0 else "answered"


def metric(address: str, name: str) -> float:
    with urlopen(f"http://{address}/metrics") as page:
        return sum(map(float, re.findall(rf"^{name}\b\S* (.*)", page.read().decode(), re.M)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument(
        "--share", metavar="SIZE", help="of memory, with an embedder and a reranker"
    )
    given = parser.parse_args()
    others = [*_RETRIEVAL, f"server.model_memory={given.share}"] if given.share else []
    os.environ["JAX_LOG_COMPILES"] = "1"
    with serving(given.model, *others) as server, ThreadPoolExecutor(given.clients) as clients:
        address, ready, began = urlsplit(server.url).netloc, len(server.log), time.perf_counter()
        outcomes, memory = Counter[str](), []
        for count, outcome in enumerate(
            clients.map(partial(send, address, bool(others)), range(given.requests)), 1
        ):
            outcomes[outcome] += 1
            if count % (given.requests // 10) == 0:
                memory.append(round(metric(address, "process_resident_memory_bytes") / 1e6))
        seconds = time.perf_counter() - began
        time.sleep(1)
        gauges = ["sequences_running", "sequences_waiting", "kv_cache_usage_ratio"]
        left = [metric(address, f"jaxinfer_{name}") for name in gauges]
        loads = metric(address, "jaxinfer_model_loads_total")
        faults = "(?i)traceback|error" + "|compil" * (not others)  # a first load compiles
        lines = [line for line in server.log[ready:] if re.search(faults, line)]
    print(f"{dict(outcomes)} in {seconds:.0f} s\nresident MB after each tenth: {memory}")
    print(f"left running, waiting, in the pool: {left}\ncompiles and errors logged: {len(lines)}")
    print(f"models loaded {loads:.0f} times", *lines[:10], sep="\n")
    if others:  # whose memory depends on which are loaded
        is_growing = max(memory[6:]) > 1.1 * max(memory[:6])
    else:
        is_growing = memory[-1] > 1.03 * memory[len(memory) // 2]
    sys.exit(any(left) or bool(lines) or is_growing or any("FAULT" in kind for kind in outcomes))


if __name__ == "__main__":
    main()
