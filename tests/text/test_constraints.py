"""Whatever a constraint lets a model write, and then end, is right by an independent judge."""

import json
import random
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from ipaddress import IPv4Address
from itertools import combinations, product
from typing import Literal
from uuid import UUID

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from tokenizers import normalizers

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.text import formats
from jaxinfer.text.constraints import Answer, Constraint
from jaxinfer.text.grammars import Grammars
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools.definitions import read_tools
from tests.support.schemas import SCHEMAS, array, record
from tests.support.tiny import byte_tokenizer
from tests.text.test_tools import EOS, accepts, calls_of, each_style, grammars, parse

AWKWARD = ["", "x</s>", "a<br>b", "<|im_start|>", "e\u0301", " a", '"\\\n\x7f', "🦉", "a"]
BIG = 2**53 + 1


@cache
def vocabulary():
    inner = byte_tokenizer()
    inner.normalizer = normalizers.NFC()
    inner.add_special_tokens(["</s>", "<|im_start|>"])
    inner.add_tokens(["<br>"])
    tokenizer = Tokenizer(inner.to_str())
    return tokenizer, Grammars(tokenizer, inner.get_vocab_size(), [EOS])


def matcher_for(**constraint):
    options = Options().updated(**constraint)
    given = getattr(options, options.constraint)
    answer = Answer(options.constraint, getattr(given, "schema", given))  # a type has one
    return vocabulary()[1].compile(Constraint(answer))


def allows(text, **constraint):
    return accepts(matcher_for(**constraint), vocabulary()[0].encode(text))


def replies(start, count, tokenizer=None, keeps_markers=False):
    """Of models that each favour a few characters, and so run into the bounds. Only whole ones."""
    tokenizer, chance = tokenizer or vocabulary()[0], random.Random(0)
    for _ in range(count):
        weights = np.ones(32 * len(start.mask()))
        weights[[*tokenizer.encode('"]},'), EOS]] = 40
        weights[tokenizer.encode(chance.choice(["0.", "9.", "-0.", "a\\u0", "29-0", "1"]))] = 300
        matcher, ids = start.copy(), []
        while len(ids) < 120 and EOS not in ids:
            allowed = np.flatnonzero(
                np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
            )
            ids += chance.choices(allowed.tolist(), weights[allowed].tolist())
            matcher.accept(ids[-1])
        if EOS in ids:
            yield tokenizer.decode(ids[:-1], skip_special_tokens=not keeps_markers)


def multiple_of(_, step, value, __):
    """In decimals, as the standard has it. jsonschema's floats find 0.3 no multiple of 0.1."""
    if (
        type(value) in (int, float)
        and abs(value) < 1e14
        and Decimal(str(value)) % Decimal(str(step))
    ):
        yield jsonschema.ValidationError(f"{value} is no multiple of {step}")


Judge = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"multipleOf": multiple_of})


def check(text, schema):
    Judge(schema, format_checker=jsonschema.FormatChecker(["date"])).validate(json.loads(text))


bounds = st.sampled_from(
    [0, 1, -1, 0.5, -0.5, 0.05, 1.25, 10, 99.9, 1e-7, BIG, -BIG, 1e300, -1e300]
)
values = st.sampled_from(
    [*AWKWARD, 0, 1.5, -3, BIG, -BIG, 2**64, 1e20, None, True, [BIG], {"a": 1}]
)
names, sizes = st.sampled_from([a.strip("\x7f") for a in AWKWARD]), st.integers(0, 3)


def having(kind, **keywords):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=keywords)


limits = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bounds)
numbers = st.one_of(
    having(kind, **limits, multipleOf=st.sampled_from([1, 3, 0.5, 0.1, 0.25]))
    for kind in ("number", "integer")
)
leaves = st.one_of(
    numbers,
    having("string", minLength=sizes, maxLength=sizes, pattern=st.sampled_from(["^a+$", "b|^c"])),
    st.just({"type": "string", "format": "date"}),
    st.fixed_dictionaries({"const": values}),
    st.fixed_dictionaries({"enum": st.lists(values, min_size=1, max_size=3)}),
)


