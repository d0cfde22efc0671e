"""Each family's calls, as its own chat template writes them."""

import json
import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from jaxinfer.results import ToolCall
from jaxinfer.text.constraints import Calls, Constraint
from jaxinfer.text.grammars import Grammars
from jaxinfer.text.output import OutputParser
from jaxinfer.text.reasoning import KNOWN_TAGS, ReasoningSplitter
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer
from jaxinfer.text.tools.definitions import read_tools
from jaxinfer.text.tools.parser import ToolParser
from jaxinfer.text.tools.styles import by_key, in_json
from tests.support.tiny import EOS, byte_tokenizer
from tests.text.test_chat import chat_format, ours, source

PROPERTIES = {
    "digits": {"type": "string", "maxLength": 6, "pattern": "^[0-9]+$"},
    "text": {"type": "string", "maxLength": 24},
    "flag": {"type": "boolean"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "kind": {"$ref": "#/$defs/kind"},
    "list": {"type": "array", "items": {"enum": ["]", 1]}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["flag"],
    "$defs": {"kind": {"enum": ["1", "b"]}},
}
TOOLS = read_tools(
    [{"name": "f", "parameters": SCHEMA}, {"name": "g", "parameters": {"properties": {}}}]
)
ARGUMENTS = {
    "digits": "42",
    "text": '{"k":1}\n é<\\',
    "flag": True,
    "count": 7,
    "kind": "1",
    "list": ["]", 1],
}
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": in_json.TaggedJson,
    "Qwen-Qwen3-0.6B": in_json.TaggedJson,
    "Qwen3-Coder": by_key.QwenXml,
    "Qwen3.5-4B": by_key.QwenXml,
    "GLM-4.6": by_key.Glm,
    "GLM-4.7-Flash": by_key.Glm,
    "meta-llama-Llama-3.2-3B-Instruct": in_json.Llama,
    "Mistral-Small-3.2-24B-Instruct-2506": in_json.Mistral,
    "mistralai-Ministral-3-14B-Reasoning-2512": in_json.Mistral,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": in_json.DeepSeek,
    "google-gemma-4-31B-it": by_key.Gemma,
    "LFM2-8B-A1B": by_key.Pythonic,
    "LFM2.5-Instruct": by_key.Pythonic,
    "more/HuggingFaceTB-SmolLM3-3B": in_json.JsonList,
    "llama.cpp/MiniMax-M2": by_key.MiniMax,
    "llama.cpp/ibm-granite-granite-4.0": in_json.TaggedJson,
    "llama.cpp/ibm-granite-granite-3.3-2B-Instruct": in_json.JsonList,
    "OLMo 3": by_key.Olmo,
    "more/Kimi-K2-Instruct": in_json.Kimi,
    "more/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": by_key.QwenXml,
    "more/NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": in_json.TaggedJson,
    "more/deepseek-ai-DeepSeek-V3.1": in_json.DeepSeek,
    "more/mistralai-Mistral-Nemo-Instruct-2407": in_json.JsonList,
}
STYLES = [
    in_json.TaggedJson(),
    by_key.QwenXml(),
    by_key.Glm("\n"),
    in_json.Llama(),
    in_json.Mistral(has_ids=True),
    in_json.JsonList("[TOOL_CALLS]"),
    in_json.DeepSeek(is_fenced=True),
    in_json.DeepSeek(is_fenced=False),
    by_key.Gemma(),
    by_key.Pythonic(),
    by_key.MiniCpm(),
    in_json.Kimi(),
    in_json.FunctionTag(),
    in_json.Recipients(),
    in_json.JsonList("<tool_call>", "</tool_call>"),
    in_json.Harmony(),
    by_key.MiniMax(),
    by_key.Olmo(),
]
TWICE = "", [("g", "{}")] * 2
each_style = pytest.mark.parametrize("style", STYLES, ids=lambda style: type(style).__name__)


def parse(style, pieces, only_one=False, is_cut=False):
    parser = ToolParser(style, TOOLS, only_one=only_one)
    found = [part for piece in pieces for part in parser.feed(piece)] + parser.feed(
        "", is_last=True, is_cut=is_cut
    )
    calls = {}
    for part in (part for part in found if isinstance(part, ToolCall)):
        calls[part.index] = part.name, calls.get(part.index, ("", ""))[1] + part.arguments
    return "".join(part for part in found if isinstance(part, str)), list(calls.values())


@cache
def marked_grammars(markers):
    inner = byte_tokenizer()
    inner.add_special_tokens(list(markers))
    tokenizer = Tokenizer(inner.to_str())
    return tokenizer, Grammars(tokenizer, inner.get_vocab_size(), [EOS])


def grammars(style, as_tokens):
    return marked_grammars(style.markers * as_tokens)


def calls_of(style, tools, only_one, are_required=True):
    return Constraint(calls=Calls(style, tools, only_one, are_required))


def accepts(matcher, ids):
    for token in [*ids, EOS]:
        if not matcher.mask()[token // 32] >> token % 32 & 1:
            return False
        matcher.accept(token)
    return True


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_template_writes_is_read_back_and_fits_the_grammar(data, name):
    style = chat_format(source(name)).style
    assert type(style) is TEMPLATES[name]
    expected = [("f", ARGUMENTS), ("g", {})][: 2 if style.opener else 1]
    calls = [{"id": "abcdefghi", "function": {"name": n, "arguments": a}} for n, a in expected]
    turns = [{"role": "user", "content": "ASK"}, {"role": "assistant", "tool_calls": calls}]
    text = ours(source(name), turns, [tool.definition for tool in TOOLS]).rpartition("ASK")[2]
    text = text[text.index(style.opener or "{") :]
    for end in (
        "<|im_end|>",
        "<|eot_id|>",
        "</s>",
        "[e~[",
        "<|end_of_text|>",
        "<|assistant|>",
        "<｜end▁of",
        "<|tool_response>",
    ):
        text = text.partition(end)[0]
    for pieces in ([text], text):
        answer, found = parse(style, pieces)
        assert (answer, [(n, json.loads(a)) for n, a in found]) == ("", expected)
    for as_tokens in (False, True):
        tokenizer, made = grammars(style, as_tokens)
        written = text.rstrip().replace("[']', 1]", '["]", 1]')
        written = written if type(style) is by_key.Pythonic else written.replace("True", "true")
        written = tokenizer.encode(re.sub(r', "id": "\w+"', "", written))
        assert accepts(made.compile(calls_of(style, TOOLS, only_one=False)), written)


@each_style
@pytest.mark.parametrize("as_tokens", [False, True])
def test_whatever_the_grammar_allows_is_a_valid_call(style, as_tokens):
    tokenizer, made = grammars(style, as_tokens)
    start, random = made.compile(calls_of(style, TOOLS, only_one=False)), np.random.default_rng(0)
    for _ in range(12):
        matcher, ids = start.copy(), []
        while EOS not in ids:
            allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
            ids.append(int(random.choice(np.flatnonzero(allowed))))
            matcher.accept(ids[-1])
        answer, calls = parse(style, [tokenizer.decode(ids[:-1])])
        assert calls
        assert not answer
        for name, arguments in calls:
            validate(json.loads(arguments), SCHEMA if name == "f" else {"const": {}})


@each_style
def test_unusual_schemas_compile(style):
    odd = {
        "long": {"type": "string", "maxLength": 100_000},
        "set": {"type": "array", "uniqueItems": True},
        "any": {},
    }
    tools = read_tools([{"name": "a", "parameters": {"properties": odd}}, {"name": "b"}])
    assert grammars(style, False)[1].compile(calls_of(style, tools, only_one=True)).mask().any()


def test_gemmas_alternatives_keep_what_is_said_beside_them():
    numbers = {name: {"type": "integer"} for name in ("a", "x:b")}
    ways = [{"required": [name]} for name in numbers]
    either = {"type": "object", "properties": numbers, "anyOf": ways}
    tokenizer, made = grammars(style := by_key.Gemma(), True)
    for schema, form in [(either, "%s"), ({"properties": {"in": either}}, "{in:%s}")]:
        tools = read_tools([{"name": "f", "parameters": schema}])
        for text, is_good in [("{a:1}", True), ("{x:b:2}", True), ("{}", False), ("{a:[]}", False)]:
            ids = tokenizer.encode(f"<|tool_call>call:f{form % text}<tool_call|>")
            assert accepts(made.compile(calls_of(style, tools, only_one=True)), ids) == is_good, (
                text
            )
    said = '<|tool_call>call:f{x:b:2,x:c:<|"|>d:e<|"|>}<tool_call|>'
    assert '{"x:b": 2, "x:c": "d:e"}' in str(parse(style, said))


def test_gemmas_grammar_follows_a_schema_that_refers_to_itself():
    children = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "minItems": 1}
    leaf = {"anyOf": [{"type": "integer"}, {"type": ["string", "null"]}]}
    tree = {"type": "object", "properties": {"of": children, "leaf": leaf}}
    schema = {"properties": {"tree": {"$ref": "#/$defs/tree"}}, "$defs": {"tree": tree}}
    tokenizer, made = grammars(style := by_key.Gemma(), True)
    start = made.compile(
        calls_of(style, read_tools([{"name": "f", "parameters": schema}]), only_one=True)
    )
    good = ['{leaf:1,of:[{of:[{}]},{leaf:<|"|>a"<|"|>}]}', "{leaf:null}"]
    for text in [*good, "{of:[]}", "{leaf:1.5}", "{,of:[{}]}", "{other:1}"]:
        ids = tokenizer.encode(f"<|tool_call>call:f{{tree:{text}}}<tool_call|>")
        assert accepts(start.copy(), ids) == (text in good)


@pytest.mark.parametrize("as_tokens", [False, True])
def test_a_strict_tool_leaves_text_free_and_binds_calls(as_tokens):
    tokenizer, made = grammars(style := in_json.TaggedJson(), as_tokens)
    start = made.compile(calls_of(style, TOOLS, False, are_required=False))
    call = 'Hm <b\n<tool_call>\n{"name": "f", "arguments": {"flag": %s}}\n</tool_call>'
    texts = ["Just <tool text", call % "true", call % "3"]
    assert [accepts(start.copy(), tokenizer.encode(text)) for text in texts] == [True, True, False]


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        (
            0,
            'A \n<tool_call>{"arguments": {"a": "}"}, "name": "f"}</tool_call>\n',
            ("A", [("f", '{"a": "}"}')]),
        ),
        (0, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', ("", [("f", '{"a": 1}')])),
        *(
            (0, f"<tool_call>{form}</tool_call>" % ('{"name": "g"}', '{"name": "g"}'), TWICE)
            for form in ("%s, %s", "%s\n%s", "[\n%s,\n%s\n]", "[%s}, %s,")
        ),
        (0, "<tool_call>[]</tool_call>No.", ("No.", [])),
        (1, "<tool_call><function=g></function><function=g></function></tool_call>", TWICE),
        (3, '[{"name": "g"}, {"name": "g"}]', TWICE),
        (4, '[TOOL_CALLS][{"name": "g"}, {"name": "g"}]', TWICE),
        (8, "<|tool_call>call:g{},call:g{}<tool_call|>", TWICE),
        (
            0,
            """<tool_call>{'name': 'f', 'arguments': {a: True, 'b': (1,), "c": "\\d\n"x" y",}}""",
            ("", [("f", r'{"a": true, "b": [1], "c": "\\d\n\"x\" y"}')]),
        ),
        (
            1,
            "<tool_call><function=f><parameter=text>\na</parameter> b</parameter>\n</parameter>",
            ("", [("f", '{"text": "a</parameter> b</parameter>"}')]),
        ),
        (
            1,
            "<tool_call><function=f><parameter=text>\na\n</function>\n</tool_call>",
            ("", [("f", '{"text": "a"}')]),
        ),
        (
            2,
            "<tool_call>f<arg_key>text</arg_key><arg_value>a </arg_value> b</arg_value>",
            ("", [("f", '{"text": "a </arg_value> b"}')]),
        ),
        (
            8,
            '<|tool_call>call:f{a:<|"|>b<|"|> c<|"|>}<tool_call|>',
            ("", [("f", r'{"a": "b<|\"|> c"}')]),
        ),
        (
            9,
            """<|tool_call_start|>[f(text='it's', a={"b": None}), g()]<|tool_call_end|>Wait.""",
            ("Wait.", [("f", """{"text": "it's", "a": {"b": null}}"""), ("g", "{}")]),
        ),
        (
            10,
            '<function name="f"><param name="text"><![CDATA[a\n<b]]></param></function>',
            ("", [("f", r'{"text": "a\n<b"}')]),
        ),
        (12, '<function=f>{"a": 1}</function>', ("", [("f", '{"a": 1}')])),
        (13, 'all\nSee >>> 1\n>>>f\n{"a": 1}', ("See >>> 1", [("f", '{"a": 1}')])),
        (0, '<tool_call>{"name": "g"}</tool_call> Done.', ("Done.", [("g", "{}")])),
        (0, '<tool_call>{"name": "f", "arguments": {"a": [', ("", [("f", '{"a": []}')])),
        (
            0,
            '<tool_call>{"name":"f","arguments":{"a":[1</tool_call> Ok',
            ("Ok", [("f", '{"a": [1]}')]),
        ),
        (0, '<tool_call>{"name":"g",}</tool_call>', ("", [("g", "{}")])),
        (0, "Use <tool_call> tags, or <tool_ ", ("Use <tool_call> tags, or <tool_ ", [])),
        (
            1,
            "<tool_call><function=f><parameter=flag>False</parameter></function>",
            ("", [("f", '{"flag": false}')]),
        ),
        (
            1,
            "<tool_call><function=f><parameter=count>many</parameter></function>",
            ("", [("f", '{"count": "many"}')]),
        ),
        (3, '{"name": "Ada", "age": 36}', ('{"name": "Ada", "age": 36}', [])),
        (
            3,
            '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}',
            ("", [("g", "{}")]),
        ),
        (5, '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "x"}]', ("", [("g", "{}")])),
        (
            8,
            '<|tool_call>call:f{a: None, <|"|>b<|"|>:{c:[[],-1.5,{}]},d:plain}<tool_call|>',
            ("", [("f", '{"a": null, "b": {"c": [[], -1.5, {}]}, "d": "plain"}')]),
        ),
        (8, "<|tool_call>call:f{a:[1]?<tool_call|>Ok", ("Ok", [("f", '{"a": [1]}')])),
    ],
)
def test_calls_as_models_really_write_them(style, text, expected):
    assert parse(STYLES[style], [text]) == parse(STYLES[style], text) == expected


