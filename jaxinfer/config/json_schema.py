"""Rewriting a JSON schema part by part, and the schema that a pydantic class stands for."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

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


def of_class(model: Any) -> Schema:
    """All of its fields, since one left out would read as its default, and no others."""

    def closed(schema: Schema) -> Schema:
        if schema.get("type") != "object" or "properties" not in schema:
            return schema
        extras = schema.get("additionalProperties", False)
        return schema | {"required": list(schema["properties"]), "additionalProperties": extras}

    return rewritten(model.model_json_schema(), closed)