def around(inner):
    several = st.lists(inner, min_size=1, max_size=2)
    return st.one_of(
        having(
            "array",
            items=inner,
            uniqueItems=st.booleans(),
            prefixItems=several,
            minItems=sizes,
            maxItems=sizes,
        ),
        having(
            "object",
            properties=st.dictionaries(names, inner, max_size=2),
            required=st.lists(names, max_size=2, unique=True),
            additionalProperties=inner | st.booleans(),
            patternProperties=st.fixed_dictionaries({"^a": inner}),
            propertyNames=st.sampled_from([{"maxLength": 1}, {"enum": ["a", ""]}]),
            minProperties=sizes,
            maxProperties=sizes,
        ),
        *(st.fixed_dictionaries({key: several}) for key in ("anyOf", "allOf", "oneOf")),
    )


@settings(max_examples=200)
@given(st.recursive(leaves, around, max_leaves=4))
def test_a_reply_that_ends_validates(schema):
    try:
        start = matcher_for(json_schema=schema)
    except RequestError:
        return
    for text in replies(start, 6):
        check(text, schema)


Colour = Enum("Colour", {"RED": "red", "ROSE": "rose"})
SETS = [set[int], set[bool], set[Colour], list[frozenset[Literal[1, 10]]]]


@pytest.mark.parametrize(
    "schema",
    [
        *SCHEMAS,
        {"type": "number", "exclusiveMinimum": 0},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5},
        {"type": "number", "exclusiveMinimum": -0.5, "exclusiveMaximum": 0},
        {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
        {"type": "integer", "minimum": BIG, "maximum": BIG + 2},
        *({"const": value} for value in [*AWKWARD, BIG, 1e20]),
        record(["b"], a=array({"type": "integer", "enum": [BIG, 2**64, "x"]}, 1), b={"const": 1}),
        record(a={"anyOf": [{"not": {}}, {"const": 1}]}, b={"$ref": "#/properties/a/anyOf/1"}),
        {"type": "string", "format": "password", "maxLength": 3},
        {"type": "string", "format": "path", "maxLength": 3},
        *(TypeAdapter(kind).json_schema() | {"maxItems": 3} for kind in SETS),
        array({"enum": ["a", "aa", "b"]}, 3) | {"uniqueItems": True, "minItems": 3},
        array(record(a={"type": "boolean"})) | {"uniqueItems": True},
        array({"type": "string", "pattern": "^[ab]$"}) | {"uniqueItems": True},
        *(
            {"type": "object", "propertyNames": names, "additionalProperties": {"const": 1}}
            for names in ({"enum": ["a", "b"]}, {"pattern": "^a+$"}, {"maxLength": 1})
        ),
        TypeAdapter(dict[Colour, bool]).json_schema(),
        {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]},
        {"oneOf": [record(["tag"], tag={"const": n}) for n in (1, 2)]},
        record(["a", "b"], a={"const": 1}, b={"const": 2})
        | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"type": "array", "uniqueItems": False, "maxItems": 1, "items": {"type": "null"}},
        {"type": "array", "prefixItems": [{"const": 1}], "additionalItems": {}, "maxItems": 1},
    ],
)
def test_these_schemas_are_served(schema):
    texts = list(replies(matcher_for(json_schema=schema), 8))
    assert texts
    for text in texts:
        check(text, schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMaximum": 1}, "0.999", "0.99999999999999999999"),
        ({"maximum": 1.25}, "1.2", "1.26"),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"minProperties": 2}, '{"a": {"a": "a", "b": ["a"]}, "b": 1}', '{"a": [], "a": 1}'),
        ({"uniqueItems": True}, '[1, 10, [2, 2], "1"]', "[1, 10, 1.0]"),
        (
            {"properties": {"a": {"uniqueItems": True}}},
            '{"a": ["x", "xx"], "b": [1, 1]}',
            '{"a": ["x", "x"]}',
        ),
        ({"propertyNames": {"pattern": "^a"}}, '{"ab": 1}', '{"b": 1}'),
        ({"format": "date"}, '"2000-02-29"', '"2100-02-29"'),
        ({"properties": {"a": {"type": "null"}}}, '{"b": 2}', r'{"\u0061": 2}'),
    ],
)
def test_the_edges_of_a_schema(schema, good, bad):
    assert (allows(good, json_schema=schema), allows(bad, json_schema=schema)) == (True, False)


