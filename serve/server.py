"""Starting and running the server process."""

import logging
import socket

import uvicorn

from jaxinfer.config import Settings
from jaxinfer.config.schema import Server
from jaxinfer.errors import ConfigError
from jaxinfer.pipeline import Pipeline
from jaxinfer.serve.app import create_app

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    with _bind(settings.server) as listener:
        pipeline = Pipeline(settings, compile_all=True)
        try:
            listener.listen(2048)
            host, port = listener.getsockname()[:2]
            log.info("Ready at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
            config = uvicorn.Config(create_app(pipeline), log_level="warning", access_log=False)
            uvicorn.Server(config).run([listener])
        finally:
            pipeline.close()


def _bind(settings: Server) -> socket.socket:
    """Before the model loads, so that a busy port is reported at once."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
    return listener
