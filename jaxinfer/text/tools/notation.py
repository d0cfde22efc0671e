"""Gemma 4's notation for values: JSON with bare keys, whose strings lie unescaped between marks."""

import json
from typing import Any

from jaxinfer.config.json_schema import Schema
from jaxinfer.config.nesting import MAX_NESTING
from jaxinfer.text.lark import Lark, listed
from jaxinfer.text.schemas import TYPES, possible
from jaxinfer.text.tools.calls import pass_string
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading
from jaxinfer.text.tools.values import JsonWriter, typed

QUOTE, END = '<|"|>', "<tool_call|>"
_CLOSERS = {"{": "}", "[": "]"}
_CHOICES = ("anyOf", "oneOf", "allOf")


def pass_items(reader: Reader, out: JsonWriter, opener: str, depth: int = 0) -> Reading[None]:
    """Hands on the object or list whose opener has been read."""
    if depth > MAX_NESTING:
        raise Malformed
    out.open(opener)
    marker = yield from reader.accept(closer := _CLOSERS[opener])
    while marker != closer:
        words, marker, start = list[str](), ":", None
        if is_keyed := opener == "{":
            words.append((yield from reader.until(":"))[0])
        while marker == ":" and not (start := (yield from reader.accept(QUOTE, *_CLOSERS))):
            word, marker = yield from reader.until(",", closer, *":" * is_keyed)  # a key may have :
            words.append(word)
        bare = "" if start else words.pop()
        if is_keyed:
            out.key(":".join(words).strip().replace(QUOTE, ""))
        if not start:
            out.value(typed(bare, set()))
            continue
        if start == QUOTE:
            yield from pass_string(reader, out, {QUOTE: [",", closer, END]})
        else:
            yield from pass_items(reader, out, start, depth + 1)
        marker = yield from reader.expect(",", closer)
    out.close()


def written(value: Any) -> str:
    match value:
        case str():
            return QUOTE + value + QUOTE
        case dict():
            return "{" + ",".join(f"{key}:{written(value[key])}" for key in value) + "}"
        case list():
            return "[" + ",".join(map(written, value)) + "]"
    return json.dumps(value)


class Rules:
    """A tool's schema as a grammar. As in `Lark.json`, what cannot be enforced is skipped."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Schema]] = []  # as schemas may refer to themselves

    def arguments(self) -> str:
        schema = self._tool.resolved(self._tool.schema)
        start = " | ".join(self._of_type("object", way) for way in self._ways(schema) or [schema])
        while self._waiting:
            name, schema = self._waiting.pop()
            self._lark.define(name, self._body(schema))
        return f"({start})"

    def _value(self, given: Any) -> str:
        if (key := repr(schema := self._tool.resolved(given))) not in self._names:
            self._names[key] = self._lark.reserve("value")
            self._waiting.append((self._names[key], schema))
        return self._names[key]

    def _ways(self, schema: Schema) -> list[Schema]:
        """Its alternatives, each with what is said beside them unless it has further ones."""
        beside = {key: value for key, value in schema.items() if key not in _CHOICES}
        ways = map(self._tool.resolved, _alternatives(schema))
        return [way if _alternatives(way) else _merged(beside, way) for way in ways]

    def _body(self, schema: Schema) -> str:
        match schema:
            case {"const": value}:
                return self._lark.text(written(value))
            case {"enum": [_, *_] as values}:
                return " | ".join(self._lark.text(written(value)) for value in values)
            case _ if ways := self._ways(schema):
                return " | ".join(map(self._value, ways))
            case {"type": [_, *_] as kinds}:
                return " | ".join(self._of_type(kind, schema) for kind in kinds)
            case {"type": str(kind)}:
                return self._of_type(kind, schema)
        return " | ".join(self._of_type(kind, schema) for kind in TYPES)

    def _of_type(self, kind: Any, schema: Schema) -> str:
        lark = self._lark
        if kind == "string":
            return f"{lark.text(QUOTE)} {lark.string(schema, QUOTE)}"
        if kind == "array":
            return f'"[" {listed(self._value(schema.get("items")), schema, ",")} "]"'
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        limits = {key: n for key, n in schema.items() if type(n) in (int, float)}
        return lark.json(limits | {"type": kind})

    def _members(self, schema: Schema) -> str:
        """In the order of their keys, which is how the template shows them."""
        lark, parts = self._lark, schema.get("properties")
        if not (isinstance(parts, dict) and parts):
            if (others := schema.get("additionalProperties")) is False:
                return '""'
            return listed(rf'/[\w.$-]+( [\w.$-]+)*/ ":" {self._value(others)}', {}, ",")
        keys = sorted(parts, key=str.lower)
        members = {key: f"{lark.text(f'{key}:')} {self._value(parts[key])}" for key in keys}
        return lark.members(members, schema, ",")


def _alternatives(schema: Schema) -> list[Any]:
    match schema:
        case {"anyOf": [_, *_] as ways} | {"oneOf": [_, *_] as ways} | {"allOf": [_] as ways}:
            return possible(list(ways))
    return []


def _merged(outer: Schema, inner: Schema) -> Schema:
    both = {**outer, **inner}
    match outer.get("properties"), inner.get("properties"):
        case dict(some), dict(more):
            both["properties"] = some | more
    match outer.get("required"), inner.get("required"):
        case list(needed), list(further):
            both["required"] = needed + further
    return both
