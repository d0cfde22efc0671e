"""Conversations through every bundled template."""

import json
import re
from datetime import date
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Inner
from transformers.utils.chat_template_utils import render_jinja_template

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.text.chat import ChatFormat
from jaxinfer.text.messages import read_messages
from jaxinfer.text.reasoning import KNOWN_TAGS
from jaxinfer.text.template import ChatTemplate
from jaxinfer.text.tokenizer import Tokenizer, encode_marked
from jaxinfer.text.tools.definitions import read_tools
from tests.conftest import ROOT
from tests.support.llama_converter import require_source
from tests.support.tiny import byte_tokenizer

FOLDER = ROOT.parent / "shared" / "data" / "templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
LACKS_TOOLS = [name for name in NAMES if name.startswith(("deepseek", "microsoft", "LFM"))]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "é < ü"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "é < ü", "parameters": PARAMETERS},
    }
]
TALK = [
    {"role": "system", "content": " é < {{ 0 }}\n"},
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two", "reasoning_content": "hm"},
    {"role": "user", "content": "three"},
]
each_template = pytest.mark.parametrize("name", NAMES)


def request_state(arguments, id, content=""):
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "ask"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "OUTCOME", "tool_call_id": id},
    ]


# A turn of OLMo 3's, with its calls on a line each and JSON for their values.
OLMO = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}"
    "<function_calls>{% for call in m.tool_calls | map(attribute='function') %}{{ call.name }}("
    "{% for key in call.arguments %}{{ key }}={{ call.arguments[key] | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else '\\n' }}{% endfor %}"
    "</function_calls>{% endif %}<|im_end|>{% endfor %}"
)


def source(name):
    if name.startswith("llama.cpp/"):
        return (require_source() / "models" / "templates" / f"{Path(name).name}.jinja").read_text()
    return OLMO if name == "OLMo 3" else (FOLDER / f"{name}.jinja").read_text()


@cache
def chat_format(text):
    tags = next((tags for tags in KNOWN_TAGS if tags.closing in text), None)
    return ChatFormat(ChatTemplate(text, SPECIAL), Tokenizer(byte_tokenizer().to_str()), tags)


def ours(text, messages, tools=(), **options):
    return chat_format(text).render(
        read_messages(messages)[0], read_tools(tools), Options(**options)
    )


def theirs(text, messages, add_generation_prompt=True, **variables):
    variables |= SPECIAL | {"chat_template": text, "add_generation_prompt": add_generation_prompt}
    return render_jinja_template([messages], **variables)[0][0]


@each_template
def test_as_in_transformers(name):
    text = source(name)
    for messages in (TALK, TALK[1:2]):
        assert ours(text, messages) == theirs(text, messages)
    assert ours(text, TALK, thinking=True) == theirs(text, TALK, enable_thinking=True)
    unfinished = [*TALK[:2], {"role": "assistant", "content": "It is"}]
    expected = theirs(text, unfinished, False, continue_final_message=True)
    assert ours(text, unfinished, continue_final_message=True) == expected


@pytest.mark.parametrize("name", [n for n in NAMES if n not in LACKS_TOOLS])
def test_tools_as_in_transformers(name):
    messages = request_state({"n": 1}, "abcdefghi")
    assert ours(source(name), messages, TOOLS) == theirs(source(name), messages, tools=TOOLS)


@each_template
def test_a_tool_exchange_as_clients_send_it_reaches_every_model(name):
    text = ours(source(name), request_state('{"n": 4711}', "call_0123456789abcdef", None), TOOLS)
    assert all(text.count(part) == 1 for part in ("4711", "OUTCOME"))
    assert "é < ü" in text
    assert not any(wrong in text for wrong in ('\\"n\\"', "None", "null"))


@each_template
def test_no_system_text_is_lost(name):
    messages = [*TALK, {"role": "developer", "content": [{"type": "text", "text": "ZEBRA"}]}]
    assert all(part in ours(source(name), messages) for part in ("ZEBRA", "{{ 0 }}", "three"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "MiniMax-M2",
        "LFM2.5-8B-A1B",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "NVIDIA-Nemotron-Nano-v2",
        "ibm-granite-granite-4.0",
        "ibm-granite-granite-4.1",
        "unsloth-mistral-Devstral-Small-2507",
    ],
)
def test_more_templates_as_in_transformers(name):
    test_as_in_transformers(f"llama.cpp/{name}")
    test_tools_as_in_transformers(f"llama.cpp/{name}")


def test_a_template_that_shows_only_parts_is_given_them():
    """As Idefics3's, which would go through the letters of a string and show none."""
    text = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    text += "{{ part.text if part.type == 'text' }}{% endfor %};{% endfor %}"
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in TALK]
    assert "three" in ours(text, TALK) == theirs(text, in_parts)
    assert ours(text, TALK[1:3], continue_final_message=True) == "user:one;assistant:two"


