"""A JSON schema, restated so that whatever llguidance lets through is valid by the original.

llguidance enforces a keyword or refuses it by name, but it holds numbers as doubles, has faults at
the ends of ranges, and refuses some values that ask for nothing.
"""

import json
import math
import re
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from jaxinfer.config.json_schema import Schema, parts_of, resolved, rewritten
from jaxinfer.config.nesting import check_nesting
from jaxinfer.errors import RequestError
from jaxinfer.text import formats

TYPES = ["string", "number", "boolean", "null", "array", "object"]
TYPES_OF = {bool: ["boolean"], int: ["integer", "number"], float: ["number"], str: ["string"]}
TYPES_OF |= {list: ["array"], tuple: ["array"], dict: ["object"], type(None): ["null"]}
ANNOTATIONS = {"$schema", "$comment", "title", "description", "default", "examples"}

_WIDEST = 9 * 10**18  # its integers have 64 bits
_DIGITS = Context(15, ROUND_CEILING)  # of a fraction, as it misreads the last of more
_NEAREST_ZERO = 1e-30
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_IRREGULAR = re.compile(r"(?<!\\)(\(\?<?[=!]|\\[1-9])")  # a lookaround or a backreference
_MOST_INLINED, _MOST_INDIRECTIONS = 2**20, 8  # the first is in characters
_UNDEFINED: Schema = {"not": {}}  # a branch that zod writes, and no value takes
_NEUTRAL: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedItems": [True, {}],
    "unevaluatedProperties": [True, {}],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}


def restated(schema: Schema, *, is_strict: bool) -> Schema:
    """Unless it `is_strict`, nothing is refused."""

    def restate(part: Schema) -> Schema:
        part = {key: value for key, value in part.items() if not _is_idle(key, part)}
        part = _with_names_listed(part, schema)
        part = _with_real_days(_with_bound(_with_bound(part, "minimum", 1), "maximum", -1))
        if isinstance(ways := part.get("anyOf"), list):  # in their places, which a $ref may count
            part |= {"anyOf": [False if way == _UNDEFINED else way for way in ways]}
        if is_strict:
            return _with_plain_branches(_checked(part))
        return {key: value for key, value in part.items() if key != "pattern" or is_regular(value)}

    return rewritten(schema, restate)


def possible(ways: list[Any]) -> list[Any]:
    return [way for way in ways if way != _UNDEFINED] or ways


def is_regular(pattern: Any) -> bool:
    return isinstance(pattern, str) and not _IRREGULAR.search(pattern)


def inlined(schema: Schema) -> Schema:
    """With each of its `$defs` where it is used, unless they recur or would grow too large."""
    if not isinstance(defs := schema.get("$defs"), dict):
        return schema
    targets = {f"#/$defs/{name}": part for name, part in defs.items() if isinstance(part, dict)}
    largest = max((len(json.dumps(part)) for part in targets.values()), default=0)

    def inline(part: Schema) -> Schema:
        is_bare = part.keys() - ANNOTATIONS == {"$ref"}
        return targets.get(str(part["$ref"]), part) if is_bare else part

    body = {key: value for key, value in schema.items() if key != "$defs"}
    for _ in range(_MOST_INDIRECTIONS):
        if not (count := json.dumps(body).count('"$ref"')):
            return body
        if count * largest > _MOST_INLINED:
            break
        check_nesting(body := rewritten(body, inline), "a schema with its $defs in place")
    return schema


def has_inexact_constant(schema: Schema) -> bool:
    """Whether a `const` or an `enum` holds what llguidance would not write just so."""
    values = [part.get(keyword) for part in parts_of(schema) for keyword in ("const", "enum")]
    return _is_inexact(values) or has_controls(values)


def counts_keys(schema: Schema) -> bool:
    """Whether a key that comes twice could seem to meet a `minProperties`."""
    return any(
        type(least := part.get("minProperties")) is int
        and least > 1
        and (part.get("additionalProperties") is not False or "patternProperties" in part)
        for part in parts_of(schema)
    )