def test_a_range_has_just_its_numbers():
    edges = [-10, -1.25, -0.5, 0, 0.05, 1, 1.25, 99.9]
    texts = {str(n) for edge in edges for n in (edge, int(edge), round(edge, 1), edge + 0.015625)}
    for pair in combinations(edges, 2):
        for keys in product(["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]):
            schema = {"type": "number"} | dict(zip(keys, pair, strict=True))
            start, ids = matcher_for(json_schema=schema), vocabulary()[0].encode
            allowed = {text for text in texts if accepts(start.copy(), ids(text))}
            assert allowed == {t for t in texts if Judge(schema).is_valid(float(t))}, schema


ANNOTATIONS = {"$comment", "$defs", "$id", "$schema", "$anchor", "$dynamicAnchor", "$vocabulary"}
ANNOTATIONS |= {"title", "description", "default", "examples", "deprecated", "readOnly"}
ANNOTATIONS |= {"writeOnly", "contentEncoding", "contentMediaType", "contentSchema"}
BREACHES = {  # of each other keyword: a value for it, and a text that is then invalid
    "type": ("null", "1"),
    "const": (1, "2"),
    "enum": ([1], "2"),
    "multipleOf": (2, "1"),
    "minimum": (2, "1"),
    "maximum": (0, "1"),
    "exclusiveMinimum": (1, "1"),
    "exclusiveMaximum": (1, "1"),
    "minLength": (1, '""'),
    "maxLength": (0, '"a"'),
    "pattern": ("b", '"a"'),
    "format": ("date", '"a"'),
    "minItems": (1, "[]"),
    "maxItems": (0, "[1]"),
    "uniqueItems": (True, "[1, 1]"),
    "prefixItems": ([False], "[1]"),
    "minProperties": (2, '{"a": 1, "a": 1}'),
    "maxProperties": (0, '{"a": 1}'),
    "required": (["a"], "{}"),
    "dependentRequired": ({"a": ["b"]}, '{"a": 1}'),
    "not": ({}, "1"),
    "$ref": ("#/$defs/null", "1"),
    "$dynamicRef": ("#/$defs/null", "1"),
    "if": ({}, "1"),
    "then": (False, "1"),
    "else": (False, "1"),
    "minContains": (2, "[1]"),
    "maxContains": (0, "[1]"),
    **dict.fromkeys(["items", "contains", "unevaluatedItems"], (False, "[1]")),
    **dict.fromkeys(["allOf", "anyOf", "oneOf"], ([{"type": "null"}], "1")),
    **dict.fromkeys(
        ["properties", "patternProperties", "dependentSchemas"], ({"a": False}, '{"a": 1}')
    ),
    **dict.fromkeys(
        ["additionalProperties", "propertyNames", "unevaluatedProperties"], (False, '{"a": 1}')
    ),
}
BESIDE = {"if": {"then": False}, "then": {"if": True}, "else": {"if": False}}
BESIDE |= {"minContains": {"contains": {}}, "maxContains": {"contains": {}}}


def test_every_keyword_acts_or_is_harmless_or_is_refused_by_name():
    from jsonschema_specifications import REGISTRY

    parts = [REGISTRY.contents(uri) for uri in REGISTRY if "2020-12/meta/" in uri]
    assert {key for part in parts for key in part["properties"]} == ANNOTATIONS | set(BREACHES)
    for keyword, (value, text) in BREACHES.items():
        schema = {keyword: value, "$defs": {"null": {"type": "null"}}} | BESIDE.get(keyword, {})
        with pytest.raises(jsonschema.ValidationError):
            check(text, schema)
        try:
            outcome = allows(text, json_schema=schema)
        except RequestError as error:
            outcome = str(error)
        assert outcome is False or keyword in str(outcome), keyword
    for keyword in ANNOTATIONS - {"$schema"}:
        assert allows("1", json_schema={keyword: {} if keyword == "$defs" else "a"}), keyword


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    model_config = ConfigDict(extra="allow")
    kind: Literal["dog"] = "dog"


class Label(BaseModel):
    label: Literal["a", "b"] = "a"
    pet: Cat | Dog = Field(Cat(), discriminator="kind")


def test_a_class_gives_its_own_fields_and_no_others():
    good = [
        json.dumps({"label": "b", "pet": p}) for p in ({"kind": "cat"}, {"kind": "dog", "n": 1})
    ]
    bad = ["{}", '{"x": 1}', '{"label": "b"}', good[1].replace("dog", "cat")]
    assert [text for text in good + bad if allows(text, json_schema=Label)] == good


def test_overlapping_branches_are_kept_apart_or_refused_by_name():
    schema = Label.model_json_schema()
    texts = [json.dumps({"pet": p}) for p in ({"kind": "cat"}, {"kind": "dog"}, {})]
    assert [allows(text, json_schema=schema) for text in texts] == [True, True, False]
    with pytest.raises(RequestError, match="of a oneOf overlap"):
        matcher_for(json_schema={"oneOf": [{"type": "integer"}, {"type": "number"}]})


@pytest.mark.parametrize("name", formats.PATTERNS)
@given(data=st.data())
def test_a_formats_pattern_is_within_that_format(name, data):
    text = data.draw(st.from_regex(formats.PATTERNS[name], fullmatch=True))
    readers = {"date": date, "time": time, "date-time": datetime, "duration": timedelta}
    readers |= {"ipv4": IPv4Address, "uuid": UUID}
    if name in readers and (name != "duration" or not re.search(r"\d{6}", text)):
        TypeAdapter(readers[name]).validate_python(text)
    assert allows(json.dumps(text), json_schema={"type": "string", "format": name})


@each_style
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "(?P=a)\\Z["},
        {"type": "strange"},
        {"$ref": "https://example.com/a"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "items": 3, "minItems": -1},
    ],
)
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(style, odd):
    tokenizer, made = grammars(style, True)
    tools = read_tools([{"name": "f", "parameters": record(a=odd, b={"const": 7})}])
    texts = replies(made.compile(calls_of(style, tools, True)), 9, tokenizer, keeps_markers=True)
    assert all(json.loads(parse(style, [text])[1][0][1])["b"] == 7 for text in texts)


