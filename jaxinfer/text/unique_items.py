"""Keeping an array's items distinct, which no grammar can, so that `uniqueItems` holds."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from jaxinfer.config.json_schema import Schema, parts_of, rewritten, target

_QUOTE, _BACKSLASH, _COMMA, _BRACKET = b'"\\,['
_ZEROS = [b"0", b"-0"]


def has_unique_items(schema: Schema) -> bool:
    """Whether it has some, and `Items` can follow all of its references."""
    parts = parts_of(schema)
    references = (str(part["$ref"]) for part in parts if "$ref" in part)
    return (
        any(part.get("uniqueItems") is True for part in parts)
        and all(its == "#" or its.startswith("#/") for its in references)
        and not any("$id" in part for part in parts[:-1])
    )


def without_unique_items(schema: Schema) -> Schema:
    return rewritten(schema, lambda part: {k: v for k, v in part.items() if k != "uniqueItems"})


class _Open(NamedTuple):
    """An array or an object."""

    schemas: list[Schema]  # any that may be its own
    is_array: bool
    start: int  # of its last member, in the text
    seen: tuple[tuple[bytes, Any], ...] | None  # each earlier item and its value, if none may recur


class Items(NamedTuple):
    """Where a JSON text has got to."""

    schema: Schema
    opened: tuple[_Open, ...] = ()
    text: bytes = b""  # as far back as it matters
    is_in_string: bool = False
    is_escaped: bool = False

    def after(self, more: bytes) -> "Items | None":
        """None if it repeats an item."""
        schema, opened, text, is_in_string, is_escaped = self._replace(text=self.text + more)
        for at, letter in enumerate(more, len(self.text)):
            if is_in_string:
                is_in_string = is_escaped or letter != _QUOTE
                is_escaped = letter == _BACKSLASH and not is_escaped
            elif letter in b"[{":
                own = list(self._reachable(_members(opened[-1], text[:at]) if opened else [schema]))
                is_array = letter == _BRACKET
                is_unique = is_array and any(its.get("uniqueItems") is True for its in own)
                opened += (_Open(own, is_array, at + 1, () if is_unique else None),)
            elif letter in b",]}" and opened:
                last = opened[-1]
                if last.seen is not None and (item := text[last.start : at].strip()):
                    with suppress(ValueError):  # it is a tool call, and not the answer
                        if (value := json.loads(item)) in [other for _, other in last.seen]:
                            return None
                        spellings = [item, *_ZEROS * (value == 0)]
                        last = last._replace(seen=(*last.seen, *((s, value) for s in spellings)))
                opened = opened[:-1] + (last._replace(start=at + 1),) * (letter == _COMMA)
            else:
                is_in_string = letter == _QUOTE
        if opened and all(its.seen is None for its in opened):
            text, opened = text[opened[-1].start :], (*opened[:-1], opened[-1]._replace(start=0))
        return Items(schema, opened, text, is_in_string, is_escaped)

    def repetitions(self) -> Iterator[bytes]:
        """What would make an unfinished item one that its array has."""
        for its in self.opened:
            begun = self.text[its.start :].lstrip()
            yield from (item[len(begun) :] for item, _ in its.seen or () if item.startswith(begun))

    def _reachable(self, schemas: list[Any]) -> Iterator[Schema]:
        met = set[int]()
        while schemas:
            if isinstance(its := schemas.pop(), dict) and id(its) not in met:
                met.add(id(its))
                yield its
                schemas += [way for key in ("allOf", "anyOf", "oneOf") for way in its.get(key, ())]
                schemas += [target(self.schema, its["$ref"])] if "$ref" in its else []


def _members(parent: _Open, text: bytes) -> list[Any]:
    """The schemas that the value which begins after `text` may have."""
    found, key = [], None
    with suppress(ValueError):
        key = None if parent.is_array else json.loads(text[parent.start :].rstrip(b": \t\r\n"))
    for schema in parent.schemas:
        if parent.is_array:
            items = schema.get("items")
            found += [*schema.get("prefixItems", ()), schema.get("additionalItems")]
            found += items if isinstance(items, list) else [items]
        else:
            found += schema.get("patternProperties", {}).values()
            found.append(schema.get("properties", {}).get(key, schema.get("additionalProperties")))
    return found
