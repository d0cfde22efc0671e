"""A loaded model in the server: its queue, and what it makes ready before a first request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from itertools import islice
from typing import Self, TypeVar

from jaxinfer.config import Settings
from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.loader.models import LoadedModel, TextModel, load_model
from jaxinfer.serve.errors import Refused
from jaxinfer.text.tokenizer import warm_up

log = logging.getLogger(__name__)

T = TypeVar("T")


class SpeechThreads:
    """Transcriptions run on these, as they wait for the model and so cannot on the loop."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "jaxinfer-speech")

    async def each(self, items: Iterator[T]) -> AsyncIterator[T]:
        """Nothing is worked out before it is asked for, and no thread is held in between."""
        loop = asyncio.get_running_loop()
        while found := await loop.run_in_executor(self._threads, lambda: [*islice(items, 1)]):
            yield found[0]


class Served:
    """Only the event loop's thread uses it."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded, self.settings = loaded, loaded.settings
        running = loaded.max_concurrency * self.settings.distributed.parallel.dp
        self.places = running + self.settings.engine.max_pending_requests
        self._turns, self._outstanding = asyncio.Semaphore(running), set[object]()
        # Live audio must not wait for a long file to end.
        self.file_threads, self.live_threads = SpeechThreads(running), SpeechThreads(running)

    @classmethod
    def load(cls, settings: Settings) -> Self:
        loaded = load_model(settings, compile_all=True)
        with ExitStack() as unless_ready:
            unless_ready.callback(loaded.close)
            if isinstance(loaded, TextModel):
                _prepare_text(loaded)
            elif loaded.use == "transcribe":
                _prepare_speech(loaded)
            unless_ready.pop_all()
        return cls(loaded)

    def admit(self) -> Callable[[], None]:
        """Takes a place among the running and waiting. Gives a function that returns it."""
        if len(self._outstanding) >= self.places:
            raise queue_full(self.settings)
        self._outstanding.add(ticket := object())
        return lambda: self._outstanding.discard(ticket)

    async def take_turn(self, held: ExitStack) -> None:
        """For a request that is not scheduled token by token."""
        held.callback(self.admit())
        async with pending(self.settings):
            await self._turns.acquire()
            held.callback(self._turns.release)


def queue_full(settings: Settings) -> Refused:
    most = settings.engine.max_pending_requests
    message = f"the queue is full: engine.max_pending_requests is {most}"
    return Refused(429, "server_overloaded", message)


@asynccontextmanager
async def pending(settings: Settings) -> AsyncIterator[None]:
    """Around the wait for a request to start."""
    patience = settings.engine.pending_timeout / 1000
    try:
        async with asyncio.timeout(patience or None):
            yield
    except TimeoutError:
        message = f"the request waited for {patience:g} s, which is engine.pending_timeout"
        raise Refused(503, "request_queue_timeout", message) from None


def _prepare_speech(loaded: LoadedModel) -> None:
    warm_up(loaded.tokenizer)
    try:
        loaded.transcriber.detector()
    except RequestError as error:
        log.info("Requests cannot ask for voice detection: %s", error)


def _prepare_text(processor: Processor) -> None:
    """Builds what a first request otherwise would, while holding up every other stream."""
    tokenizer = processor.prompts.require_tokenizer()
    warm_up(tokenizer)
    _try(processor, "", {}, "Only /v1/completions")
    _try(processor, [0], {"regex": "a"}, "No constraint")


def _try(processor: Processor, prompt: Prompt, options: dict[str, object], lack: str) -> None:
    try:
        processor.prepare(prompt, {"num_beams": 1, "ignore_eos": False, "max_tokens": 1} | options)
    except RequestError as error:
        log.warning("%s will work: %s", lack, error)
