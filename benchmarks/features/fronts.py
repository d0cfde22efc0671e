"""The server's protocols and the command line, against Python."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from urllib.request import Request, urlopen

from benchmarks.cpu import models
from benchmarks.features.comparison import SCALES, Comparison, flags, fresh_text, timed
from benchmarks.features.python import STORY, load, reply
from benchmarks.serving.server import serving


def post(url: str, **body: Any) -> None:
    with urlopen(Request(url, json.dumps({"model": "m"} | body).encode())) as response:
        response.read()


def protocols() -> Iterator[Comparison]:
    asked = [{"role": "user", "content": STORY}]
    routes = {
        "chat/completions": lambda n: {"messages": asked, "max_tokens": n},
        "completions": lambda n: {"prompt": STORY, "max_tokens": n, "ignore_eos": True},
        "responses": lambda n: {"input": asked, "max_output_tokens": n},
        "messages": lambda n: {"messages": asked, "max_tokens": n},
    }

    def echo(tokens: int, choices: int) -> None:
        context = fresh_text(tokens)
        prompts = [f"{context} choice {n}" for n in range(choices)]
        post(f"{server.url}/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=0)

    settings = "server.model_id=m", "speculative.backend=none"
    with load() as llm, serving(models.smollm_gguf("Q8_0"), *settings) as server:
        for scale, (route, body), stream in product(SCALES, routes.items(), [False, True]):
            tokens, name = 16 * scale, f"`/v1/{route}`" + ", streamed" * stream
            ours = timed(post, f"{server.url}/{route}", **body(tokens), stream=stream)
            yield Comparison(name, f"{tokens} tokens", "Python", ours, timed(reply, llm, tokens))
        for scale in SCALES:
            one, four = (timed(echo, 100 * scale, choices) for choices in (1, 4))
            yield Comparison("`echo` of four choices", f"{100 * scale} tokens", "one", four, one)
            schema, size = flags(2 * scale), f"{2 * scale} booleans"
            format = {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}
            ours = timed(
                post, f"{server.url}/chat/completions", messages=asked, response_format=format
            )
            theirs = timed(reply, llm, 2000, json_schema=schema)
            yield Comparison("`response_format`", size, "Python", ours, theirs)


def command_line() -> Iterator[Comparison]:
    """From the first token to the last, which leaves out the start."""

    def run(tokens: int) -> float:
        flags = f"--prompt={STORY}", f"--max-tokens={tokens}", "--spec=none"
        command = [sys.executable, "-m", "jaxinfer", "run", str(models.smollm_gguf("Q8_0")), *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
            assert process.stdout
            times = [time.perf_counter() for _ in iter(partial(process.stdout.read, 999), b"")]
        return times[-1] - times[0]

    def decode(tokens: int) -> float:
        return llm.generate(STORY, max_tokens=tokens).timings.decode

    with load() as llm:
        for tokens in (16 * scale for scale in SCALES):
            pair = partial(run, tokens), partial(decode, tokens)
            yield Comparison("`jaxinfer run`", f"{tokens} tokens", "Python", *pair)
