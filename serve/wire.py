"""JSON answers and server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_SECONDS = 5


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def encoded(content: Any) -> msgspec.Raw:
    """A part of an answer. Encoding cannot be interrupted, so a long one is made of these."""
    return msgspec.Raw(msgspec.json.encode(content))


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def typed_event(data: dict[str, Any]) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)


def comment() -> bytes:
    return b": keep-alive\n\n"


class EventStream(Response):
    """Sends a heartbeat when it has been idle, as in a long prefill, so that nobody times out."""

    media_type = "text/event-stream"

    def __init__(
        self, events: AsyncIterator[bytes], heartbeat: Callable[[], bytes] = comment
    ) -> None:
        self._events, self._heartbeat, self.status_code = events, heartbeat, 200
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_sent = time.monotonic()

        async def write(body: bytes) -> None:
            nonlocal last_sent
            await send({"type": "http.response.body", "body": body, "more_body": True})
            last_sent = time.monotonic()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                    await write(self._heartbeat())

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        beating = asyncio.create_task(keep_alive())
        try:
            async for body in self._events:
                await write(body)
        finally:
            beating.cancel()
        await send({"type": "http.response.body", "body": b""})