@each_style
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (record(a={"type": "string", "format": "date"}), None),
        (record(a={"type": "string", "enum": ["a", "bb"], "minLength": 2}), "minLength"),
        (record([], a={"const": 1}) | {"minProperties": 1}, "minProperties"),
        (record(a={"type": "array", "prefixItems": [{"const": 1}], "maxItems": 1}), "prefixItems"),
        (record(a={"oneOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}), "oneOf"),
    ],
)
def test_a_strict_tool_is_enforced_in_full_or_refused_by_name(style, schema, keyword):
    tokenizer, made = grammars(style, True)
    tools = read_tools([{"name": "f", "parameters": schema, "strict": True}])
    try:
        start = made.compile(calls_of(style, tools, only_one=True))
    except RequestError as error:
        assert str(error).endswith(f"cannot enforce its {keyword}")
        return
    texts = list(replies(start, 8, tokenizer, keeps_markers=True))
    assert texts
    for text in texts:
        check(parse(style, [text])[1][0][1], schema)


class Share(float, Enum):
    THIRD = 1 / 3


class Portion(BaseModel):
    cat: Cat
    share: Share = Share.THIRD


def test_a_long_constant_may_be_among_the_definitions():
    (text,) = replies(matcher_for(json_schema=Portion), 1)
    assert Portion.model_validate_json(text) == Portion(cat=Cat())


@each_style
def test_zods_tools_are_served(style):
    tokenizer, made = grammars(style, True)

    def start(schema, strict):
        tools = read_tools([{"name": "f", "parameters": schema, "strict": strict}])
        return made.compile(calls_of(style, tools, only_one=True))

    email = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}
    assert start(record(a=email), strict=False).mask().any()
    optional = record(a={"anyOf": [{"not": {}}, {"type": "string", "enum": ["x"]}]})
    texts = list(replies(start(optional, strict=True), 6, tokenizer, keeps_markers=True))
    assert texts
    for text in texts:
        ((_, arguments),) = parse(style, [text])[1]
        check(arguments, optional)


