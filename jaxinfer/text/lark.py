"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from jaxinfer.text.tools.definitions import Schema, Tool

# Free space between JSON's tokens would let a model fill its whole reply with it.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANYTHING = "/(?s:.*)/"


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
        quoted = (f"<[{self._tokens[p]}]>" if p in self._tokens else _quoted(p) for p in pieces)
        return " ".join(quoted) or '""'

    def json(self, schema: Schema) -> str:
        """A keyword that cannot be enforced is skipped, so that one odd tool spoils no other."""
        options = JSON_OPTIONS | {"lenient": True, "coerce_one_of": True}
        return self.rule("json", f"%json {json.dumps(schema | {'x-guidance': options})}")

    def until(self, marker: str, text: str = ANYTHING) -> str:
        """Text up to the first `marker`, and the marker."""
        if marker in self._tokens:
            return f"{self.rule('TEXT', text)} {self.text(marker)}"
        return self.rule("until", f"({text}) {_quoted(marker)}", "[lazy]")

    def string(self, schema: Schema, closing: str) -> str:
        """Bare, and then `closing`."""
        return self.until(closing, _bare_string(schema))

    def tagged(self, tool: Tool, opening: str, closing: str) -> str:
        """A tool's arguments in their listed order, each between `opening` and `closing`."""
        arguments = []
        for name, schema in tool.parameters.items():
            if tool.types(schema) == {"string"}:
                value = self.string(schema, closing)
            elif "string" in tool.types(schema):
                value = self.until(closing)
            else:
                value = f"{self.json(schema)} {self.text(closing)}"
            optional = "" if name in tool.required else "?"
            arguments.append(f"({self.text(opening.format(name))} {value}){optional}")
        return " ".join(arguments)

    def rule(self, kind: str, body: str, options: str = "") -> str:
        """A name in capitals makes a terminal."""
        self.define((name := self.reserve(kind)) + options, body)
        return name

    def reserve(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self.rules.append(f"{name}: {body}")


def _quoted(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False)


def _bare_string(schema: Schema) -> str:
    match schema:
        case {"enum": [_, *_] as values}:
            return " | ".join(_quoted(str(value)) for value in values)
        case {"const": str(value)}:
            return _quoted(value)
    least, most = (n if type(n := schema.get(k)) is int else "" for k in ("minLength", "maxLength"))
    sized = f"/(?s:.{{{least or 0},{most}}})/"
    if not isinstance(pattern := schema.get("pattern"), str):
        return sized
    before, after = (
        "(?s:.*)" * (not pattern.startswith("^")),
        "(?s:.*)" * (not pattern.endswith("$")),
    )
    inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
    return f"{sized} & /{before}(?:{inner}){after}/"
