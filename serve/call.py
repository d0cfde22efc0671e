"""One HTTP request, from its body to the end of its answer. Each protocol is written on this."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from starlette.datastructures import FormData
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxinfer.engine.request import Started
from jaxinfer.errors import Error, RequestError
from jaxinfer.frontend.processor import RequestBuilder
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.frontend.request_state import RequestState, Update
from jaxinfer.platform.machine import no_full_collections
from jaxinfer.results import Completion, Delta
from jaxinfer.serve.bodies import Fields
from jaxinfer.serve.errors import Failure, reported
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import EventStream
from jaxinfer.text.sandbox import cancelled_by

T = TypeVar("T")

_BRIEF = 2000  # tokens and logprobs, which take a few milliseconds to write out
_MANY_LOGPROBS = 20_000


class Call:
    def __init__(self, service: Service, request: Request, cleanup: ExitStack) -> None:
        self.service, self.request, self._cleanup = service, request, cleanup
        self.request_states: list[RequestState] = []
        self.completions: list[Completion] = []  # as they end
        self.heard: float | None = None  # seconds of audio
        self.failure: Failure | None = None
        self.began, self.first_delta = time.perf_counter(), 0.0
        self._updates = asyncio.Queue[tuple[int, Update | ClientDisconnect]]()
        self._work = cleanup.enter_context(ExitStack())  # closed once the engine's part is over
        self._replies, self._logprobs, self._has_left = 0, 0, False
        self._is_over, self._unwanted = False, threading.Event()
        self._watching: asyncio.Task[None] | None = None
        self.model, self.cached_tokens = service.model_id, 0

    def choose_model(self, name: object) -> None:
        self.model = self.service.check_model(name)

    async def read(self) -> Fields:
        return await self.service.bodies.json(self.request, self._cleanup)

    def extend_body(self, size: int) -> None:
        self.service.bodies.extend(self._cleanup, size)

    async def read_form(self) -> FormData:
        return await self.service.bodies.form(self.request, self._cleanup)

    async def tokenize(self, prompt: Prompt, options: Fields, salt: Any = None) -> list[int]:
        """Pictures are decoded for it, and kept under the salt."""
        options = options | {"cache_salt": salt}
        return await self.aside(partial(self.service.processor.tokenize, prompt), options)

    async def aside(self, work: Callable[[Fields], T], options: Fields) -> T:
        """Runs work on a prompt in a thread, and holds a place in the queue meanwhile."""
        with ExitStack() as held:
            held.callback(self.service.admit())
            return await self._in_thread(partial(work, self._fit(options)))

    async def start(self, prompts: Sequence[Prompt], options: Fields) -> None:
        """Returns when the engine has begun, so that any refusal comes before a stream does."""
        processor, loop = self.service.processor, asyncio.get_running_loop()
        self._work.callback(self.service.admit())
        adapter = None if self.model == self.service.model_id else self.model
        given = self._fit(options) | {"adapter": adapter}
        async with self.service.pending():
            own = ThreadPoolExecutor(1)  # as a slow grammar must hold no thread that prompts need
            try:
                builder = await self._in_thread(
                    lambda: RequestBuilder(processor, processor.defaults.updated(**given)), own
                )
            finally:
                own.shutdown(wait=False)
            for prompt in prompts:
                self.request_states.append(await self._in_thread(partial(builder.build, prompt)))
                self._expect_logprobs(self.request_states[-1])
            self._replies = sum(len(request_state.replies) for request_state in self.request_states)
            for index, request_state in enumerate(self.request_states):
                sink = partial(loop.call_soon_threadsafe, partial(self._receive, index))
                self._work.callback(request_state.start(processor.engine, sink))
            _, started = await self._next()
        tokens = sum(len(request_state.prompt) for request_state in self.request_states)
        self.cached_tokens = started.cached_tokens if isinstance(started, Started) else 0
        self.note("request_start", prompt_tokens=tokens, cached_tokens=self.cached_tokens)

    async def start_hearing(self) -> None:
        """Returns when it is this request's turn to transcribe. It has that until it ends."""
        turn = asyncio.create_task(self.service.take_turn(self._cleanup))
        self._cleanup.callback(turn.cancel)
        await asyncio.wait([turn, self._watch_client()], return_when=asyncio.FIRST_COMPLETED)
        if turn.done():
            turn.result()
        self.check_client()
        self.heard = 0.0
        self.note("request_start")

    def check_client(self) -> None:
        if self._has_left:
            raise ClientDisconnect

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
        echoes = sum(
            len(request_state.prompt) * len(request_state.replies)
            for request_state in self.request_states
        )
        if echoes + self._logprobs < _BRIEF:
            return write()
        return await asyncio.get_running_loop().run_in_executor(self.service.composers, write)

    def stream(
        self, events: AsyncIterator[bytes], on_failure: Callable[[Failure], bytes]
    ) -> Response:
        async def guarded() -> AsyncIterator[bytes]:
            try:
                async for event in events:
                    yield event
            except Exception as error:
                yield on_failure(self.fail(error))

        return EventStream(guarded())

    def fail(self, error: Exception) -> Failure:
        self.failure = reported(error, self.request.scope["request_id"])
        self._work.close()
        return self.failure

    def note(self, event: str, **facts: Any) -> None:
        scope = self.request.scope
        self.service.journal.write(
            event, id=scope["request_id"], route=scope["route"].path, **facts
        )

    def end(self) -> None:
        """Frees its replies now. They would otherwise wait for a full collection, and slow it."""
        self._is_over, self._updates = True, type(self._updates)()
        if self._logprobs >= _MANY_LOGPROBS:
            self.service.composers.submit(_free_logprobs, self.completions)
        self.request_states, self.completions = [], []
        self._unwanted.set()

    async def _in_thread(self, work: Callable[[], T], threads: Executor | None = None) -> T:
        """Its grammar or template stops as soon as the client leaves, or the call ends."""

        def run() -> T:
            with cancelled_by(self._unwanted):
                return work()

        self._watch_client()
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        finally:
            self.check_client()

    def _expect_logprobs(self, request_state: RequestState) -> None:
        """Refuses now what is certain to be too many. The replies' are counted as they come."""
        options, replies = request_state.options, len(request_state.replies)
        if options.prompt_logprobs is not None:
            self._count_logprobs(
                replies * len(request_state.prompt) * (1 + options.prompt_logprobs)
            )
        coming = 0
        if options.alternatives is not None and options.ignore_eos:
            coming = (
                len(self.request_states)
                * replies
                * request_state.requests[0].max_tokens
                * (1 + options.alternatives)
            )
        if refusal := self._too_many(self._logprobs + coming):
            raise refusal

    def _count_logprobs(self, more: int) -> None:
        if self._logprobs < _MANY_LOGPROBS <= self._logprobs + more:
            self._cleanup.enter_context(no_full_collections())
        self._logprobs += more

    def _too_many(self, logprobs: int) -> Error | None:
        if logprobs <= (most := self.service.settings.server.max_request_logprobs):
            return None
        return RequestError(f"it has more logprobs than server.max_request_logprobs, {most}")

    def _fit(self, options: Fields) -> Fields:
        """Agents ask every model to think, and one that cannot should still answer them."""
        if self.service.processor.prompts.tags:
            return options
        options = options | {"thinking": None, "reasoning_effort": None}
        if isinstance(variables := options.get("chat_template_kwargs"), dict):
            options["chat_template_kwargs"] = {
                k: v for k, v in variables.items() if k != "enable_thinking"
            }
        return options

    def _receive(self, index: int, update: Update) -> None:
        if self._is_over:  # the engine had it on its way
            return
        self._updates.put_nowait((index, update))
        if isinstance(update, Delta):
            self.first_delta = self.first_delta or time.perf_counter()
            self._count_logprobs(sum(1 + len(logprob.top) for logprob in update.logprobs))
            if refusal := self._too_many(self._logprobs):
                self._updates.put_nowait((index, refusal))
                self._work.close()
        elif isinstance(update, Completion):
            self.completions.append(update)
            if len(self.completions) == self._replies:
                self._work.close()

    async def _next(self) -> tuple[int, Started | Delta | Completion]:
        if not self._updates.empty():  # or a backlog would keep the loop to itself
            await asyncio.sleep(0)
        self.check_client()
        index, update = await self._updates.get()
        if isinstance(update, Exception):
            raise update
        return index, update

    def _watch_client(self) -> asyncio.Task[None]:
        """Once its body has been read. The task ends when it leaves."""
        if self._watching is None:
            self._watching = asyncio.create_task(self._await_leaving())
            self._cleanup.callback(self._watching.cancel)
        return self._watching

    async def _await_leaving(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self._unwanted.set()
        if self._replies:  # else its place is held until the thread that prepares it is free
            self._work.close()
        self._updates.put_nowait((0, ClientDisconnect()))


def _free_logprobs(completions: list[Completion]) -> None:
    """One by one, as no other thread can run while a whole list is freed."""
    for done in completions:
        for logprobs in (done.logprobs, done.text_logprobs, done.prompt_logprobs):
            while logprobs:
                logprobs.pop()


Handler = Callable[[Call], Awaitable[Response]]


class Endpoint:
    """Runs a handler and sends its answer. Whatever happens, the call's work is then over."""

    def __init__(self, service: Service, handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as cleanup:
            call = Call(self._service, Request(scope, receive), cleanup)
            cleanup.callback(call.end)
            try:
                response = await self._handler(call)
            except Exception as error:
                response = call.fail(error).response(scope["path"])
            await response(scope, receive, send)
            self._account(call, response.status_code)

    def _account(self, call: Call, status: int) -> None:
        metrics, seconds = self._service.metrics, time.perf_counter() - call.began
        status = call.failure.status if call.failure and status == 200 else status
        metrics.count_request(call.request.scope["route"].path, status)
        for completion in call.completions:
            metrics.time_reply(completion)
        if call.first_delta:
            metrics.first_token.observe(call.first_delta - call.began)
        metrics.audio.inc(call.heard or 0)
        if failure := call.failure:
            event = (
                "request_error"
                if failure.status in (499, 500) or call.first_delta
                else "request_rejected"
            )
            call.note(event, status=status, code=failure.code, seconds=seconds)
        elif call.completions:
            tokens = sum(completion.usage.completion_tokens for completion in call.completions)
            reasons = [completion.finish_reason for completion in call.completions]
            call.note(
                "request_done",
                completion_tokens=tokens,
                drafted_tokens=sum(done.timings.drafted_tokens for done in call.completions),
                accepted_tokens=sum(done.timings.accepted_tokens for done in call.completions),
                finish_reasons=reasons,
                seconds=seconds,
            )
        elif call.heard is not None:
            call.note("request_done", audio_seconds=call.heard, seconds=seconds)