@pytest.mark.parametrize("text", AWKWARD)
def test_a_choice_is_spelt_exactly(text):
    assert list(replies(matcher_for(choice=[text]), 1)) == [text]


@each_style
def test_a_strict_tools_calls_validate_or_it_is_refused(style):
    tokenizer, made = grammars(style, True)

    def start(schema, strict=True):
        tools = read_tools([{"name": "f", "parameters": schema, "strict": strict}])
        return made.compile(calls_of(style, tools, only_one=True))

    odd = record(a={"type": "array", "uniqueItems": True})
    assert start(odd, strict=False).mask().any()
    with pytest.raises(RequestError, match=r"strict tool f: .*uniqueItems"):
        start(odd)
    schema = record(
        a={"anyOf": [{"type": "string", "enum": ["x", "y"]}, {"type": "null"}]},
        b={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        c={"const": BIG},
    )
    for text in replies(start(schema), 4, tokenizer, keeps_markers=True):
        ((_, arguments),) = parse(style, [text])[1]
        check(arguments, schema)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "x" ([0-9]+)?', "x[0-9]*"),
        ('root ::= as "a"\nas ::= "a"+', "aa+"),
        ('root ::= start Start\nstart ::= "{" | \nStart ::= "a"{2}?', r"\{?(aa)?"),
        (r'root ::= "\u00e9" [\x30-\x39&&\-\]]{ 1, 2 } "\[" # "', r"é[0-9&\-\]]{1,2}\["),
        ('root ::= [^a] . | "a" (\n"x" |\n)', r"(?s:[^a].)|ax?"),
        ('root ::= "a" root "1" | "x"', "x|ax1|aax11|a{3,}x1{3,}"),
        ('root ::= "(" root | word "1"\nword ::= "a"? "x" [0-9]*', "a?x[0-9]*1"),
        ("root ::= <br> !<br>?", "(?s)<br>.*"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(grammar, pattern):
    texts = [
        "",
        "x",
        "x1",
        "x12",
        "a",
        "aa",
        "aaa",
        "{aa",
        "é&[",
        "é]-[",
        "b\n",
        "ax",
        "ax1",
        "<br>",
    ]
    for text in texts:
        assert allows(text, grammar=grammar) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize("text", ["[^<]+", '[a-z ]+ "."?'])
def test_a_recursive_grammar_may_repeat_a_run_of_text(text):
    grammar = f'root ::= "<a>" (text | root)* "</a>"\ntext ::= {text}'
    assert allows(f"<a>{'some words ' * 300}<a>more</a></a>", grammar=grammar)


@pytest.mark.parametrize(
    "grammar", ["a ::= b", 'root ::= ("a"', 'root ::= "a")', "root ::= *", r'root ::= "\q"', '"a"']
)
def test_broken_gbnf_is_refused(grammar):
    with pytest.raises(RequestError, match="not valid GBNF"):
        matcher_for(grammar=grammar)
