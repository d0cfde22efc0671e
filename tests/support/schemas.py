"""Twenty JSON schemas that use most of the language."""

TEXT, WHOLE = (
    {"type": "string", "maxLength": 12},
    {"type": "integer", "minimum": -50, "maximum": 999},
)


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = [
    {"type": "object"},
    {"type": "string"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 500},
    {"enum": ["red", 3, None, [1], {"a": "é\n"}]},
    {"type": ["boolean", "null"]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    record(name=TEXT, age=WHOLE),
    record(["b", "c"], a=WHOLE, b=TEXT, c={"type": "boolean"}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(**{'a "b"': {"const": "\\"}, "ü": WHOLE}),
    record(inner=record(inner=record(value=WHOLE))),
    array(WHOLE, 2, 4),
    array(record(id=WHOLE, tags=array({"enum": ["x", "y"]})), 1, 2),
    {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False, "minItems": 2},
    {"anyOf": [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}), TEXT]},
    {"allOf": [WHOLE, {"minimum": 900}]},
    {"type": "object", "additionalProperties": WHOLE, "minProperties": 1, "maxProperties": 2},
    {
        "$defs": {"node": record(value=WHOLE, next=array({"$ref": "#/$defs/node"}, 0, 1))},
        "$ref": "#/$defs/node",
    },
]
