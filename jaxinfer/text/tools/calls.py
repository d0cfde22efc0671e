"""The parts that several styles of tool call are made of."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading
from jaxinfer.text.tools.values import (
    JsonWriter,
    pass_value,
    read_key,
    read_value,
    string_in,
    typed,
)

Closers = Mapping[str, Sequence[str]]  # of a value, each with what may follow it


class Calls(Protocol):
    """Where a style puts what it reads."""

    def find(self, name: str) -> Tool | None: ...

    def begin(self, name: str) -> JsonWriter:
        """For its arguments."""

    def end(self) -> None: ...


def read_json_calls(reader: Reader, calls: Calls, *, only_known: bool = False) -> Reading[None]:
    """One or several, in a list or not."""
    if (yield from reader.accept("[")) and not only_known and (yield from reader.accept("]")):
        return
    while True:
        yield from _read_json_call(reader, calls, only_known)
        while (yield from reader.accept(*",;]}")):
            pass
        if (yield from reader.peek()) != "{":
            return


def _read_json_call(reader: Reader, calls: Calls, only_known: bool) -> Reading[None]:
    """`{"name": ..., "arguments": {...}}`, with the keys in any order."""
    yield from reader.expect("{")
    out, early, has_arguments = None, list[str](), False
    while (yield from reader.peek()) not in "}]<":
        key = yield from read_key(reader, ":")
        if key == "name" and not out:
            name = string_in((yield from read_value(reader)))
            if only_known and not calls.find(name):
                raise Malformed
            out = calls.begin(name)
            if early:
                out.value("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            yield from _pass_arguments(reader, out or JsonWriter(early.append))
        else:
            yield from read_value(reader)
        yield from reader.accept(",")
    if not out or not (has_arguments or reader.text):
        raise Malformed
    calls.end()


def read_json_arguments(reader: Reader, calls: Calls, name: str) -> Reading[None]:
    yield from _pass_arguments(reader, calls.begin(name.strip()))
    calls.end()


def _pass_arguments(reader: Reader, out: JsonWriter) -> Reading[None]:
    """An object, which may come within a string."""
    if (yield from reader.peek()) == "{":
        return (yield from pass_value(reader, out))
    if not reader.text:
        raise Malformed
    text, inner = (yield from read_value(reader)), Reader()
    with suppress(Malformed):
        inner.text, inner.has_ended = string_in(text).lstrip(), True
        if inner.text.startswith("{"):
            yield from pass_value(inner, out)
    out.finish()


def pass_string(reader: Reader, out: JsonWriter, closers: Closers) -> Reading[str]:
    """Hands on bare text as a JSON string, and gives its closer."""
    out.open('"')
    closer = yield from reader.pass_closed(out.text, closers)
    out.close()
    return closer


class TaggedArguments:
    """Arguments that come as bare text, each of which the tool's schema gives its type."""

    def __init__(self, calls: Calls, name: str) -> None:
        self._tool, self._out = calls.find(name.strip()), calls.begin(name.strip())
        self._out.open("{")

    def read(self, reader: Reader, key: str, closers: Closers) -> Reading[str]:
        """Gives the value's closer."""
        key, tool, pieces = key.strip(), self._tool, list[str]()
        types = tool.types(tool.properties.get(key)) if tool else set()
        self._out.key(key)
        if types == {"string"}:
            return (yield from pass_string(reader, self._out, closers))
        try:
            return (yield from reader.pass_closed(pieces.append, closers))
        finally:
            self._out.value(typed("".join(pieces), types))