def test_arguments_stream_before_the_call_ends():
    for style, text in [
        (0, '{"name": "f", "arguments": {"text": "ab'),
        (1, "<function=f><parameter=text>\nab"),
    ]:
        pieces = ToolParser(STYLES[style], TOOLS, only_one=False).feed(f"<tool_call>{text}")
        assert "".join(piece.arguments for piece in pieces) == '{"text": "ab'


@each_style
@given(data=st.data())
def test_where_the_pieces_end_changes_nothing(style, data):
    bits = [
        *style.markers,
        '{"name": "f"',
        ', "arguments": ',
        "<function=f>",
        "<parameter=text>",
        "</parameter>",
        *'{}"\\ \nf,[',
    ]
    pieces = data.draw(st.lists(st.sampled_from(bits), max_size=12))
    assert parse(style, pieces) == parse(style, ["".join(pieces)]) == parse(style, "".join(pieces))
    for _, arguments in parse(style, pieces)[1]:
        assert isinstance(json.loads(arguments), dict)


def a_call(style):
    """Some call with arguments, as its grammar has it."""
    tokenizer, made = grammars(style, False)
    schema = {"properties": {"a": {"const": ["x", {"b": 1}]}}, "required": ["a"]}
    tools = read_tools([{"name": "f", "parameters": schema}])
    matcher, ids = made.compile(calls_of(style, tools, only_one=True)), []
    while EOS not in ids:
        allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
        ids.append(int(np.flatnonzero(allowed)[-1]))
        matcher.accept(ids[-1])
    return tokenizer.decode(ids[:-1])


