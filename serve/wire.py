"""JSON bodies, server-sent events and errors, in OpenAI's shapes."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from jaxinfer.errors import ContextLengthError, Error, RequestError


class Refused(Error):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    too_large = Refused(413, "request_too_large", f"server.max_request_size is {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    status, code, message = 500, None, str(error)
    match error:
        case Refused():
            status, code = error.status, error.code
        case ContextLengthError():
            status, code = 400, "context_length_exceeded"
        case RequestError() | ClientDisconnect():
            status = 400
        case HTTPException():
            status, message = error.status_code, error.detail
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    return json_response(body, status)
