"""What a connection may cost before its request reaches a route, and after its answer has left.

uvicorn's protocols limit neither a head's size nor a client's time, so these extend them.
"""

import asyncio
import sys
import time
from http import HTTPStatus
from typing import Any, cast

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from jaxinfer.serve import open_files
from jaxinfer.serve.bodies import SMALL
from jaxinfer.serve.errors import Failure, Refused
from jaxinfer.serve.service import Service

MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED = 2**16, 256, 16
LEAST_RATE = 1024  # of a body, in bytes a second
MAX_FRAGMENTS, MAX_UNREAD_BYTES = 2**16, 2**20  # of a WebSocket


class Watched:
    """A connection that is dropped if its client stops reading."""

    transport: asyncio.Transport

    def __init__(self, service: Service, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._service, self._unsent, self._last_read = service, 0, time.monotonic()

    def check(self, now: float) -> None:
        """Is called twice a second."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._last_read = now
        elif now - self._last_read > self._service.idle_timeout:
            self.transport.abort()
        self._unsent = unsent


class HttpConnection(Watched, HttpToolsProtocol):
    def __init__(self, service: Service, **uvicorns: Any) -> None:
        super().__init__(service, **uvicorns)
        self._patience = service.read_timeout
        self._unanswered: list[RequestResponseCycle] = []
        self._refusal: Failure | None = None
        self._framing = 0  # bytes that have come since the last of a body or a whole head
        self._in_body, self._deadline = False, time.monotonic() + self._patience
        self._last_heard = time.monotonic()
        self._piece = b""  # that is being parsed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > (most := self._service.most_connections):
            open_files.note_shortage(f"it has room for {most} connections")
            others = (c for c in self.connections - {self} if isinstance(c, HttpConnection))
            if waiting := [other for other in others if other.is_waiting]:
                min(waiting, key=lambda connection: connection._last_heard).transport.abort()
            else:
                self._refuse(Failure(429, "server_overloaded", "there are too many connections"))

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of those that are pipelined
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(exc)

    @property
    def is_answering(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    @property
    def is_waiting(self) -> bool:
        """For a request, or for the rest of one."""
        is_ending = self.transport.is_closing() or self.transport.get_write_buffer_size()
        return (self._in_body or not self.is_answering) and not is_ending

    def check(self, now: float) -> None:
        super().check(now)
        if self.flow.read_paused or (self.is_answering and not self._in_body):
            self._deadline = now + self._patience
        elif now > self._deadline and not self.transport.is_closing():
            message = f"the request came too slowly: server.read_timeout is {self._patience:g} s"
            if self._framing or self._in_body:
                self._refuse(Failure(408, "request_timeout", message))
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        while data and self.transport.get_protocol() is self and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._framing
            self._piece, data = data[:room], data[room:]
            self._framing += len(self._piece)
            super().data_received(self._piece)
            if self._framing >= MAX_HEAD_BYTES:
                self._refuse(_too_large(f"{MAX_HEAD_BYTES} bytes"))

    @property
    def _declines_upgrade(self) -> bool:
        """Java's client offers HTTP/2 with each request, and the parser then stops at the body."""
        is_offered = self.parser.should_upgrade() and b"upgrade" in dict(self.headers)
        return is_offered and not self._should_upgrade()

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn calls it as it handles that stop. The request is read again without the offer."""
        if self._declines_upgrade:
            (end,) = cast(HttpParserUpgrade, sys.exception()).args
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b":".join(header) for header in self.headers if header[0] != b"upgrade"]
            self.parser, self._framing = HttpRequestParser(self), 0
            self.data_received(b"\r\n".join([*lines, b"", self._piece[end:]]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._deadline = min(self._deadline, time.monotonic() + self._patience)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS:
            self._stop_parsing(_too_large(f"{MAX_HEADERS} lines"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._declines_upgrade:
            return
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        if len(self._unanswered) > MAX_PIPELINED:
            self._stop_parsing(Failure(429, "server_overloaded", "too much is pipelined"))
        super().on_headers_complete()
        self._unanswered += [self.cycle] if self.is_answering else []
        self.flow.resume_reading()  # or a client that pipelines could leave unnoticed
        self._framing, self._in_body, self._deadline = 0, True, time.monotonic() + self._patience

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._framing, self._last_heard = 0, time.monotonic()
        if self.is_answering:  # the rest of a refused body earns no time
            earned = self._deadline + len(body) / LEAST_RATE
            self._deadline = min(earned, time.monotonic() + self._patience)

    def on_message_complete(self) -> None:
        if self._declines_upgrade:
            return
        super().on_message_complete()
        self._framing, self._in_body = 0, False
        if not self.is_answering:
            self._await_next()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_next()

    def _await_next(self) -> None:
        """An idle connection stays long, as a proxy may send on it just as we close it."""
        is_idle, self._last_heard = not (self._in_body or self._framing), time.monotonic()
        patience = self._service.idle_timeout if is_idle else self._patience
        self._deadline = self._last_heard + patience

    def send_400_response(self, msg: str) -> None:
        self._refuse(self._refusal or Failure(400, None, "the request is not valid HTTP"))

    def _stop_parsing(self, refusal: Failure) -> None:
        self._refusal = refusal
        raise ValueError(refusal.message)  # the parser passes on no more than that it has failed

    def _refuse(self, failure: Failure) -> None:
        """It says why, unless that would be taken for a part of another answer."""
        if self.transport.is_closing():
            return
        self._service.count_refusal(failure, {})
        if self._in_body:
            is_next = not (self.pipeline or (self.cycle and self.cycle.response_started))
        else:
            is_next = not self.is_answering
        if is_next:
            answer, status = failure.response(self._path), HTTPStatus(failure.status)
            lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
            lines += [b": ".join(header) for header in answer.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", answer.body]))
        self.transport.close()

    @property
    def _path(self) -> str:
        return self.scope.get("path", "") if self.scope else ""


def _too_large(limit: str) -> Failure:
    return Failure(431, "headers_too_large", f"the URL and headers may have {limit}")


class SocketConnection(Watched, WebSocketsSansIOProtocol):
    """A message counts among the server's bodies, from its first bytes until it is dealt with."""

    _held = 0

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        try:
            if self._held >= SMALL:
                self._service.bodies.memory.hold(self, self._held)
        except Refused as refusal:
            return self._fail(1013, str(refusal))
        super().data_received(data)
        if len(self.frames) > MAX_FRAGMENTS:
            self._fail(1009, f"a message may have {MAX_FRAGMENTS} fragments")
        elif self.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:  # pongs do not wait
            self.transport.abort()

    async def receive(self) -> Any:
        if self.queue.empty():
            self._release()
        return await super().receive()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        super().connection_lost(exc)

    def _release(self) -> None:
        self._held = 0
        self._service.bodies.memory.release(self)

    def _fail(self, code: int, reason: str) -> None:
        self.conn.fail(code, reason)
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_sent = self.disconnected = True
        self.transport.close()
