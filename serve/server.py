"""Starting and stopping the server process."""

import asyncio
import gc
import ipaddress
import logging
import signal
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager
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

_DRAIN_SECONDS = 30


class _Server(uvicorn.Server):
    """A signal lets running requests finish. A second one, or the deadline, fails them."""

    def __init__(self, service: Service, *, on_loopback: bool) -> None:
        http: Any = partial(HttpConnection, service)
        ws: Any = partial(SocketConnection, service)
        config = uvicorn.Config(
            create_app(service, on_loopback=on_loopback),
            log_level="error",  # a client could fill the log with its warnings of bad requests
            access_log=False,
            http=http,
            ws=ws,
            ws_max_size=service.settings.server.max_request_size,
            ws_ping_timeout=None,  # a pong may wait behind audio that is still being transcribed
            ws_per_message_deflate=False,
        )
        super().__init__(config)
        self._residency = service.models.residency

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls it ten times a second."""
        if counter % 5 == 0:
            open_files.probe()
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Watched):
                    connection.check(now)
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        with super().capture_signals(), interrupts.handled([signal.SIGHUP], self.handle_exit):
            yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            log.info(
                "Stopping. Requests have %d s to finish, or until another signal", _DRAIN_SECONDS
            )
        patience, loop = 0 if self.should_exit else _DRAIN_SECONDS, asyncio.get_running_loop()
        self.should_exit = True
        loop.call_soon_threadsafe(loop.call_later, patience, self._give_up, loop)

    def _give_up(self, loop: asyncio.AbstractEventLoop) -> None:
        """Clients have a second to read their errors. One that is stalled must not keep us."""
        closing = loop.run_in_executor(None, self._residency.close)
        closing.add_done_callback(lambda _: loop.call_later(1, self._hang_up))

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(settings: Settings, entries: Sequence[Entry] = ()) -> None:
    """Listens before the model loads, so that a busy port is reported at once. Clients wait."""
    with listen(settings.server.host, settings.server.port) as listener:
        host = listener.getsockname()[0]
        on_loopback = ipaddress.ip_address(host).is_loopback
        if not settings.server.api_key and not on_loopback:
            log.warning("Anyone who can reach %s may use the model: set server.api_key", host)
        journal = Journal(settings.logging.request_jsonl)
        journal.write("startup_config", settings=shown_values(settings))
        models = Models.start(settings, entries, journal)
        try:
            service, url = Service(models, journal), f"http://{host_and_port(listener, host)}"
            journal.write("server_start", url=url, model=models.slots[0].name)
            gc.collect()
            gc.freeze()  # walking all that has loaded would stall every stream for 100 ms
            log.info("Ready at %s/v1", url)
            _Server(service, on_loopback=on_loopback).run([listener])
        finally:
            models.residency.close()
