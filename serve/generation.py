"""A call's prompts in the engine, and the updates that come back. All text protocols use it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self, TypeVar

from msgspec import structs
from starlette.requests import ClientDisconnect

from jaxinfer.config import Options
from jaxinfer.engine.request import Started
from jaxinfer.errors import Error, RequestError
from jaxinfer.frontend.processor import Processor, RequestBuilder
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.frontend.request_state import RequestState, Update
from jaxinfer.platform.machine import no_full_collections
from jaxinfer.results import Completion, Delta
from jaxinfer.serve.call import Call
from jaxinfer.serve.served import pending
from jaxinfer.text.tools.definitions import read_tools

T = TypeVar("T")

ReadOptions = Callable[[Processor], Options]  # runs in a thread, as a `logit_bias` may be long

_BRIEF = 2000  # tokens and logprobs, which take a few milliseconds to write out
_MANY_LOGPROBS = 20_000


async def prompt_ids(call: Call, prompt: Prompt, read_options: ReadOptions) -> list[int]:
    """Images are decoded for it, and cached under the options' `cache_salt`."""
    processor = call.processor

    def encode() -> list[int]:
        options = read_options(processor)
        return processor.prompts.encode(prompt, options, read_tools(options.tools)).ids

    return await call.preprocess(encode)


class Generation:
    def __init__(self, call: Call) -> None:
        self._call, self._service = call, call.service
        self.states: list[RequestState] = []  # one for each prompt
        self.cached_tokens = 0  # of the first to start
        self._updates = asyncio.Queue[tuple[int, Update | ClientDisconnect]]()
        self._replies, self._logprobs, self._is_over = 0, 0, False
        call.cleanup.callback(self._end)
        call.watch_client().add_done_callback(self._on_disconnect)

    @classmethod
    async def start(cls, call: Call, prompts: Sequence[Prompt], read_options: ReadOptions) -> Self:
        """Returns when the engine has begun, so that any refusal comes before a stream does."""
        self, processor = cls(call), call.processor
        call.work.callback(call.served.admit())
        async with pending(call.served.settings):
            await self._prepare(processor, prompts, read_options)
            self._replies = sum(len(state.replies) for state in self.states)
            loop = asyncio.get_running_loop()
            for index, state in enumerate(self.states):
                sink = partial(loop.call_soon_threadsafe, partial(self._receive, index))
                call.work.callback(state.start(processor.engine, sink))
            _, started = await self._next()
        self.cached_tokens = started.cached_tokens if isinstance(started, Started) else 0
        call.note(
            "request_start", prompt_tokens=self.prompt_tokens, cached_tokens=self.cached_tokens
        )
        return self

    @property
    def prompt_tokens(self) -> int:
        return sum(len(state.prompt) for state in self.states)

    @property
    def completions(self) -> list[Completion]:
        """Those that have ended, in that order."""
        return self._call.completions

    async def updates(self) -> AsyncIterator[tuple[int, Delta | Completion]]:
        """Each with the index of its prompt. What a slow client has not read waits here as text."""
        remaining = self._replies
        while remaining:
            index, update = await self._next()
            if not isinstance(update, Started):
                remaining -= isinstance(update, Completion)
                yield index, update

    async def complete(self) -> list[tuple[int, Completion]]:
        done = [(i, update) async for i, update in self.updates() if isinstance(update, Completion)]
        return sorted(done, key=lambda entry: (entry[0], entry[1].index))

    async def compose(self, write: Callable[[], T]) -> T:
        """For work that grows with the prompts and logprobs. If it is long, a thread does it."""
        echoes = sum(len(state.prompt) * len(state.replies) for state in self.states)
        if echoes + self._logprobs < _BRIEF:
            return write()
        return await asyncio.get_running_loop().run_in_executor(self._service.composers, write)

    async def _prepare(
        self, processor: Processor, prompts: Sequence[Prompt], read_options: ReadOptions
    ) -> None:
        call = self._call
        adapter = call.model if call.slot and call.model != call.slot.name else None

        def make_builder() -> RequestBuilder:
            options = structs.replace(read_options(processor), adapter=adapter)
            return RequestBuilder(processor, options)

        own = ThreadPoolExecutor(1)  # as a slow grammar must hold no thread that prompts need
        try:
            builder = await call.in_thread(make_builder, own)
        finally:
            own.shutdown(wait=False)
        for prompt in prompts:
            self.states.append(await call.in_thread(partial(builder.build, prompt)))
            self._expect_logprobs(self.states[-1])
        if sum(len(state.requests) for state in self.states) > 1:
            self.states = await call.in_thread(partial(processor.together, self.states))

    def _receive(self, index: int, update: Update) -> None:
        if self._is_over:  # the engine had it on its way
            return
        call = self._call
        self._updates.put_nowait((index, update))
        if isinstance(update, Delta):
            call.first_delta = call.first_delta or time.perf_counter()
            self._count_logprobs(sum(1 + len(logprob.top) for logprob in update.logprobs))
            if refusal := self._too_many(self._logprobs):
                self._updates.put_nowait((index, refusal))
                call.work.close()
        elif isinstance(update, Completion):
            call.completions.append(update)
            if len(call.completions) == self._replies:
                call.work.close()

    async def _next(self) -> tuple[int, Started | Delta | Completion]:
        if not self._updates.empty():  # or a backlog would keep the loop to itself
            await asyncio.sleep(0)
        self._call.check_client()
        index, update = await self._updates.get()
        if isinstance(update, Exception):
            raise update
        return index, update

    def _on_disconnect(self, _: object) -> None:
        if self._replies:  # else its place is held until the thread that prepares it is free
            self._call.work.close()
        self._updates.put_nowait((0, ClientDisconnect()))

    def _end(self) -> None:
        """Frees its replies now. They would otherwise wait for a full collection, and slow it."""
        self._is_over, self._updates = True, type(self._updates)()
        if self._logprobs >= _MANY_LOGPROBS:
            self._service.composers.submit(_free_logprobs, self.completions)
        self.states, self._call.completions = [], []

    def _expect_logprobs(self, state: RequestState) -> None:
        """Refuses now what is certain to be too many. The replies' are counted as they come."""
        options, replies = state.options, len(state.replies)
        if options.prompt_logprobs is not None:
            self._count_logprobs(replies * len(state.prompt) * (1 + options.prompt_logprobs))
        coming = 0
        if options.alternatives is not None and options.ignore_eos:
            tokens = len(self.states) * replies * state.requests[0].max_tokens
            coming = tokens * (1 + options.alternatives)
        if refusal := self._too_many(self._logprobs + coming):
            raise refusal

    def _count_logprobs(self, more: int) -> None:
        if self._logprobs < _MANY_LOGPROBS <= self._logprobs + more:
            self._call.cleanup.enter_context(no_full_collections())
        self._logprobs += more

    def _too_many(self, logprobs: int) -> Error | None:
        if logprobs <= (most := self._service.settings.server.max_request_logprobs):
            return None
        return RequestError(f"it has more logprobs than server.max_request_logprobs, {most}")


def _free_logprobs(completions: list[Completion]) -> None:
    """One by one, as no other thread can run while a whole list is freed."""
    for done in completions:
        for logprobs in (done.logprobs, done.text_logprobs, done.prompt_logprobs):
            while logprobs:
                logprobs.pop()
