"""Starting and stopping the server process."""

import logging
import socket
import threading
from types import FrameType

import uvicorn

from jaxinfer.config import Settings
from jaxinfer.config.schema import Server
from jaxinfer.errors import ConfigError
from jaxinfer.pipeline import Pipeline
from jaxinfer.serve.app import create_app

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 30


class _Server(uvicorn.Server):
    """A signal lets running requests finish. A second one, or the deadline, fails them."""

    def __init__(self, pipeline: Pipeline) -> None:
        config = uvicorn.Config(
            create_app(pipeline),
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS + 2,
        )
        super().__init__(config)
        self._pipeline = pipeline

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            log.info(
                "Stopping. Requests have %d s to finish, or until another signal", _DRAIN_SECONDS
            )
        deadline = threading.Timer(0 if self.should_exit else _DRAIN_SECONDS, self._pipeline.close)
        deadline.daemon = self.should_exit = True
        deadline.start()


def serve(settings: Settings) -> None:
    with _listen(settings.server) as listener:
        pipeline = Pipeline(settings, compile_all=True)
        try:
            pipeline.prompts.require_chat()
            host, port = listener.getsockname()[:2]
            log.info("Ready at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
            _Server(pipeline).run([listener])
        finally:
            pipeline.close()


def _listen(settings: Server) -> socket.socket:
    """Before the model loads, so that a busy port is reported at once. Early clients wait."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
    return listener
