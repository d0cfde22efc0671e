"""Decoding a client's JSON, within limits that keep the result in proportion to its bytes."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxinfer.config.nesting import MAX_NESTING, check_nesting
from jaxinfer.errors import RequestError

Fields = dict[str, Any]

# The first three also bound the time that translating a body takes on the event loop.
MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 50_000, 500_000, 500_000
MAX_TOKEN_IDS = 5_000_000

_TOKEN_FIELDS = ("prompt", "tokens")
_JSON_FIELDS = ("arguments", "json_schema", "guided_json", "json")  # whose text is decoded later
_VALUE_BYTES, _STEP = 64, 2**14


class Meter:
    """Measures JSON as it arrives, and refuses what would be too much. It need not be valid."""

    def __init__(self, name: str = "the body") -> None:
        self.containers = self.values = self._quotes = self._text_bytes = 0
        self._name, self._backslash = name, b""
        self._string_bytes, self._width = 0, 1  # of the string that is open

    @property
    def memory(self) -> int:
        """Roughly, once it is decoded."""
        return self._text_bytes + _VALUE_BYTES * (self.values + self.containers)

    def feed(self, text: bytes) -> None:
        for at in range(0, len(text), _STEP):
            self._feed(self._backslash + text[at : at + _STEP])

    def _feed(self, text: bytes) -> None:
        if b"\\" in text:  # then each quote that remains opens or closes a string
            text = text.replace(b"\\\\", b"_").replace(b'\\"', b"_")
        self._backslash = b"\\" * text.endswith(b"\\")
        parts, is_inside = text.split(b'"'), self._quotes % 2
        bare = b"".join(parts[is_inside::2])
        self._quotes += len(parts) - 1
        self.containers += (opened := bare.count(b"[") + bare.count(b"{"))
        self.values += opened + bare.count(b",")
        _check(self._quotes // 2, MAX_STRINGS, self._name, "strings")
        _check(self.containers, MAX_CONTAINERS, self._name, "lists and objects")
        _check(self.values, MAX_TOKEN_IDS, self._name, "values and token ids")
        self._count_text(len(text) - len(bare), _width(text))
        if len(parts) > 1:
            self._string_bytes, self._width = len(parts[-1]), _width(parts[-1])

    def _count_text(self, size: int, width: int) -> None:
        width = max(width, self._width)
        self._text_bytes += size * width + self._string_bytes * (width - self._width)
        self._string_bytes, self._width = self._string_bytes + size, width


def _width(text: bytes) -> int:
    """One wide character can make Python store all of its string in four bytes for each."""
    return 1 if text.isascii() and b"\\u" not in text else 4


def decode(body: bytes | bytearray) -> Fields:
    """Of one that a `Meter` has passed. A field that is null counts as absent."""
    text = memoryview(body)[len(BOM_UTF8) * body.startswith(BOM_UTF8) :]
    try:
        fields = msgspec.json.decode(text, type=Fields)
    except RecursionError:
        raise RequestError(f"the body is nested more than {MAX_NESTING} deep") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    check_values({name: x for name, x in fields.items() if name not in _TOKEN_FIELDS}, "the body")
    return {name: value for name, value in fields.items() if value is not None}


def parse_json(body: bytes) -> Fields:
    Meter().feed(body)
    return decode(body)


def check_values(decoded: Fields | list[Any], name: str) -> None:
    """The JSON in its strings counts too, such as the arguments of calls."""
    values, inner_containers, inner = 0, 0, f"the JSON in the strings of {name}"
    for container in _containers(decoded):
        values += len(container)
        for text in map(container.get, _JSON_FIELDS) if isinstance(container, dict) else ():
            if isinstance(text, str):
                (meter := Meter(inner)).feed(text.encode())
                values += meter.values
                inner_containers += meter.containers
        _check(values, MAX_VALUES, name, "values")
        _check(inner_containers, MAX_CONTAINERS, inner, "lists and objects")
    check_nesting(decoded, name)


def _containers(decoded: Fields | list[Any]) -> Iterator[Fields | list[Any]]:
    """Each is given before its members are looked at."""
    waiting = [decoded]
    while waiting:
        yield (container := waiting.pop())
        members = container.values() if isinstance(container, dict) else container
        waiting += [member for member in members if type(member) in (dict, list)]


def _check(count: int, most: int, name: str, things: str) -> None:
    if count > most:
        raise RequestError(f"{name} has more than {most} {things}")
