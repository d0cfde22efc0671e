"""The parts that several styles of tool call are made of."""

import ast
import json
from contextlib import suppress
from typing import Any, Protocol

from jaxinfer.text.schemas import TYPES_OF
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading, Sink


class Calls(Protocol):
    """Where a style puts what it reads."""

    def find(self, name: str) -> Tool | None: ...

    def begin(self, name: str) -> None: ...

    def add(self, arguments: str) -> None:
        """The next piece of the arguments' JSON."""

    def end(self) -> None: ...


def read_json_call(reader: Reader, calls: Calls, *, only_known: bool = False) -> Reading[None]:
    """`{"name": ..., "arguments": {...}}`, with the keys in any order."""
    yield from reader.expect("{")
    has_begun, held = False, "{}"
    while True:
        key = _string((yield from reader.json()))
        yield from reader.expect(":")
        if key == "name" and not has_begun:
            name = _string((yield from reader.json()))
            if only_known and not calls.find(name):
                raise Malformed
            calls.begin(name)
            has_begun = True
        elif key not in ("arguments", "parameters") or not held:
            yield from reader.json()
        elif has_begun and (yield from reader.peek()) == "{":
            held = ""
            yield from reader.pass_json(calls.add)
        else:
            held = yield from reader.json()
            held = _string(held) if held.startswith('"') else held if held.startswith("{") else "{}"
        if (yield from reader.expect(",", "}")) == "}":
            break
    if not has_begun:
        raise Malformed
    calls.add(held)
    calls.end()


def read_json_arguments(reader: Reader, calls: Calls, name: str) -> Reading[None]:
    calls.begin(name.strip())
    yield from reader.pass_json(calls.add)
    calls.end()


def _string(text: str) -> str:
    with suppress(ValueError):
        if text.startswith('"'):
            return json.loads(text, strict=False).encode(errors="replace").decode()
    raise Malformed


def pass_string(reader: Reader, add: Sink, *closers: str) -> Reading[None]:
    """Hands on bare text as a JSON string."""
    add('"')
    if not (yield from reader.pass_until(lambda text: add(dumped(text)[1:-1]), *closers)):
        raise Malformed
    add('"')


class TaggedArguments:
    """Arguments that come as bare text, each of which the tool's schema gives its type."""

    def __init__(self, calls: Calls, name: str) -> None:
        self._calls, self._tool, self._opening = calls, calls.find(name.strip()), "{"
        calls.begin(name.strip())

    def read(self, reader: Reader, key: str, *closers: str) -> Reading[None]:
        key, tool, add = key.strip(), self._tool, self._calls.add
        types = tool.types(tool.properties.get(key)) if tool else set()
        add(f"{self._opening}{dumped(key)}: ")
        self._opening = ", "
        if types != {"string"}:
            return add(typed((yield from reader.until(*closers))[0], types))
        return (yield from pass_string(reader, add, *closers))

    def end(self) -> None:
        self._calls.add("{}" if self._opening == "{" else "}")
        self._calls.end()


def typed(text: str, types: set[str]) -> str:
    """As JSON. Models also write Python's spellings, since templates show them those."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            value = parse(text.strip())
            if "string" not in types or types.intersection(TYPES_OF[type(value)]):
                return dumped(value).encode().decode()
    return dumped(text)


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
