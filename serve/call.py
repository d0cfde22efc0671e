"""One HTTP request, from its body to the end of its answer. Each protocol is written on this."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxinfer.engine.request import Started
from jaxinfer.errors import Error
from jaxinfer.exchange import Exchange
from jaxinfer.prompts import Prompt
from jaxinfer.reply import Update
from jaxinfer.results import Completion, Delta
from jaxinfer.serve.bodies import Fields, check_origin, read_form, read_json
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import EventStream

log = logging.getLogger(__name__)

T = TypeVar("T")


class Call:
    def __init__(self, service: Service, request: Request, cleanup: ExitStack) -> None:
        self.service, self.request, self._cleanup = service, request, cleanup
        self.exchanges: list[Exchange] = []
        self.completions: list[Completion] = []  # as they end
        self.heard: float | None = None  # seconds of audio
        self.failure: Failure | None = None
        self.began, self.first_delta = time.perf_counter(), 0.0
        self._updates = asyncio.Queue[tuple[int, Update | ClientDisconnect]]()
        self._work = cleanup.enter_context(ExitStack())  # closed once the engine's part is over
        self._replies, self._has_left = 0, False
        self.model, self.cached_tokens = service.model_id, 0

    def choose_model(self, name: object) -> None:
        self.model = self.service.check_model(name)

    async def read(self) -> Fields:
        return await read_json(self.request, self.service.settings.server.max_request_size)

    async def read_form(self) -> FormData:
        check_origin(self.request.headers, self.service.settings.server)
        form = await read_form(self.request, self.service.settings.server.max_request_size)
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                self._cleanup.callback(part.file.close)
        return form

    async def tokenize(self, prompt: Prompt, options: Fields) -> list[int]:
        return await self.aside(partial(self.service.pipeline.tokenize, prompt), options)

    async def aside(self, work: Callable[[Fields], T], options: Fields) -> T:
        """Runs work on a prompt in a thread, and holds a place in the queue meanwhile."""
        with ExitStack() as held:
            held.callback(self.service.admit())
            return await asyncio.to_thread(work, self._fit(options))

    async def start(self, prompts: Sequence[Prompt], options: Fields) -> None:
        """Returns when the engine has begun, so that any refusal comes before a stream does."""
        pipeline, loop = self.service.pipeline, asyncio.get_running_loop()
        self._work.callback(self.service.admit())
        self._cleanup.callback(asyncio.create_task(self._watch_client()).cancel)
        adapter = None if self.model == self.service.model_id else self.model
        given = self._fit(options) | {"adapter": adapter}
        async with self.service.pending():
            prepare = partial(Exchange, await asyncio.to_thread(pipeline.prepare_options, given))
            for prompt in prompts:
                self.exchanges.append(await asyncio.to_thread(prepare, prompt))
                if self._has_left:
                    raise ClientDisconnect
            self._replies = sum(len(exchange.replies) for exchange in self.exchanges)
            for index, exchange in enumerate(self.exchanges):
                sink = partial(loop.call_soon_threadsafe, partial(self._receive, index))
                self._work.callback(exchange.start(pipeline.engine, sink))
            _, started = await self._next()
        tokens = sum(len(exchange.prompt) for exchange in self.exchanges)
        self.cached_tokens = started.cached_tokens if isinstance(started, Started) else 0
        self.note("request_start", prompt_tokens=tokens, cached_tokens=self.cached_tokens)

    async def start_hearing(self) -> None:
        """Returns when it is this request's turn to transcribe. It has that until it ends."""
        await self.service.take_turn(self._cleanup)
        self.heard = 0.0
        self.note("request_start")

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
        self.failure = Failure.of(error)
        if not isinstance(error, Error | ClientDisconnect):
            log.error("%s has failed", self.request.scope["request_id"], exc_info=error)
        self._work.close()
        return self.failure

    def note(self, event: str, **facts: Any) -> None:
        scope = self.request.scope
        self.service.journal.write(
            event, id=scope["request_id"], route=scope["route"].path, **facts
        )

    def _fit(self, options: Fields) -> Fields:
        """Agents ask every model to think, and one that cannot should still answer them."""
        if self.service.pipeline.prompts.tags:
            return options
        options = options | {"thinking": None, "reasoning_effort": None}
        if isinstance(variables := options.get("chat_template_kwargs"), dict):
            options["chat_template_kwargs"] = {
                k: v for k, v in variables.items() if k != "enable_thinking"
            }
        return options

    def _receive(self, index: int, update: Update) -> None:
        self._updates.put_nowait((index, update))
        if isinstance(update, Delta):
            self.first_delta = self.first_delta or time.perf_counter()
        elif isinstance(update, Completion):
            self.completions.append(update)
            if len(self.completions) == self._replies:
                self._work.close()

    async def _next(self) -> tuple[int, Started | Delta | Completion]:
        index, update = await self._updates.get()
        if isinstance(update, Exception):
            raise update
        return index, update

    async def _watch_client(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        if self._replies:  # else its place is held until the thread that prepares it is free
            self._work.close()
        self._updates.put_nowait((0, ClientDisconnect()))


Handler = Callable[[Call], Awaitable[Response]]


class Endpoint:
    """Runs a handler and sends its answer. Whatever happens, the call's work is then over."""

    def __init__(self, service: Service, handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as cleanup:
            call = Call(self._service, Request(scope, receive), cleanup)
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
