"""Reading a request's JSON within the limits on its size and depth."""

import asyncio
import logging
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from jaxinfer.errors import RequestError
from jaxinfer.nesting import MAX_NESTING, check_nesting
from jaxinfer.serve.errors import Refused

log = logging.getLogger(__name__)

T = TypeVar("T")
Fields = dict[str, Any]

MAX_CONTAINERS = 50_000  # which bounds the time that translating a body takes on the event loop
_SMALL = 2**16  # bytes, which parse faster than a thread wakes


async def read_json(request: Request, limit: int) -> Fields:
    """A field that is null counts as absent."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and kind != "application/json":
        # Any web page may post other types here without the browser asking for CORS's leave.
        raise Refused(415, "unsupported_media_type", "content-type must be application/json")
    too_large = Refused(413, "request_too_large", f"server.max_request_size is {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return _parse(body) if len(body) < _SMALL else await asyncio.to_thread(_parse, body)


def _parse(body: bytearray) -> Fields:
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Fields)
    except RecursionError:
        raise RequestError(f"the body is nested more than {MAX_NESTING} deep") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    if check_nesting(fields, "the body") > MAX_CONTAINERS:
        raise RequestError(f"the body has more than {MAX_CONTAINERS} lists and objects")
    return {name: value for name, value in fields.items() if value is not None}


def convert(value: Any, kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`").replace("`$", "`")
        raise RequestError(f"{where}: {message}" if where else message) from None


def refuse_unsupported(fields: Fields, harmless: dict[str, list[Any]]) -> None:
    """For each field that would change the answer, `harmless` has the values that do not."""
    for name, values in harmless.items():
        if name in fields and fields[name] not in values:
            raise RequestError(f"{name} is not supported")


def note_skipped(kinds: Collection[object]) -> None:
    """Of tools. Agents always send some that only their own vendor can run."""
    if kinds:
        names = ", ".join(sorted({f"{kind!r:.60}" for kind in kinds})[:10])
        log.info("Skipping tools of type %s, as only functions can be called", names)


def no_media(where: str) -> Refused:
    return Refused(400, "vision_disabled", f"{where} is not text, an image or a video")
