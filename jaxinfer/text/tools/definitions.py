"""The tools of a request, checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jaxinfer.config.json_schema import Schema, resolved
from jaxinfer.config.nesting import check_nesting
from jaxinfer.errors import RequestError

_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class Tool:
    definition: dict[str, Any]  # {"type": "function", "function": {...}}, as templates take it

    @property
    def name(self) -> str:
        return self.definition["function"]["name"]

    @property
    def is_strict(self) -> bool:
        return bool(self.definition["function"].get("strict"))

    @cached_property
    def schema(self) -> Schema:
        """Of the arguments, which are just the listed ones unless the schema says otherwise."""
        given = self.definition["function"].get("parameters") or {}
        is_plain = not given.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
        return {"additionalProperties": not is_plain} | given | {"type": "object"}

    @property
    def parameters(self) -> dict[str, Schema]:
        """Each with the definitions that it may refer to."""
        shared = {key: self.schema[key] for key in ("$defs", "definitions") if key in self.schema}
        return {name: self.resolved(value) | shared for name, value in self.properties.items()}

    @property
    def properties(self) -> dict[str, Any]:
        listed = self.resolved(self.schema).get("properties")
        return listed if isinstance(listed, dict) else {}

    @property
    def required(self) -> list[Any]:
        names = self.resolved(self.schema).get("required")
        return names if isinstance(names, list) else []

    def resolved(self, schema: Any) -> Schema:
        return resolved(self.schema, schema)

    def with_parameters(self, schema: Schema) -> "Tool":
        function = self.definition["function"] | {"parameters": schema}
        return Tool(self.definition | {"function": function})

    def types(self, schema: Any) -> set[str]:
        """The JSON types that a parameter may have. Empty if its schema does not say."""
        found, level = set[str](), [schema]
        for _ in range(3):  # of alternatives within alternatives, each of which is read once
            distinct, level = {id(way): way for way in map(self.resolved, level)}, []
            for way in distinct.values():
                match way:
                    case {"type": str(name)}:
                        found.add(name)
                    case {"type": list(names)}:
                        found.update(map(str, names))
                    case {"anyOf": list(ways)} | {"oneOf": list(ways)} | {"allOf": list(ways)}:
                        level += ways
                    case {"enum": list(values)} if all(isinstance(value, str) for value in values):
                        found.add("string")
                    case {"const": str()}:
                        found.add("string")
        return found


def read_tools(given: Sequence[dict[str, Any]]) -> list[Tool]:
    """Each is in OpenAI's form, or is just the function."""
    check_nesting(given, "tools")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        where = f"tools[{index}]"
        if entry.get("type", "function") != "function":
            raise RequestError(f"{where}.type: only functions are supported")
        function = entry.get("function", {k: v for k, v in entry.items() if k != "type"})
        match function:
            case {"name": str(name)} if _NAME.fullmatch(name) and name not in tools:
                if not isinstance(function.get("parameters") or {}, dict):
                    raise RequestError(f"the parameters of {where} must be a JSON schema")
                function = {key: value for key, value in function.items() if value is not None}
                tools[name] = Tool({"type": "function", "function": function})
            case _:
                raise RequestError(f"{where} needs a name of its own, of letters, digits and _.:/-")
    return list(tools.values())


class ToolChoice(NamedTuple):
    allowed: Sequence[Tool]
    is_required: bool = False
    only_one: bool = False


def read_choice(choice: str | dict[str, Any], tools: Sequence[Tool]) -> ToolChoice:
    """In the form of Chat Completions or of Responses, or just a name."""
    match choice:
        case "auto" | "none":
            return ToolChoice(tools if choice == "auto" else [])
        case "required" if tools:
            return ToolChoice(tools, is_required=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": list(listed),
        } if listed or mode == "auto":
            return ToolChoice(_named(listed, tools), mode == "required")
    return ToolChoice(_named([choice], tools), is_required=True, only_one=True)


def _named(entries: list[Any], tools: Sequence[Tool]) -> list[Tool]:
    by_name, found = {tool.name: tool for tool in tools}, {}
    for entry in entries:
        match entry:
            case {"function": {"name": str(name)}} | {"name": str(name)} | str(name) if (
                name in by_name
            ):
                found[name] = by_name[name]
            case _:
                raise RequestError(
                    'tool_choice must be "auto" or "none", or with tools "required", '
                    "the name of one, or allowed_tools that names some"
                )
    return list(found.values())