def has_controls(value: Any) -> bool:
    """Whether it holds a character that JSON can only write with \\u."""
    if isinstance(value, dict | list | tuple):
        return any(map(has_controls, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_CONTROL.search(value))


def constants(schema: Schema) -> list[Any]:
    """Those of its `const` or `enum` that have its `type`."""
    given = [schema["const"]] if "const" in schema else schema["enum"]
    kinds = kind if isinstance(kind := schema.get("type", TYPES), list) else [kind]
    values = given if isinstance(given, list) else []
    return [v for v in values if any(name in kinds for name in TYPES_OF[type(v)])]


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    if type(value) is float and _DIGITS.plus(exact := Decimal(str(value))) != exact:
        return True
    return type(value) in (int, float) and abs(value) > 2**53


def _is_idle(keyword: str, schema: Schema) -> bool:
    if keyword == "format":
        return schema[keyword] not in [*formats.STANDARD]
    if keyword in ("$dynamicAnchor", "$recursiveAnchor"):  # what would refer to them is refused
        return True
    if keyword == "additionalItems":
        return not isinstance(schema.get("items"), list)
    return (
        schema[keyword] in _NEUTRAL.get(keyword, ()) or _NEEDS.get(keyword, keyword) not in schema
    )


def _with_bound(schema: Schema, name: str, inward: int) -> Schema:
    """One inclusive bound, which still holds once the reply's number is read as a double."""
    exclusive = f"exclusive{name.title()}"
    given = [(schema.get(name), schema.get(exclusive) is True), (schema.get(exclusive), True)]
    bounds = [
        _least(inward * bound, is_excluded)
        for bound, is_excluded in given
        if isinstance(bound, int | float) and not isinstance(bound, bool)
    ]
    if not bounds:
        return schema
    rest = {key: value for key, value in schema.items() if key != exclusive}
    bound = inward * max(bounds)
    if inward * bound >= 0 or bound == int(bound) or schema.get("type") == "integer":
        return rest | {name: bound}
    # Under 1.25, llguidance would lack 1 and 1.2, the numbers with which the bound begins.
    digits = format(Decimal(str(bound)), "f")
    starts = [float(digits[:end]) or 0 for end in range(digits.index("."), len(digits))]
    rest.pop(name, None)
    return conjoined(rest, {"anyOf": [{name: bound}, {"enum": list(dict.fromkeys(starts))}]})


def conjoined(schema: Schema, more: Schema) -> Schema:
    others = schema.get("allOf", [])
    return schema | {"allOf": [*others, more] if isinstance(others, list) else others}


def _least(bound: float, is_excluded: bool) -> float:
    if abs(bound) >= 10**14:
        whole = math.floor(bound) + 1 if is_excluded else math.ceil(bound)
        whole = max(-_WIDEST, min(whole, _WIDEST))
        return int(near if (near := float(whole)) >= whole else math.nextafter(near, math.inf))
    exact = Decimal(str(bound))
    if not is_excluded:
        return float(_DIGITS.plus(exact)) or 0
    return float(_DIGITS.next_plus(exact)) if bound else _NEAREST_ZERO


def _with_real_days(schema: Schema) -> Schema:
    """llguidance's calendar has a year 0, and a 29 February in every year."""
    is_dated = schema.get("format") in ("date", "date-time")
    return conjoined(schema, {"pattern": f"^{formats.DATE}"}) if is_dated else schema


def _with_names_listed(schema: Schema, root: Schema) -> Schema:
    """`propertyNames` as the only properties that there may be. It stays if it has no such form."""
    if "propertyNames" not in schema:
        return schema
    given = schema["propertyNames"]
    names = resolved(root, given) | (given if isinstance(given, dict) else {"enum": []})
    said = {
        key: value
        for key, value in names.items()
        if key not in {*ANNOTATIONS, "$ref"} and (key, value) != ("type", "string")
    }
    match said:
        case {"enum": list()} | {"const": _} if len(said) == 1:
            listed = [name for name in constants(said) if isinstance(name, str)]
            allowed = {"properties": dict.fromkeys(listed, True)}
        case {"pattern": pattern} if len(said) == 1 and is_regular(pattern):
            allowed = {"patternProperties": {pattern: True}}
        case {"format": str(name)} if len(said) == 1 and name in formats.PATTERNS:
            allowed = {"patternProperties": {f"^{formats.PATTERNS[name]}$": True}}
        case _ if said and said.keys() <= {"minLength", "maxLength"}:
            sized = f"^(?s:.){{{said.get('minLength', 0)},{said.get('maxLength', '')}}}$"
            allowed = {"patternProperties": {sized: True}}
        case _:
            return schema
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    return conjoined(rest, allowed | {"additionalProperties": False})


def _with_plain_branches(schema: Schema) -> Schema:
    """To see that `oneOf`'s branches are disjoint, it follows only a `$ref` that has siblings."""
    match schema:
        case {"oneOf": [_, _, *_] as ways}:
            typed = [
                {"type": TYPES} | w if isinstance(w, dict) and "$ref" in w else w for w in ways
            ]
            return schema | {"oneOf": typed}
    return schema


def _checked(schema: Schema) -> Schema:
    for name, sign in [("minimum", 1), ("maximum", -1)]:
        if type(bound := schema.get(name)) is int and sign * bound >= _WIDEST:
            raise RequestError(f"a schema's {name} leaves no number that fits in 64 bits")
    return schema
