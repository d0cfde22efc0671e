"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from jaxinfer.config.json_schema import Schema
from jaxinfer.errors import RequestError
from jaxinfer.text.branches import exclusive
from jaxinfer.text.formats import PATTERNS
from jaxinfer.text.schemas import (
    ANNOTATIONS,
    TYPES,
    constants,
    has_controls,
    has_inexact_constant,
    inlined,
    is_regular,
    possible,
    restated,
)
from jaxinfer.text.tools.definitions import Tool

# Free space between JSON's tokens would let a model fill its whole reply with it.
JSON_OPTIONS: dict[str, Any] = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
ANYTHING = "/(?s:.*)/"

_OF_ARRAYS = {"type", "items", "minItems", "maxItems"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}


class Lark:
    """Each method gives an expression, and keeps any rules that it needs in `rules`."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that are control tokens, which no quoted string matches."""
        self._tokens = tokens
        self._splitter = re.compile("({})".format("|".join(map(re.escape, tokens)) or "(?!)"))
        self.rules: list[str] = []
        self._numbers = count()

    def text(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        spelt = (f"<[{self._tokens[p]}]>" if p in self._tokens else quoted(p) for p in pieces)
        return " ".join(spelt) or '""'

    def json(self, schema: Schema, *, is_strict: bool = False) -> str:
        """Unless it `is_strict`, a keyword that cannot be enforced is skipped."""
        schema = exclusive(schema) if is_strict else schema
        if has_inexact_constant(schema) and (spelt := self._spelt_out(schema, is_strict)):
            return self.rule("json", spelt)
        options = JSON_OPTIONS | {"lenient": not is_strict}
        if is_strict or not has_controls(schema):  # with \u, a key could pass for another
            options["json_allowed_escapes"] = 'nrbtf\\"'
        if is_strict and isinstance(own := schema.get("x-guidance"), dict):
            options = own
        whole = restated(schema, is_strict=is_strict) | {"x-guidance": options}
        return self.rule("json", f"%json {json.dumps(whole)}")

    def arguments(self, tool: Tool) -> str:
        return self.json(tool.schema, is_strict=tool.is_strict)

    def _spelt_out(self, schema: Schema, is_strict: bool) -> str | None:
        """The way down to constants that `%json` cannot write, as rules of our own."""

        def value(part: Any) -> str:
            return self.json(
                part if isinstance(part, dict) else {"allOf": [part]}, is_strict=is_strict
            )

        schema = inlined(schema) if is_strict else schema
        said = schema.keys() - ANNOTATIONS
        match schema:
            case _ if '"$ref"' in json.dumps(schema):
                pass
            case _ if said - {"type"} in ({"const"}, {"enum"}):
                if allowed := constants(schema):
                    return self.rule("CONSTANT", " | ".join(quoted(quoted(c)) for c in allowed))
            case {"anyOf": list(ways)} if said == {"anyOf"}:
                return " | ".join(map(value, possible(ways)))
            case {"type": "array", "items": item} if said <= _OF_ARRAYS:
                return f'"[" {listed(value(item), schema, ", ")} "]"'
            case {"type": "object", "properties": dict(parts)} if said <= _OF_OBJECTS:
                members = {k: f"{quoted(quoted(k) + ': ')} {value(v)}" for k, v in parts.items()}
                needed = schema.get("required", [])
                if isinstance(needed, list) and all(name in list(parts) for name in needed):
                    return f'"{{" {self.members(members, schema, ", ")} "}}"'
        if is_strict:
            raise RequestError(
                "a const or enum with a control character or a number of over 15 digits cannot be "
                f"enforced with its $ref, or beside these keywords: {', '.join(sorted(said))[:200]}"
            )
        return None

    def members(self, members: Mapping[str, str], schema: Schema, separator: str) -> str:
        """In their order, and each optional unless the object's schema requires it."""
        needed, comma = schema.get("required"), quoted(separator)
        first = rest = '""'  # the members from here on, with none before them and with some
        for key, member in reversed(list(members.items())):
            is_optional = not (isinstance(needed, list) and key in needed)
            first = self.rule("first", f"{member} {rest}" + f" | {first}" * is_optional)
            rest = self.rule("rest", f"({comma} {member}){'?' * is_optional} {rest}")
        return first

    def until(self, marker: str, text: str = ANYTHING) -> str:
        """Text up to the first `marker`, and the marker."""
        if marker in self._tokens:
            return f"{self.rule('TEXT', text)} {self.text(marker)}"
        return self.rule("until", f"({text}) {quoted(marker)}", "[lazy]")

    def without(self, marker: str, text: str) -> str:
        """Text that does not spell `marker`, for a terminal."""
        return f"{text} & ~({ANYTHING} {quoted(marker)} {ANYTHING})"

    def string(self, schema: Schema, closing: str) -> str:
        """Bare, and then `closing`."""
        return self.until(closing, _bare_string(schema))

    def tagged(self, tool: Tool, opening: str, closing: str) -> str:
        """A tool's arguments in their listed order, each between `opening` and `closing`."""
        arguments = []
        for name, schema in tool.parameters.items():
            if tool.is_strict and "string" in tool.types(schema):
                value = self._string_or_json(tool, schema, closing)
            elif tool.types(schema) == {"string"}:
                value = self.string(schema, closing)
            elif "string" in tool.types(schema):
                value = self.until(closing)
            else:
                value = f"{self.json(schema, is_strict=tool.is_strict)} {self.text(closing)}"
            optional = "" if name in tool.required else "?"
            arguments.append(f"({self.text(opening.format(name))} {value}){optional}")
        return " ".join(arguments)

    def _string_or_json(self, tool: Tool, schema: Schema, closing: str) -> str:
        """Each of a parameter's alternatives, of which the strings are bare."""
        beside = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        ways = []
        for given in possible(schema.get("anyOf") or schema.get("oneOf") or [{}]):
            kinds = tool.types(way := beside | tool.resolved(given))
            if "string" in kinds:
                ways.append(self.string(way, closing))
            if others := sorted((kinds or set(TYPES)) - {"string"}):
                value = self.json(way | {"type": others}, is_strict=True)
                ways.append(f"{value} {self.text(closing)}")
        return f"({' | '.join(ways)})"

    def rule(self, kind: str, body: str, options: str = "") -> str:
        """A name in capitals makes a terminal."""
        self.define((name := self.reserve(kind)) + options, body)
        return name

    def reserve(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self.rules.append(f"{name}: {body}")


def listed(item: str, schema: Schema, separator: str) -> str:
    """As many as the array's schema allows."""
    least, most = (n if type(n := schema.get(k)) is int else None for k in ("minItems", "maxItems"))
    if most == 0:
        return '""'
    more = f"{{{max(least or 0, 1) - 1},{'' if most is None else most - 1}}}"
    return f"({item} ({quoted(separator)} {item}){more}){'' if least else '?'}"


def quoted(text: Any) -> str:
    """As JSON, which for a string is also Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _bare_string(schema: Schema) -> str:
    match schema:
        case {"enum": [_, *_] as values}:
            return " | ".join(quoted(v if isinstance(v, str) else quoted(v)) for v in values)
        case {"const": str(value)}:
            return quoted(value)
    least, most = (n if type(n := schema.get(k)) is int else "" for k in ("minLength", "maxLength"))
    sized = f"/(?s:.{{{least or 0},{most}}})/"
    if pattern := PATTERNS.get(str(schema.get("format"))):
        sized += f" & /{regex_to_lark(pattern, '')}/"
    if not is_regular(schema.get("pattern")):
        return sized
    pattern = schema["pattern"]
    before, after = (
        "(?s:.*)" * (not pattern.startswith("^")),
        "(?s:.*)" * (not pattern.endswith("$")),
    )
    inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
    return f"{sized} & /{before}(?:{inner}){after}/"
