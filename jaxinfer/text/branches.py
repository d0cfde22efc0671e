"""A `oneOf` whose branches overlap, as an `anyOf` of the part of each that no other takes."""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from jaxinfer.config.json_schema import Schema, parts_of, resolved, rewritten
from jaxinfer.errors import RequestError
from jaxinfer.text.schemas import TYPES, conjoined, constants, restated

_REFUSAL = "oneOf constraints are not supported"  # llguidance's, unless they are plainly disjoint


def overlaps(schema: Schema) -> bool:
    has_branches = any("oneOf" in part for part in parts_of(schema))
    return has_branches and _REFUSAL in _fault(restated(schema, is_strict=True))


def exclusive(schema: Schema) -> Schema:
    if not overlaps(schema):
        return schema
    return rewritten(schema, lambda part: _Branches(schema, part).apart())


def _fault(schema: Schema) -> str:
    return LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def _relaxed(part: Schema) -> Schema:
    rest = {key: value for key, value in part.items() if key != "oneOf"}
    return conjoined(rest, {"anyOf": part["oneOf"]}) if "oneOf" in part else part


class _Branches:
    def __init__(self, root: Schema, part: Schema) -> None:
        self._root, self._part = root, part
        self._beside = {key: value for key, value in part.items() if key != "oneOf"}

    def apart(self) -> Schema:
        if not isinstance(ways := self._part.get("oneOf"), list):
            return self._part
        own = [self._own(way, ways[:at] + ways[at + 1 :]) for at, way in enumerate(ways)]
        return conjoined(self._beside, {"anyOf": own})

    def _own(self, way: Any, others: list[Any]) -> Any:
        for other in others:
            narrower = self._narrowings(way, resolved(self._root, other))
            way = next((its for its in narrower if self._excludes(its, other)), None)
            if way is None:
                raise RequestError(
                    "the branches of a oneOf overlap in a way that cannot be enforced"
                )
        return way

    def _narrowings(self, way: Any, other: Schema) -> Iterator[Any]:
        """Ever less of `way`."""
        yield way
        if _is_constant(own := resolved(self._root, way)) and _is_constant(other):
            rest = [value for value in constants(own) if value not in constants(other)]
            yield own | {"enum": rest} if rest else False

        listed, needed = self._properties(way)
        theirs = [name for name in other.get("required", ()) if name not in needed]
        tags = [name for name, its in listed.items() if _is_constant(resolved(self._root, its))]
        missing = (
            {"properties": {name: False}} for name in sorted(theirs, key=listed.__contains__)
        )
        tagged: list[dict[str, Any]] = [{"required": [name]} for name in tags]
        for more in [*tagged, *missing, {"required": [*listed]}]:
            if listed or needed:
                yield {"allOf": [*(_conjuncts(way) or [way]), {"type": "object"} | more]}
        if needed > set(other.get("required", needed)):  # all that it takes, the other does too
            yield False

    def _excludes(self, way: Any, other: Any) -> bool:
        (mine, needed), (theirs, wanted) = map(self._properties, (way, other))
        tags = [(mine.get(name), theirs.get(name)) for name in needed | wanted]
        is_object = any(its.get("type") == "object" for its in self._parts(way))
        if any(self._differ(*pair) for pair in [(way, other), *tags * is_object]):
            return True
        kind = {"type": self._beside.get("type", TYPES)}
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        pair = [kind | {"allOf": [rewritten(its, _relaxed)]} for its in (way, other)]
        probe = {"oneOf": pair} | rewritten(shared, _relaxed)
        return way is False or not _fault(restated(probe, is_strict=True))

    def _differ(self, *schemas: Any) -> bool:
        """As constants. llguidance sees that only of strings."""
        one, other = (resolved(self._root, its) for its in schemas)
        are_constant = _is_constant(one) and _is_constant(other)
        return are_constant and not any(value in constants(other) for value in constants(one))

    def _parts(self, way: Any) -> list[Schema]:
        return [resolved(self._root, its) for its in (self._beside, way, *_conjuncts(way))]

    def _properties(self, way: Any) -> tuple[Schema, set[str]]:
        """Those that are listed, and those that are required."""
        parts = self._parts(way)
        listed = {name: its for part in parts for name, its in part.get("properties", {}).items()}
        return listed, {name for part in parts for name in part.get("required", ())}


def _conjuncts(way: Any) -> list[Any]:
    return way["allOf"] if isinstance(way, dict) and way.keys() == {"allOf"} else []


def _is_constant(schema: Schema) -> bool:
    return "const" in schema or "enum" in schema
