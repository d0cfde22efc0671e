"""Errors as HTTP answers, in the shape of the protocol that was spoken."""

import logging
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from jaxinfer.errors import ContextLengthError, EngineStopped, Error, MediaError, RequestError
from jaxinfer.serve import open_files
from jaxinfer.serve.wire import json_response

log = logging.getLogger(__name__)

_ANTHROPIC_STATUSES = {"server_overloaded": 529, "request_queue_timeout": 504}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}


class Refused(Error):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Failure(NamedTuple):
    status: int
    code: str | None
    message: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        message = str(error).encode(errors="replace").decode()
        match error:
            case Refused():
                return Failure(error.status, error.code, message)
            case ContextLengthError():
                return Failure(400, "context_length_exceeded", message)
            case MediaError():
                return Failure(400, error.code, message)
            case RequestError():
                return Failure(400, None, message)
            case ClientDisconnect():
                return Failure(499, "client_left", "the client has left")
            case HTTPException():
                return Failure(error.status_code, None, error.detail)
            case EngineStopped():
                return Failure(503, "engine_stopped", message)
            case OSError() if open_files.is_shortage(error):
                return Failure(429, "server_overloaded", "the server is out of open files")
        return Failure(500, None, message if isinstance(error, Error) else "an internal error")

    def for_openai(self) -> dict[str, Any]:
        kind = (
            "invalid_request_error" if self.status < 500 and self.status != 429 else "server_error"
        )
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self._anthropic_status, usual)
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        if path.startswith("/v1/messages"):
            return json_response(self.for_anthropic(), self._anthropic_status)
        return json_response(self.for_openai(), self.status)

    @property
    def _anthropic_status(self) -> int:
        return _ANTHROPIC_STATUSES.get(self.code or "", self.status)


def reported(error: Exception, request_id: str) -> Failure:
    """Logs what is neither the client's doing nor in the log already."""
    if open_files.is_shortage(error):
        open_files.note_shortage()
    elif not isinstance(error, Error | ClientDisconnect):
        log.error("%s has failed", request_id, exc_info=error)
    return Failure.of(error)
