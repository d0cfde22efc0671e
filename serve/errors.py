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

_OVERFLOWS = {
    "messages": "This model's maximum context length is {1} tokens. However, your messages "
    "resulted in {0} tokens. Please reduce the length of the messages.",
    "prompt": "This model's maximum context length is {1} tokens, however you requested {0} "
    "tokens. Please reduce your prompt.",
    "input": "Your input exceeds the context window of this model. Please adjust your input and "
    "try again.",
}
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
    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most that it may have

    @staticmethod
    def of(error: Exception) -> "Failure":
        message = str(error).encode(errors="replace").decode()
        match error:
            case Refused():
                return Failure(error.status, error.code, message)
            case ContextLengthError():
                overflow = (error.tokens, error.limit) if error.limit else None
                return Failure(400, "context_length_exceeded", message, overflow)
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

    def for_openai(self, param: str = "messages") -> dict[str, Any]:
        """`param` is the field with the prompt. Clients know an overflow by its wording."""
        is_theirs = self.status < 500 and self.status != 429
        kind = "invalid_request_error" if is_theirs else "server_error"
        error = {"message": self.message, "type": kind, "param": None, "code": self.code}
        if self.overflow:
            usual = _OVERFLOWS[param].format(*self.overflow)
            error |= {"message": f"{usual} ({self.message})", "param": param}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind, message = _ANTHROPIC_TYPES.get(self._anthropic_status, usual), self.message
        if self.overflow:
            message = "prompt is too long: {} tokens > {} maximum".format(*self.overflow)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def for_llama_cpp(self) -> dict[str, Any]:
        error = self.for_openai()["error"] | {"code": self.status}
        if self.overflow:
            tokens, most = self.overflow
            message = (
                f"request ({tokens} tokens) exceeds the available context size ({most} tokens)"
            )
            error |= {"message": message, "type": "exceed_context_size_error"}
            error |= {"n_prompt_tokens": tokens, "n_ctx": most}
        return {"error": {key: value for key, value in error.items() if key != "param"}}

    def response(self, path: str) -> Response:
        if path.startswith("/v1/messages"):
            return json_response(self.for_anthropic(), self._anthropic_status)
        if path in ("/completion", "/completions", "/infill", "/props"):
            return json_response(self.for_llama_cpp(), self.status)
        param = "input" if path.startswith("/v1/responses") else "messages"
        param = "prompt" if path == "/v1/completions" else param
        return json_response(self.for_openai(param), self.status)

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
