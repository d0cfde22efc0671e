"""A Python type as `json_schema`: the schema that it stands for, and reading an answer into it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, get_args, get_origin

import msgspec
from msgspec import inspect

from jaxinfer.config.json_schema import Schema, resolved, rewritten

_INTEGER = "^(0|-?[1-9][0-9]*)$"
_NO_LEAP_SECOND = ":[0-5][0-9]:[0-5]"  # which Python's times cannot have
_TEXTS: dict[type, Schema] = {  # which msgspec would describe as any string
    inspect.DateTimeType: {"format": "date-time"},
    inspect.TimeType: {"format": "time"},
    inspect.DecimalType: {"pattern": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$"},
}


@dataclass(frozen=True)
class TypedSchema:
    schema: Schema  # with all of each class's fields, since one left out would read as its default
    parse: Callable[[str], Any]  # raises ValueError

    @classmethod
    def of(cls, annotation: Any) -> Self:
        """pydantic also gets a dataclass with fields that only it knows."""
        ways = [] if _has_pydantic(annotation) else [(_msgspec_schema, _msgspec_parse)]
        ways += [(_pydantic_schema, _pydantic_parse)] * ("pydantic" in sys.modules)
        failures = []
        for schema_of, parse in ways:
            try:
                return cls(rewritten(schema_of(annotation), _closed), partial(parse, annotation))
            except (TypeError, NameError, RuntimeError) as error:
                failures.append(str(error).partition("\n")[0])
        raise ValueError(f"it has no JSON schema: {failures[0]}")


def is_type(given: object) -> bool:
    return isinstance(given, type) or get_origin(given) is not None


def _pydantic_schema(annotation: Any) -> Schema:
    return _adapter(annotation).json_schema()


def _pydantic_parse(annotation: Any, text: str) -> Any:
    return _adapter(annotation).validate_json(text)


def _adapter(annotation: Any) -> Any:
    """pydantic is no dependency. Whoever has one of its classes has imported it."""
    return sys.modules["pydantic"].TypeAdapter(annotation)


def _msgspec_schema(annotation: Any) -> Schema:
    schema = msgspec.json.schema(annotation)
    _tighten(schema, schema, inspect.type_info(annotation), set())
    return schema


def _msgspec_parse(annotation: Any, text: str) -> Any:
    try:
        return msgspec.json.decode(text, type=annotation)
    except msgspec.DecodeError as error:  # which older releases do not make a ValueError
        raise ValueError(error) from None


def _has_pydantic(annotation: Any) -> bool:
    is_own = hasattr(annotation, "__pydantic_validator__")
    return is_own or any(map(_has_pydantic, get_args(annotation)))


def _closed(schema: Schema) -> Schema:
    if schema.get("format") in ("time", "date-time"):
        return {"pattern": _NO_LEAP_SECOND} | schema
    if schema.get("type") != "object" or "properties" not in schema:
        return schema
    extras = schema.get("additionalProperties", False)
    return schema | {"required": list(schema["properties"]), "additionalProperties": extras}


def _tighten(root: Schema, part: Any, kind: Any, seen: set[tuple[int, int]]) -> None:
    """Bars the strings that msgspec's schema allows and its decoder does not.

    A union has at most one type of each JSON type, but for classes, which have their titles.
    """
    if not (part := resolved(root, part)) or (visit := (id(part), id(kind))) in seen:
        return
    seen.add(visit)
    inner: list[tuple[Any, Any]] = [(branch, kind) for branch in part.get("anyOf", ())]
    match kind, part:
        case inspect.Metadata(), _:
            inner = [(part, kind.type)]
        case inspect.UnionType(), _:
            inner = [(part, member) for member in kind.types]
        case _, {"type": "string"} if getattr(kind, "tz", None) is not False:
            part |= _TEXTS.get(type(kind), {})
        case inspect.CollectionType(), {"items": items}:
            inner = [(items, kind.item_type)]
        case inspect.TupleType(), {"prefixItems": items}:
            inner = [*zip(items, kind.item_types, strict=True)]
        case inspect.DictType(), {"type": "object"}:
            if isinstance(kind.key_type, inspect.IntType):
                part["propertyNames"] = {"pattern": _INTEGER}
            inner = [(part.get("additionalProperties"), kind.value_type)]
        case _, {"title": title, "properties": fields} if title == _name_of(kind):
            inner = [(fields.get(field.encode_name), field.type) for field in kind.fields]
    for its_part, its_kind in inner:
        _tighten(root, its_part, its_kind, seen)


def _name_of(kind: Any) -> str | None:
    return getattr(kind.cls, "__name__", None) if hasattr(kind, "fields") else None
