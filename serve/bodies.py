"""Reading a request's JSON or form, within the limits on its size and depth."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Collection
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from jaxinfer.config.schema import Server
from jaxinfer.errors import RequestError
from jaxinfer.nesting import MAX_NESTING, check_nesting
from jaxinfer.serve.errors import Refused

log = logging.getLogger(__name__)

T = TypeVar("T")
Fields = dict[str, Any]

MAX_CONTAINERS = 50_000  # which bounds the time that translating a body takes on the event loop
_MOST_FIELDS = 64
_SMALL = 2**16  # bytes, which parse faster than a thread wakes


async def read_json(request: Request, limit: int) -> Fields:
    """A field that is null counts as absent."""
    if "origin" in request.headers and _kind(request) != "application/json":
        # Any web page may post other types here without the browser asking for CORS's leave.
        raise Refused(415, "unsupported_media_type", "content-type must be application/json")
    body = bytearray()
    async for piece in _pieces(request, limit):
        body += piece
    return parse_json(body) if len(body) < _SMALL else await asyncio.to_thread(parse_json, body)


async def read_form(request: Request, limit: int) -> FormData:
    """Its one file is spooled to disk."""
    if _kind(request) != "multipart/form-data":
        raise Refused(415, "unsupported_media_type", "content-type must be multipart/form-data")
    limits = {"max_files": 1, "max_fields": _MOST_FIELDS, "max_part_size": _SMALL}
    try:
        return await MultiPartParser(request.headers, _pieces(request, limit), **limits).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise RequestError(f"the form is not valid: {error}") from None


def check_origin(headers: Headers, server: Server) -> None:
    """Any web page may post a form or open a WebSocket, without the browser asking for leave."""
    origin = headers.get("origin")
    if origin and not server.cors and origin.partition("://")[2] != headers.get("host"):
        raise Refused(403, "origin_not_allowed", "a page of another origin needs server.cors")


def _kind(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _pieces(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    too_large = Refused(413, "request_too_large", f"server.max_request_size is {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    async for piece in request.stream():
        if (limit := limit - len(piece)) < 0:
            raise too_large
        yield piece


def parse_json(body: bytes | bytearray) -> Fields:
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Fields)
    except RecursionError:
        raise RequestError(f"the body is nested more than {MAX_NESTING} deep") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    if check_nesting(fields, "the body") > MAX_CONTAINERS:
        raise RequestError(f"the body has more than {MAX_CONTAINERS} lists and objects")
    return {name: value for name, value in fields.items() if value is not None}


def convert(value: Any, kind: type[T], where: str = "", *, strict: bool = True) -> T:
    """Unless it is `strict`, text may stand for numbers, as in a form."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`").replace("`$", "`")
        raise RequestError(f"{where}: {message}" if where else message) from None


def note_skipped(kinds: Collection[object]) -> None:
    """Of tools. Agents always send some that only their own vendor can run."""
    if kinds:
        names = ", ".join(sorted({f"{kind!r:.60}" for kind in kinds})[:10])
        log.info("Skipping tools of type %s, as only functions can be called", names)


def no_media(where: str) -> Refused:
    return Refused(
        400, "vision_disabled", f"{where} is a file or document, which jaxinfer cannot read"
    )
