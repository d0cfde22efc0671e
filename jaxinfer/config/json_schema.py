"""Rewriting a JSON schema part by part."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from jaxinfer.config.nesting import MAX_NESTING

Schema = dict[str, Any]

_MOST_INDIRECTIONS, _LONGEST_REFERENCE = 8, 4096
_DATA = {"const", "enum", "default", "example", "examples", "dependentRequired"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """From the inside out. Unknown keywords are entered too, as a `$ref` may point into one."""

    def inside(keyword: str, value: Any) -> Any:
        if keyword in _BY_NAME and isinstance(value, dict):
            return {name: rewritten(part, change) for name, part in value.items()}
        return value if keyword in _DATA else rewritten(value, change)

    if isinstance(schema, list | tuple):
        return [rewritten(part, change) for part in schema]
    if isinstance(schema, dict):
        return change({keyword: inside(keyword, value) for keyword, value in schema.items()})
    return schema


def parts_of(schema: Schema) -> list[Schema]:
    parts = []

    def note(part: Schema) -> Schema:
        parts.append(part)
        return part

    rewritten(schema, note)
    return parts


def target(root: Schema, reference: str) -> Any:
    """Of a `$ref` that is a JSON pointer. None if there is no such part."""
    part: Any = root
    for step in unquote(reference[:_LONGEST_REFERENCE]).split("/", MAX_NESTING)[1:]:
        if isinstance(part, list):
            part = {str(index): item for index, item in enumerate(part)}
        key = step.replace("~1", "/").replace("~0", "~")
        part = part.get(key) if isinstance(part, dict) else None
    return part


def resolved(root: Schema, schema: Any) -> Schema:
    """What its `$ref` leads to, without what is said beside that."""
    for _ in range(_MOST_INDIRECTIONS):
        match schema:
            case {"$ref": str(reference)} if reference.startswith("#/"):
                schema = target(root, reference)
            case _:
                break
    return schema if isinstance(schema, dict) else {}
