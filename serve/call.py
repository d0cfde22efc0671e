"""One HTTP request, from its body to the end of its answer. Each route's handler takes one."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any, TypeVar

from starlette.datastructures import FormData
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxinfer.frontend.processor import Processor
from jaxinfer.loader.models import for_text
from jaxinfer.models.task import Use
from jaxinfer.results import Completion
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.errors import Failure, reported
from jaxinfer.serve.fields import Unsupported, refuse_unsupported
from jaxinfer.serve.residency import Slot
from jaxinfer.serve.served import Served
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import EventStream, comment
from jaxinfer.text.sandbox import cancelled_by

T = TypeVar("T")


class Call:
    served: Served  # once it has been chosen

    def __init__(self, service: Service, request: Request, cleanup: ExitStack) -> None:
        self.service, self.request = service, request
        self.model = ""  # the id of the chosen model, or of its adapter
        self.slot: Slot | None = None
        self.cleanup = cleanup  # closed once the answer has been sent
        self.work = cleanup.enter_context(ExitStack())  # closed once the engine's part is over
        self.has_left = False
        self._watching: asyncio.Task[None] | None = None
        self._unwanted = threading.Event()
        cleanup.callback(self._unwanted.set)

        # For the metrics and the journal.
        self.began, self.first_delta = time.perf_counter(), 0.0
        self.completions: list[Completion] = []  # as they end
        self.audio_seconds: float | None = None
        self.pooled_tokens: int | None = None
        self.failure: Failure | None = None

    async def read(self, kind: type[T], unsupported: Unsupported) -> T:
        refuse_unsupported(fields := await self.read_json(), unsupported)
        return convert(fields, kind)

    async def read_json(self) -> Fields:
        return await self.service.bodies.json(self.request, self.cleanup)

    async def read_form(self) -> FormData:
        return await self.service.bodies.form(self.request, self.cleanup)

    def extend_body(self, size: int) -> None:
        self.service.bodies.extend(self.cleanup, size)

    async def choose_model(self, name: object, use: Use = "generate") -> None:
        """Once the body has been read. The model then stays loaded until the call ends."""
        models = self.service.models
        self.slot = slot = await models.choose(name, use)
        self.model, acquiring = str(name or slot.name), models.residency.acquire(slot, self.cleanup)
        may_wait = not models.residency.is_ready(slot)
        self.served = await (self.unless_left(acquiring) if may_wait else acquiring)

    async def choose_by_label(self, label: object) -> None:
        """Any that is no model's name stands for the default."""
        await self.choose_model(label if self.service.models.named(label) else None)

    @property
    def processor(self) -> Processor:
        return for_text(self.served.loaded)

    async def unless_left(self, work: Awaitable[T]) -> T:
        """It is cancelled as soon as the client leaves."""
        self.cleanup.callback((task := asyncio.ensure_future(work)).cancel)
        await asyncio.wait([task, self.watch_client()], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            task.cancel()
            raise ClientDisconnect
        return task.result()

    async def preprocess(self, work: Callable[[], T]) -> T:
        """Runs work on a prompt in a thread, and holds a place in the queue meanwhile."""
        with ExitStack() as held:
            held.callback(self.served.admit())
            return await self.in_thread(work)

    async def in_thread(self, work: Callable[[], T], threads: Executor | None = None) -> T:
        """Its grammar or template stops as soon as the client leaves, or the call ends."""

        def run() -> T:
            with cancelled_by(self._unwanted):
                return work()

        self.watch_client()
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        finally:
            self.check_client()

    def watch_client(self) -> asyncio.Task[None]:
        """Once its body has been read. The task ends when it leaves."""
        if self._watching is None:
            self._watching = asyncio.create_task(self._await_disconnect())
            self.cleanup.callback(self._watching.cancel)
        return self._watching

    def check_client(self) -> None:
        if self.has_left:
            raise ClientDisconnect

    def stream(
        self,
        events: AsyncIterator[bytes],
        on_failure: Callable[[Failure], bytes],
        heartbeat: Callable[[], bytes] = comment,
    ) -> Response:
        async def guarded() -> AsyncIterator[bytes]:
            try:
                async for event in events:
                    yield event
            except Exception as error:
                yield on_failure(self.fail(error))

        return EventStream(guarded(), heartbeat)

    def fail(self, error: Exception) -> Failure:
        self.failure = reported(error, self.request.scope["request_id"])
        self.work.close()
        return self.failure

    def note(self, event: str, **facts: Any) -> None:
        scope = self.request.scope
        self.service.journal.write(
            event,
            id=scope["request_id"],
            route=scope["route"].path,
            model=self.model or None,
            **facts,
        )

    async def _await_disconnect(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.has_left = True
        self._unwanted.set()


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
        model = call.slot.name if call.slot else ""
        metrics.count_request(model, call.request.scope["route"].path, status)
        for completion in call.completions:
            metrics.time_reply(model, completion)
        if call.first_delta:
            metrics.time_first_token(model, call.first_delta - call.began)
        if call.audio_seconds:
            metrics.count_audio(model, call.audio_seconds)
        if failure := call.failure:
            event = (
                "request_error"
                if failure.status in (499, 500) or call.first_delta
                else "request_rejected"
            )
            call.note(event, status=status, code=failure.code, seconds=seconds)
            if event == "request_rejected":
                self._service.rejections.write(failure, call.request.scope)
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
        elif call.audio_seconds is not None:
            call.note("request_done", audio_seconds=call.audio_seconds, seconds=seconds)
        elif call.pooled_tokens is not None:
            call.note("request_done", prompt_tokens=call.pooled_tokens, seconds=seconds)
