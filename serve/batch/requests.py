"""A batch's input. Each line that is not empty is a row, even if it holds no request."""

import io
import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, NamedTuple

import msgspec

from jaxinfer.errors import ConfigError
from jaxinfer.platform.storage import digest

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/classify",
)
_LONGEST_LINE = 2**28  # bytes
_BLANK = b" \t\r\n"


class _Named(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(min_length=1)]


class _Line(_Named):
    url: str
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"


class _Body(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None


class Request(NamedTuple):
    url: str
    body: dict[str, msgspec.Raw]
    model: str | None


class Mistake(NamedTuple):
    code: str
    message: str


class Row(NamedTuple):
    key: str  # of its text, wherever in the file that is
    line: int
    custom_id: str | None  # which no other row has
    content: Request | Mistake


def lines_of(file: BinaryIO, path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not empty, by number, with their line breaks. Joined files have many BOMs."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
        if len(line) == _LONGEST_LINE:
            raise ConfigError(f"line {number} of {path} is longer than 256 MiB")
        if (line := line.removeprefix(b"\xef\xbb\xbf")).strip(_BLANK):
            yield number, line


class RequestFile:
    """Each iteration reads it anew."""

    def __init__(self, path: Path, held: ExitStack) -> None:
        self.path = path
        with self._reading():
            file = sys.stdin.buffer if path == Path("-") else held.enter_context(path.open("rb"))
            if not file.seekable():
                shutil.copyfileobj(file, file := held.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            file.seek(0)
            if (encoding := json.detect_encoding(file.read(4))) in ("utf-16", "utf-32"):
                file.seek(0)  # Windows' shells write such files
                text = io.TextIOWrapper(file, encoding)
                file = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                file.writelines(line.encode() for line in text)
        self._file = file

    def __iter__(self) -> Iterator[Row]:
        first_lines, repeats = dict[str, int](), Counter[str]()
        with self._reading():
            for number, line in lines_of(self._file, self.path):
                custom_id, content = _read(line := line.strip(_BLANK))
                key = digest(line)
                if custom_id and (first := first_lines.setdefault(custom_id, number)) != number:
                    message = f"its custom_id {custom_id!r:.200} is that of line {first}"
                    custom_id, content = None, Mistake("duplicate_custom_id", message)
                if custom_id is None:  # and so its text may come again
                    repeats[key] += 1
                    key = digest(key, repeats[key])
                yield Row(key, number, custom_id, content)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"cannot read {self.path}: {reason}") from None


def _read(line: bytes) -> tuple[str | None, Request | Mistake]:
    custom_id, within = None, ""
    try:
        custom_id = msgspec.json.decode(line, type=_Named).custom_id
        given, within = msgspec.json.decode(line, type=_Line), "body: "
        fields = msgspec.json.decode(given.body, type=dict[str, msgspec.Raw])
        body = msgspec.json.decode(given.body, type=_Body)
    except msgspec.ValidationError as error:
        return custom_id, Mistake("invalid_request", within + str(error).replace("`$.", "`"))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        return custom_id, Mistake("invalid_json_line", str(error))
    if given.url not in URLS:
        return custom_id, Mistake("invalid_url", f"url must be one of {', '.join(URLS)}")
    if body.stream:
        return custom_id, Mistake("invalid_request", "a batch cannot stream")
    return custom_id, Request(given.url, fields, body.model)