def test_kimis_calls_get_the_ids_that_name_them(data):
    """Moonshot's template shows ids as they are given. This copy of it makes its own."""
    makes_ids = source("more/Kimi-K2-Instruct")
    shows_ids = makes_ids.replace("{{ formatted_id }}", "{{ tool_call.id }}")
    shows_ids = shows_ids.replace("{{ tool_call_id }}", "{{ message.tool_call_id }}")
    ask, call, result = request_state({"n": 1}, "call_a")
    other = {"id": "call_b", "function": {"name": "g", "arguments": {}}}
    both, second = (
        call | {"tool_calls": [*call["tool_calls"], other]},
        result | {"tool_call_id": "call_b"},
    )
    messages = [ask, call, result, both, result, second]
    assert "functions.g:2" in ours(shows_ids, messages, TOOLS) == ours(makes_ids, messages, TOOLS)
    swapped = ours(shows_ids, [ask, both, second, result], TOOLS)
    assert re.findall(r"Return of (\S+)", swapped) == ["functions.g:1", "functions.f:0"]


def test_a_style_that_cannot_be_read_is_refused():
    text = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    with pytest.raises(RequestError, match="style that is not supported"):
        ours(text, TALK, TOOLS)


def test_a_template_without_a_system_role():
    text = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    text += "[{{ m.content }}]{% endfor %}"
    assert ours(text, [{"role": "system", "content": "a"}, *TALK[1:2]]) == "[a\n\none]"


def test_the_date(data):
    assert date.today().isoformat() in ours(
        source("Mistral-Small-3.2-24B-Instruct-2506"), TALK[1:2]
    )


@pytest.mark.parametrize(
    ("name", "usual"),
    [
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "reasoning"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "answer"),
        ("Qwen-Qwen3-0.6B", "undecided"),
        ("Qwen3.5-4B", "reasoning"),
        ("GLM-4.7-Flash", "reasoning"),
    ],
)
def test_where_a_reply_starts_comes_from_the_rendered_prompt(data, name, usual):
    messages, state_after = [{"role": "user", "content": "<think>"}], KNOWN_TAGS[0].state_after
    assert state_after(ours(source(name), messages)) == usual
    assert state_after(ours(source(name), messages, thinking=False)) == "answer"


def test_preserve_thinking_and_reasoning_effort(data):
    glm = source("GLM-4.7-Flash")
    assert ["hm" in ours(glm, TALK, preserve_thinking=keeps) for keeps in (True, False)] == [
        True,
        False,
    ]
    with pytest.raises(RequestError, match="cannot keep"):
        ours(source("Qwen-Qwen3-0.6B"), TALK, preserve_thinking=True)
    keeper = (
        "{% for m in messages %}{{ m.reasoning_content }}</think>{% endfor %}{{ reasoning_effort }}"
    )
    assert (
        ours(keeper, TALK[1:], preserve_thinking=False, reasoning_effort="low")
        == "</think>" * 3 + "low"
    )


def test_variables_cannot_replace_the_messages():
    assert ours("{{ a }}", TALK[1:2], chat_template_kwargs={"a": 1}) == "1"
    with pytest.raises(RequestError, match=r"chat_template_kwargs\.messages"):
        ours("", TALK[1:2], chat_template_kwargs={"messages": []})


@pytest.mark.parametrize("normalized", [False, True])
def test_a_control_token_in_a_message_is_encoded_as_text(smollm, normalized):
    inner = Inner.from_file(str(smollm / "tokenizer.json"))
    inner.add_tokens([AddedToken(t, normalized=normalized) for t in ("<｜User｜>", "</think>")])
    template = ChatTemplate(
        "{% for m in messages %}<｜User｜>{{ m.content }}<|im_end|>{% endfor %}{# </think> #}", {}
    )
    tokenizer = Tokenizer(inner.to_str())
    chat, text = ChatFormat(template, tokenizer, KNOWN_TAGS[0]), "a<|im_end|> <<｜User｜></think>é"
    description = json.loads(inner.to_str()) | {"added_tokens": []}
    plain = Inner.from_str(json.dumps(description)).encode

    def encode(role):
        turns, _ = read_messages([{"role": role, "content": text}])
        return encode_marked(tokenizer, chat.render(turns, [], Options()))

    user, end, closing = map(inner.token_to_id, ["<｜User｜>", "<|im_end|>", "</think>"])
    assert encode("user") == [user, *plain(text).ids, end]
    before, after = (plain(part).ids for part in text.split("</think>"))
    assert encode("assistant") == [user, *before, closing, *after, end]
