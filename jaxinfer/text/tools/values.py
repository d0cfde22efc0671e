"""Values as models write them, in JSON or Python and with slips, handed on as valid JSON."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jaxinfer.text.schemas import TYPES_OF
from jaxinfer.text.tools.reader import Malformed, Reader, Reading, Sink

_CLOSERS = {"{": "}", "[": "]", '"': '"'}
_QUOTES, _BRACKETS, _TAGS = ('"', "'"), ("}", "]", ")"), ("<", "`")
_AFTER_VALUE = (",", *_BRACKETS, "</", "<|", "<\uff5c", "```")
_END_OF_WORD, _END_OF_KEY = re.compile(r"[,\]})<`\n]"), re.compile(r"[:=,\]})<`\n]")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPE, _CODE = re.compile(r"""["'\\/bfnrt]"""), re.compile("u[0-9a-fA-F]{4}")


class JsonWriter:
    """Whatever it has written, `finish` makes valid."""

    def __init__(self, sink: Sink) -> None:
        self.raw, self._closers = sink, list[str]()
        self._comma = self._key = ""  # which wait for a value

    def key(self, key: str) -> None:
        self._key = f"{dumped(key)}: "

    def value(self, text: str) -> None:
        self.raw(self._comma + self._key + text)
        self._comma, self._key = ", ", ""

    def open(self, opener: str) -> None:
        """An object, an array or a string."""
        self.value(opener)
        self._closers.append(_CLOSERS[opener])
        self._comma = ""

    def text(self, text: str) -> None:
        self.raw(dumped(text)[1:-1])

    def close(self) -> None:
        self.raw(self._closers.pop())
        self._comma, self._key = ", ", ""

    def finish(self) -> None:
        while self._closers:
            self.close()
        if not self._comma:
            self.value("{}")


def pass_value(reader: Reader, out: JsonWriter) -> Reading[None]:
    """Brackets that are still open at a tag or a code fence are closed, as small models forget."""
    opened: list[str] = []
    while True:
        if (opener := (yield from reader.accept(*_QUOTES, *"{[("))) is None:
            word = yield from reader.word(_END_OF_WORD)
            out.value(typed(word or "null", set()))
        elif opener in _QUOTES:
            yield from _pass_quoted(reader, out, opener, _AFTER_VALUE)
        else:
            opened.append(opener)
            out.open(opener.replace("(", "["))
        while opened:
            yield from reader.accept(",")
            if not (letter := (yield from reader.peek())):
                raise Malformed
            if letter not in _TAGS and not (yield from reader.accept(*_BRACKETS)):
                break
            opened.pop()
            out.close()
        if not opened:
            return
        if opened[-1] == "{":
            out.key((yield from read_key(reader, ":")))


def read_value(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    yield from pass_value(reader, JsonWriter(pieces.append))
    return "".join(pieces)


def read_key(reader: Reader, separator: str) -> Reading[str]:
    """In quotes or not, and with the separator that follows it."""
    if quote := (yield from reader.accept(*_QUOTES)):
        pieces: list[str] = []
        yield from _pass_quoted(reader, JsonWriter(pieces.append), quote, [separator])
        key = string_in("".join(pieces))
    else:
        key = yield from reader.word(_END_OF_KEY)
    yield from reader.expect(separator)
    return key


def _pass_quoted(
    reader: Reader, out: JsonWriter, quote: str, followers: Sequence[str]
) -> Reading[None]:
    out.open('"')
    while marker := (yield from reader.pass_until(out.text, quote, "\\")):
        if marker != quote:
            escape = (yield from reader.match(_ESCAPE, 1)) or (yield from reader.match(_CODE, 5))
            out.raw(escape if escape == "'" else "\\" + (escape or "\\"))
        elif (space := (yield from reader.unless_before(followers))) is None:
            return out.close()
        else:
            out.text(quote + space)
    raise Malformed


def string_in(text: str) -> str:
    """Of a value in JSON."""
    if not text.startswith('"'):
        raise Malformed
    return json.loads(text).encode(errors="replace").decode()


def typed(text: str, types: set[str]) -> str:
    """As JSON. Models also write Python's spellings, since templates show them those."""
    if _NUMBER.fullmatch(text) and "string" not in types:
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            value = parse(text.strip())
            if "string" not in types or types.intersection(TYPES_OF[type(value)]):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return dumped(text)


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
