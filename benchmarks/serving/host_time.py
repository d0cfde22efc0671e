"""The engine thread's CPU time for each decode step, with no device behind it.

Requests are sampled chat replies with a stop string, after about 1,000 tokens of context, and a
second thread reads their deltas as `LLM.stream` does. All that the engine's thread does is counted:
scheduling, packing the batch and the sampling settings, detokenizing, parsing, handing deltas
over, and any garbage collection that it sets off. Only the compiled programs are replaced, by
functions that give tokens of English at once, so XLA's own time to launch a step is not counted.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from jaxinfer.config import Layer
from jaxinfer.frontend import blocking
from jaxinfer.frontend.processor import Processor
from jaxinfer.loader.models import TextModel
from jaxinfer.loader.settings import configure
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.programs import Programs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, REPLY_TOKENS = 800, 400
OPTIONS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "stop": ["\nObservation:"]}


class Drawn:
    """Tokens on a device that is slower than the host, so that steps overlap."""

    def __init__(self, tokens: NDArray[np.int32]) -> None:
        self._tokens = tokens

    def is_ready(self) -> bool:
        return False

    def __array__(self, *_: Any, **__: Any) -> NDArray[np.int32]:
        return self._tokens


class StandIn:
    """In place of the programs. Each row reads on in `text`, from a place of its own."""

    def __init__(self) -> None:
        self.text = np.zeros(0, np.int32)
        self.launches: list[tuple[float, int]] = []  # the thread's time, and the rows that draw

    def reserve(self) -> Callable[[], list[Any]]:
        return list

    def copy_block(self) -> Callable[..., Any]:
        return lambda kv_caches, *_: kv_caches

    def forward(self, bucket: Bucket) -> Callable[..., Any]:
        return lambda held, kv_caches, *_: (kv_caches, None, None, None)

    def draw(self, rows: int, greedy: bool) -> Callable[..., Drawn]:
        def draw(logits: None, draws: NDArray[np.float32]) -> Drawn:
            self.launches.append((time.thread_time(), int(np.count_nonzero(draws[:, 0]))))
            return Drawn(self.text.take(97 * np.arange(rows) + len(self.launches), mode="wrap"))

        return draw


def step_seconds(processor: Processor, device: StandIn, requests: int) -> list[float]:
    """Of the steps in which all of them decode."""
    starts = np.random.default_rng().integers(len(device.text) - PROMPT_TOKENS, size=requests)
    prompts = (
        processor.tokenizer.decode(device.text[at : at + PROMPT_TOKENS].tolist()) for at in starts
    )
    options = OPTIONS | {"max_tokens": REPLY_TOKENS}
    request_states = [processor.prepare(prompt, options) for prompt in prompts]
    device.launches.clear()
    for _ in blocking.updates(processor, request_states):
        pass
    times = [moment for moment, rows in device.launches if rows == requests]
    return [end - start for start, end in pairwise(times[2:])]


def measure(counts: Sequence[int], rounds: int) -> None:
    engine = {"max_concurrency": max(counts), "prefill_chunk": 2048, "kv_dtype": "nvfp4"}
    values = {"model.reasoning_tags": ["<think>", "</think>"], "engine": engine}
    values["speculative"] = {"backend": "none"}  # as on a GPU
    settings = configure(MODEL, Layer("benchmark", values), log_level="warning").settings
    device = StandIn()
    names = "reserve", "copy_block", "forward", "draw"
    with (
        patch.multiple(Programs, **{name: getattr(device, name) for name in names}),
        closing(TextModel(settings, compile_all=False)) as processor,
    ):
        pages = sorted(Path(__file__).parents[2].glob("docs/**/*.md"))
        english = "".join(page.read_text() for page in pages).replace("<", "")  # no special token
        device.text = np.array(processor.tokenizer.encode(english), np.int32)
        print("requests   mean ms  median ms  longest ms")
        for requests in counts:
            steps = [
                1e3 * s for _ in range(rounds) for s in step_seconds(processor, device, requests)
            ]
            mean, median = statistics.mean(steps), statistics.median(steps)
            print(f"{requests:8} {mean:9.3f} {median:10.3f} {max(steps):11.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    measure(given.requests, given.rounds)


if __name__ == "__main__":
    main()
