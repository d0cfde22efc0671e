"""Reading a request's JSON or form, within the limits on its size."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from jaxinfer.config.schema import Server
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import RequestError
from jaxinfer.serve.allowance import Allowance
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.json_limits import Fields, Meter, decode

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_FIELDS = 64
SMALL = 2**16  # bytes, which parse faster than a thread wakes


class BodyReader:
    """A large body has its share of an allowance until `held` closes. No small one needs any."""

    def __init__(self, server: Server, places: int) -> None:
        self._server, size = server, format_bytes(server.request_memory)
        refusal = f"other requests fill server.request_memory, which is {size}"
        self.memory = Allowance(server.request_memory, refusal)
        self._disk = Allowance(places * server.max_request_size, "too much is being uploaded")
        self._decoder, self._turn = ThreadPoolExecutor(1, "jaxinfer-bodies"), asyncio.Lock()

    async def json(self, request: Request, held: ExitStack) -> Fields:
        if "origin" in request.headers and _kind(request) != "application/json":
            # Any web page may post other types here without the browser asking for CORS's leave.
            raise Refused(415, "unsupported_media_type", "content-type must be application/json")
        body, meter = bytearray(), Meter()
        held.callback(self.memory.release, held)
        async for piece in self._pieces(
            request, lambda size: self.memory.hold(held, max(size, meter.memory))
        ):
            meter.feed(piece)
            body += piece
        if len(body) < SMALL:
            return decode(body)
        return await asyncio.get_running_loop().run_in_executor(self._decoder, decode, body)

    async def form(self, request: Request, held: ExitStack) -> FormData:
        """Its one file is spooled to disk."""
        check_origin(request.headers, self._server)
        if _kind(request) != "multipart/form-data":
            raise Refused(415, "unsupported_media_type", "content-type must be multipart/form-data")
        held.callback(self._disk.release, held)
        pieces = self._pieces(request, partial(self._disk.hold, held))
        limits = {"max_files": 1, "max_fields": _MOST_FIELDS, "max_part_size": SMALL}
        try:
            form = await MultiPartParser(request.headers, pieces, **limits).parse()
        except (MultiPartException, ValueError, LookupError) as error:
            raise RequestError(f"the form is not valid: {error}") from None
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                held.callback(part.file.close)
        return form

    def extend(self, held: ExitStack, size: int) -> None:
        """For what a JSON body brings in by naming it."""
        if size >= SMALL:
            self.memory.add(held, size)

    async def _pieces(
        self, request: Request, hold: Callable[[int], None]
    ) -> AsyncGenerator[bytes, None]:
        self._check_size(int(request.headers.get("content-length", 0)))
        size = 0
        async for piece in request.stream():
            self._check_size(size := size + len(piece))
            if size >= SMALL:
                hold(size)
                async with (
                    self._turn
                ):  # one piece in a round of the loop, however many clients send
                    await asyncio.sleep(0)
            yield piece

    def _check_size(self, size: int) -> None:
        if size > (limit := self._server.max_request_size):
            raise Refused(413, "request_too_large", f"server.max_request_size is {limit} bytes")


def check_origin(headers: Headers, server: Server) -> None:
    """Any web page may post a form or open a WebSocket, without the browser asking for leave."""
    origin = headers.get("origin")
    if origin and not server.cors and origin.partition("://")[2] != headers.get("host"):
        raise Refused(403, "origin_not_allowed", "a page of another origin needs server.cors")


def _kind(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def convert(value: Any, kind: type[T], where: str = "", *, strict: bool = True) -> T:
    """Unless it is `strict`, text may stand for numbers, as in a form."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`").replace("`$", "`").replace("enum value", "value")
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
