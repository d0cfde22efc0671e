"""Starting and stopping the server process."""

import asyncio
import gc
import ipaddress
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from jaxinfer.config import Settings
from jaxinfer.config.loading import shown_values
from jaxinfer.loader.catalog import Entry
from jaxinfer.platform import interrupts
from jaxinfer.platform.machine import host_and_port, listen
from jaxinfer.serve import open_files
from jaxinfer.serve.app import create_app
from jaxinfer.serve.connections import HttpConnection, SocketConnection, Watched
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.models import Models
from jaxinfer.serve.service import Service

log = logging.getLogger(__name__)

_DRAIN_SECONDS, _REFUSING_SECONDS = 30, 3


class _Server(uvicorn.Server):
    """It runs on a thread of its own, so that it answers while the main thread loads the models.

    A signal lets running requests finish. A second one, or the deadline, fails them.
    """

    def __init__(self, service: Service, *, on_loopback: bool) -> None:
        http: Any = partial(HttpConnection, service)
        ws: Any = partial(SocketConnection, service)
        never: Any = math.inf
        config = uvicorn.Config(
            create_app(service, on_loopback=on_loopback),
            log_level="error",  # a client could fill the log with its warnings of bad requests
            log_config=None,  # its own would close every handler that the process has
            access_log=False,
            http=http,
            timeout_keep_alive=never,  # the connections keep their own time
            ws=ws,
            ws_max_size=service.settings.server.max_request_size,
            ws_ping_timeout=None,  # a pong may wait behind audio that is still being transcribed
            ws_per_message_deflate=False,
        )
        super().__init__(config)
        self._service = service
        self._loop, self.ended = Future[asyncio.AbstractEventLoop](), Future[None]()

    @contextmanager
    def running(self, listener: socket.socket) -> Iterator[None]:
        """If the block fails, the requests that wait for the start are refused."""
        own = socket.socket(fileno=listener.detach())  # only the loop may close it

        def run() -> None:
            try:
                self.run([own])
            except BaseException as error:
                self.ended.set_exception(error)
                if not self._loop.done():
                    self._loop.set_exception(error)
            else:
                self.ended.set_result(None)

        (thread := threading.Thread(target=run, name="http", daemon=True)).start()
        try:
            self._loop.result()
            yield
        finally:
            self.should_exit = True
            self.call(self._service.start_ended.set)
            thread.join(_REFUSING_SECONDS)

    def call(self, work: Callable[..., object], *arguments: object) -> None:
        """On its thread, unless that has ended."""
        with suppress(RuntimeError):
            self._loop.result().call_soon_threadsafe(work, *arguments)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._loop.set_result(asyncio.get_running_loop())

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls it ten times a second."""
        if counter % 5 == 0:
            open_files.probe()
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Watched):
                    connection.check(now)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            log.info(
                "Stopping. Requests have %d s to finish, or until another signal", _DRAIN_SECONDS
            )
        patience, loop = 0 if self.should_exit else _DRAIN_SECONDS, self._loop.result()
        self.should_exit = True
        self.call(loop.call_later, patience, self._give_up, loop)

    def _give_up(self, loop: asyncio.AbstractEventLoop) -> None:
        """Clients have a second to read their errors. One that is stalled must not keep us."""
        closing = loop.run_in_executor(None, self._service.models.residency.close)
        closing.add_done_callback(lambda _: loop.call_later(1, self._hang_up))

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(settings: Settings, entries: Sequence[Entry] = ()) -> None:
    """Listens before the model loads, so that a busy port is reported at once."""
    with listen(settings.server.host, settings.server.port) as listener:
        host = listener.getsockname()[0]
        on_loopback = ipaddress.ip_address(host).is_loopback
        if not settings.server.api_key and not on_loopback:
            log.warning("Anyone who can reach %s may use the model: set server.api_key", host)
        journal = Journal(settings.logging.request_jsonl)
        journal.write("startup_config", settings=shown_values(settings))
        service, url = Service(settings, journal), f"http://{host_and_port(listener, host)}"
        server = _Server(service, on_loopback=on_loopback)
        with server.running(listener):
            log.info("Starting at %s", url)
            models = Models.start(settings, entries, journal)
            try:
                journal.write("server_start", url=url, model=models.slots[0].name)
                gc.collect()
                gc.freeze()  # walking all that has loaded would stall every stream for 100 ms
                hanging_up = interrupts.handled([signal.SIGHUP], server.handle_exit)
                with hanging_up, server.capture_signals():
                    server.call(_open, service, models, url)
                    server.ended.result()
            finally:
                models.residency.close()


def _open(service: Service, models: Models, url: str) -> None:
    service.open(models)
    log.info("Ready at %s/v1", url)
