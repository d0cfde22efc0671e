"""What all of a server's requests share."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from itertools import islice
from typing import TypeVar

from jaxinfer.errors import ConfigError
from jaxinfer.frontend.processor import Processor
from jaxinfer.loader.models import LoadedModel, for_text
from jaxinfer.serve import open_files
from jaxinfer.serve.allowance import Allowance
from jaxinfer.serve.bodies import BodyReader
from jaxinfer.serve.errors import Failure, Refused
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.metrics import Metrics
from jaxinfer.serve.openai.store import ResponseStore

T = TypeVar("T")

_SPARE_CONNECTIONS = 4096  # beyond those that have a place


class SpeechThreads:
    """Transcriptions run on these, as they wait for the model and so cannot on the loop."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "jaxinfer-speech")

    async def each(self, items: Iterator[T]) -> AsyncIterator[T]:
        """Nothing is worked out before it is asked for, and no thread is held in between."""
        loop = asyncio.get_running_loop()
        while found := await loop.run_in_executor(self._threads, lambda: [*islice(items, 1)]):
            yield found[0]


class Service:
    """Only the event loop's thread uses it."""

    def __init__(self, loaded: LoadedModel, journal: Journal) -> None:
        self.loaded, self.journal, self.settings = loaded, journal, loaded.settings
        self.model_id = self.settings.server.model_id or loaded.name
        self.started = int(time.time())
        self.metrics = Metrics(loaded.engine)
        server, running = self.settings.server, loaded.max_concurrency
        running *= self.settings.distributed.parallel.dp
        self.places = running + self.settings.engine.max_pending_requests
        self.most_connections = open_files.make_room(self.places + _SPARE_CONNECTIONS)
        self.read_timeout = server.read_timeout / 1000 or math.inf
        self.idle_timeout = server.idle_timeout / 1000 or math.inf
        self._turns = asyncio.Semaphore(running)
        # Live audio must not wait for a long file to end.
        self.file_threads, self.live_threads = SpeechThreads(running), SpeechThreads(running)
        self.sessions = Allowance(
            self.places, f"{self.places} sessions are open, which is the most"
        )
        self.responses = ResponseStore(server.responses)
        self.bodies = BodyReader(server, self.places)
        # Apart from the threads that prepare prompts, which must not wait for a long answer.
        self.composers = ThreadPoolExecutor(self.places, "jaxinfer-answers")
        self._outstanding: set[object] = set()
        if self.model_id in self.settings.adapters:
            raise ConfigError(f"the adapter {self.model_id!r} has the model's own name")

    @property
    def processor(self) -> Processor:
        return for_text(self.loaded)

    @property
    def model_ids(self) -> list[str]:
        return [self.model_id, *self.loaded.adapters]

    def check_model(self, name: object) -> str:
        """The id of the model, or of the adapter, that a request's `model` field asks for."""
        if name is not None and name not in (ids := self.model_ids):
            served = ", ".join(map(repr, ids))
            message = f"the model {name!r:.200} is not served here, only {served}"
            raise Refused(404, "model_not_found", message)
        return str(name or self.model_id)

    def admit(self) -> Callable[[], None]:
        """Takes a place among the running and waiting. Gives a function that returns it."""
        engine, ticket = self.settings.engine, object()
        if len(self._outstanding) >= self.places:
            message = (
                f"the queue is full: engine.max_pending_requests is {engine.max_pending_requests}"
            )
            raise Refused(429, "server_overloaded", message)
        self._outstanding.add(ticket)
        return lambda: self._outstanding.discard(ticket)

    async def take_turn(self, held: ExitStack) -> None:
        """For a transcription."""
        held.callback(self.admit())
        async with self.pending():
            await self._turns.acquire()
            held.callback(self._turns.release)

    def count_refusal(self, failure: Failure, id: str | None = None) -> None:
        """Of a request that has reached no route."""
        self.metrics.count_request("", failure.status)
        self.journal.write("request_rejected", id=id, status=failure.status, code=failure.code)

    @asynccontextmanager
    async def pending(self) -> AsyncIterator[None]:
        """Around the wait for a request to start."""
        patience = self.settings.engine.pending_timeout / 1000
        try:
            async with asyncio.timeout(patience or None):
                yield
        except TimeoutError:
            message = f"the request waited for {patience:g} s, which is engine.pending_timeout"
            raise Refused(503, "request_queue_timeout", message) from None
