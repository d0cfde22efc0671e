"""The bytes of an image, a video or audio.

Only a path object is opened, and never a string. So nothing that came as JSON can name a file.
"""

import base64
import http.client
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from jaxinfer.config.values import format_bytes
from jaxinfer.errors import MediaError

MAX_FILE_BYTES, MAX_FETCHED_BYTES = 2**30, 64 * 2**20
_SECONDS, _REDIRECTS = 30, 5
_URL_SAFE, _SPACE = bytes.maketrans(b"-_", b"+/"), b" \t\r\n"
_ESCAPES = ("%2B", "%2F", "%3D", "%0A", "%0D", "%2b", "%2f", "%3d", "%0a", "%0d", "%20")
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://"))


def read(source: object, hosts: Collection[str]) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return _read_file(Path(source))
    if not isinstance(source, str):
        raise MediaError("it must be a URL, or in Python a path, bytes, a PIL image or samples")
    if not is_url(source):
        raise MediaError("it must be a data: URL, or an http or https one")
    return _decode(source) if source[:5].lower() == "data:" else _fetch(source, hosts)


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise MediaError(f"there is no file at {path}")
        _check_size(path.stat().st_size, MAX_FILE_BYTES)
        return path.read_bytes()
    except OSError as error:
        raise MediaError(f"cannot read {path}: {error.strerror}") from None


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise MediaError(f"it is larger than {format_bytes(most)}", "media_budget_exceeded")


def _decode(url: str) -> bytes:
    """Strictly, as a recording that has lost some characters would still play, as noise."""
    head, _, body = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise MediaError("its data: URL is not in base64")
    try:
        for escape in _ESCAPES if "%" in body else ():
            body = body.replace(escape, unquote(escape))
        text = body.encode().translate(_URL_SAFE, _SPACE).rstrip(b"=")
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise MediaError("its base64 is not valid") from None


def _fetch(url: str, hosts: Collection[str]) -> bytes:
    deadline = time.monotonic() + _SECONDS
    try:
        for _ in range(1 + _REDIRECTS):
            with (
                closing(_request(url, hosts)) as connection,
                _until(deadline, connection.sock),
                connection.getresponse() as response,
            ):
                if response.status == 200:
                    return _body(response)
                if response.status // 100 != 3 or not (onward := response.getheader("location")):
                    raise MediaError(f"its URL answers with status {response.status}")
                url = urljoin(url, onward)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise MediaError(f"its URL cannot be fetched: {error!s:.200}") from None
    raise MediaError(f"its URL redirects more than {_REDIRECTS} times")


def _request(url: str, hosts: Collection[str]) -> http.client.HTTPConnection:
    """Connects to the very host that was checked, so no two parsers can disagree."""
    parts = urlsplit(url)
    if not (kind := _CONNECTIONS.get(parts.scheme)):
        raise MediaError("its URL redirects to one that is neither http nor https")
    host, port = parts.hostname or "", parts.port or kind.default_port
    name = f"[{host}]" if ":" in host else host
    names = {f"{name}:{port}", *[name] * (port == kind.default_port)}
    if not names & {allowed.lower() for allowed in hosts}:
        raise MediaError(f"media.allowed_hosts does not have {min(names, key=len)!r:.200}")
    connection = kind(host, port, timeout=_SECONDS / 3)
    target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
    connection.request("GET", target, headers={"user-agent": "jaxinfer"})
    return connection


def _body(response: http.client.HTTPResponse) -> bytes:
    _check_size(response.length or 0, MAX_FETCHED_BYTES)
    data = bytearray()
    while more := response.read1(2**20):
        data += more
        _check_size(len(data), MAX_FETCHED_BYTES)
    if response.length:
        raise MediaError(f"its download has ended {response.length} bytes early")
    return bytes(data)


@contextmanager
def _until(deadline: float, connection: socket.socket) -> Iterator[None]:
    """A socket's own timeout starts anew with each byte, also within the headers."""

    def cut() -> None:
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, which is in use

    (timer := threading.Timer(deadline - time.monotonic(), cut)).start()
    try:
        yield
    finally:
        timer.cancel()
        if time.monotonic() >= deadline:
            raise MediaError(f"its URL takes more than {_SECONDS} s to fetch") from None
