"""The Python front: `load`, `generate` and `LLM`."""

import os
import queue
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxinfer.config import Layer
from jaxinfer.console import progress
from jaxinfer.engine.request import Event, Failed, Logits, Request
from jaxinfer.errors import RequestError
from jaxinfer.pipeline import Pipeline
from jaxinfer.reply import Completion, Delta, Reply
from jaxinfer.sources import configure
from jaxinfer.text.prompts import Prompt
from jaxinfer.text.tokenizer import Tokenizer


class LLM:
    """A loaded model, from `load`. Calls from several threads share batches."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @property
    def tokenizer(self) -> Tokenizer:
        return self._pipeline.prompts.require_tokenizer()

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Answers a string (one user turn), a list of messages or a list of token ids."""
        reply = self._pipeline.prepare(prompt, options)
        for _ in stream_reply(self._pipeline, reply):
            pass
        return reply.completion()

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Delta, None, None]:
        """Like `generate`, piece by piece. Closing the iterator cancels the request."""
        return stream_reply(self._pipeline, self._pipeline.prepare(prompt, options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """Answers all prompts, in order. They are all checked before any runs."""
        if isinstance(prompts, str):
            raise RequestError("generate_batch takes a list of prompts, not one string")
        replies = [self._pipeline.prepare(prompt, options) for prompt in prompts]
        with (
            _submitted(self._pipeline, [reply.request for reply in replies]) as events,
            progress("Generating", len(replies)) as advance,
        ):
            remaining = len(replies)
            while remaining:
                index, event = events.get()
                replies[index].feed(event)
                if replies[index].is_done:
                    remaining -= 1
                    advance(1)
        return [reply.completion() for reply in replies]

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, as [tokens, vocabulary]."""
        ids = self._pipeline.prompts.encode(ids, chat=False, reply_tokens=0)
        logits, filled = np.empty((len(ids), self._pipeline.plan.model.vocabulary), np.float32), 0
        with _submitted(self._pipeline, [Request(ids, max_tokens=0)]) as events:
            while isinstance(event := events.get()[1], Logits):
                logits[filled : filled + len(event.rows)] = event.rows
                filled += len(event.rows)
        if isinstance(event, Failed):
            raise event.error
        return logits

    def close(self) -> None:
        """Frees the model's memory. Requests in progress fail."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._pipeline.plan.describe()}>"


def load(model: str | os.PathLike[str], /, **sections: Mapping[str, Any]) -> LLM:
    """Loads a hub id, `hub/id:file.gguf`, a folder, a `.gguf`, a checkpoint or a `.toml`.

    Each keyword is a section of the config file, as in `engine={"max_context": 2048}`.
    """
    config = configure(os.fspath(model), Layer("load()", sections), log_level="warning")
    return LLM(Pipeline(config.settings, compile_all=False))


_kept: dict[str, LLM] = {}
_keeping = threading.Lock()


def generate(model: str | os.PathLike[str], prompt: Prompt, **options: Any) -> Completion:
    """`load(model).generate(...)`, keeping the model loaded until another is named."""
    name = os.fspath(model)
    key = os.path.realpath(name) if os.access(name, os.F_OK) else name
    with _keeping:
        if key not in _kept or _kept[key]._pipeline.engine.stopped:
            _kept.clear()  # it is freed as soon as no other thread is using it
            _kept[key] = load(name)
        llm = _kept[key]
    return llm.generate(prompt, **options)


def stream_reply(pipeline: Pipeline, reply: Reply) -> Generator[Delta, None, None]:
    with _submitted(pipeline, [reply.request]) as events:
        while not reply.is_done:
            if delta := reply.feed(events.get()[1]):
                yield delta


@contextmanager
def _submitted(
    pipeline: Pipeline, requests: Sequence[Request]
) -> Iterator[queue.SimpleQueue[tuple[int, Event]]]:
    """The requests' events, each with its request's index. Leaving cancels what still runs."""
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()

    def submit(index: int) -> Any:
        return pipeline.engine.submit(requests[index], lambda event: events.put((index, event)))

    with ExitStack() as cancellations:
        for index in range(len(requests)):
            cancellations.callback(submit(index))
        yield events