@each_style
def test_arguments_are_json_wherever_the_turn_ends_but_at_the_length_limit(style):
    text = a_call(style)
    for end in range(len(text)):
        for _, arguments in parse(style, [text[:end]])[1]:
            assert isinstance(json.loads(arguments), dict)
    ((_, arguments),) = parse(style, [text[: text.rindex("b")]], is_cut=True)[1]
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@each_style
def test_a_tool_that_is_not_allowed_cannot_be_called(style):
    tokenizer, made = grammars(style, False)
    text, named = (
        a_call(style),
        read_tools([{"name": "f", "parameters": {"properties": {"a": {}}}}]),
    )
    for allowed, barred in [([], named), (TOOLS[1:], named), (named, TOOLS[1:])]:
        start = made.compile(Constraint(calls=Calls(style, allowed, False, False, barred)))
        assert accepts(start.copy(), tokenizer.encode("It is <b>{sunny}."))
        assert accepts(start.copy(), tokenizer.encode(text)) == (allowed is named)


@pytest.mark.parametrize("style", [s for s in STYLES if s.opener], ids=lambda s: type(s).__name__)
def test_a_call_in_reasoning_counts_only_if_it_ends_the_turn(style):
    tokenizer, call = Tokenizer(byte_tokenizer().to_str()), a_call(style)
    call = style.opener + call.removeprefix(style.opener)

    def read(text, is_cut=False):
        splitter = ReasoningSplitter(KNOWN_TAGS[0], "reasoning")
        tools = ToolParser(style, TOOLS, only_one=False)
        parser = OutputParser(Detokenizer(tokenizer), splitter, tools)
        deltas = [delta for id in tokenizer.encode(text) for delta in parser.add(id)]
        deltas += parser.finish(is_cut=is_cut)
        names = [c.name for delta in deltas for c in delta.tool_calls if not c.arguments]
        return "".join(delta.reasoning for delta in deltas), names

    assert read(f"Hm.\n{call}\n") == ("Hm.", ["f"])
    assert read(f"Hm. {call}", is_cut=True) == (f"Hm. {call}", [])
    assert read(f"Hm. {call}</think>No.") == (f"Hm. {call}", [])
    assert read(f"Hm. {call} No.") == (f"Hm. {call} No.", [])
    assert read(broken := f"Hm. {call[: call.rindex('b')]}") == (broken.rstrip(), [])
