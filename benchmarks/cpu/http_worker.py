"""A client of jaxinfer's server, which streams a reply that is sampled with top-p."""

import json
import sys
import time
from functools import partial
from urllib.request import Request, urlopen

from benchmarks.cpu.worker import Figures, Work, answer
from benchmarks.serving.server import serving


def measure(url: str, work: Work) -> Figures:
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True, "ignore_eos": True}
    body |= {"max_tokens": work.tokens + 1, "temperature": 0.6, "top_p": 0.95, "seed": 0}
    with urlopen(Request(f"{url}/chat/completions", json.dumps(body).encode())) as lines:
        times = [time.perf_counter() for line in lines if line.startswith(b"data:")]
    return {"decode": work.tokens / (times[-1] - times[1])}  # the first event has no token


def main(path: str, threads: str) -> None:
    with serving(path, f"engine.threads={threads}", "speculative.backend=none") as server:
        answer("jaxinfer's server", partial(measure, server.url))


if __name__ == "__main__":
    main(*sys.argv[1:])
