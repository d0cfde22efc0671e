"""The keywords that the grammars of other notations than JSON pass over."""

from jaxinfer.config.json_schema import Schema, parts_of
from jaxinfer.text.branches import overlaps
from jaxinfer.text.formats import PATTERNS, STANDARD
from jaxinfer.text.tools.definitions import Tool

_CHOICES = {"allOf", "anyOf", "oneOf"}
_OF_KEYS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_OF_TEXT = {"minLength", "maxLength", "pattern", "format"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_LIMITS = _CHOICES | _OF_KEYS | _OF_TEXT | _OF_NUMBERS | {"const", "enum", "minItems", "maxItems"}


def of_keys(tool: Tool) -> set[str]:
    """Where each listed argument is written on its own."""
    schema = tool.resolved(tool.schema)
    beside = (its.keys() & _LIMITS for its in tool.properties.values() if _is_reference(its))
    return (schema.keys() & _LIMITS).union(_unlisted(schema), *beside)


def of_bare_strings(tool: Tool) -> set[str]:
    found = set[str]()
    for schema in tool.parameters.values():
        if "string" in tool.types(schema):
            ways = list(map(tool.resolved, schema.get("anyOf") or schema.get("oneOf") or []))
            found.update(schema.keys() & {"allOf"}, _overlap(schema), _of_value(schema))
            for way in ways:
                found.update(way.keys() & (_CHOICES | schema.keys() & _LIMITS), _of_value(way))
    return found


def of_notation(tool: Tool) -> set[str]:
    """Gemma's."""
    found = _overlap(tool.schema)
    for part in parts_of(tool.schema):
        found |= part.keys() & {*_OF_KEYS, "prefixItems"} | _of_value(part)
        if _is_reference(part):
            found |= part.keys() & _LIMITS
        if len(part.get("allOf", ())) > 1:
            found.add("allOf")
        if "type" in part:
            found |= _unlisted(part)
    return found


def _is_reference(schema: object) -> bool:
    return isinstance(schema, dict) and "$ref" in schema


def _overlap(schema: Schema) -> set[str]:
    return {"oneOf"} if overlaps(schema) else set()


def _unlisted(schema: Schema) -> set[str]:
    listed = schema.get("properties") or {}
    return {"required" for name in schema.get("required", ()) if name not in listed}


def _of_value(schema: Schema) -> set[str]:
    if schema.keys() & {"const", "enum"}:
        return schema.keys() & (_OF_TEXT | _OF_NUMBERS)
    return {"format"} if schema.get("format") in [*STANDARD - PATTERNS.keys()] else set()
