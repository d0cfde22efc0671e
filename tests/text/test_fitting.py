"""The conversations that agents send, through every template."""

import pytest

from jaxinfer.errors import RequestError
from tests.text.test_chat import FOLDER, NAMES, TALK, TOOLS, ours, source

MORE = sorted(f"more/{path.stem}" for path in FOLDER.glob("more/*.jinja") if "oss" not in path.stem)
ALTERNATING = """{% for m in messages %}
{{- raise_exception('roles must alternate') if m.role != loop.cycle('user', 'assistant') }}
{{- '<' ~ m.role ~ '>' ~ m.content }}{% endfor %}"""
each_template = pytest.mark.parametrize("name", [*NAMES, *MORE, "alternating"])


def said(role, content, **more):
    return {"role": role, "content": content} | more


def calling(*numbers):
    calls = [{"id": f"c{n}", "function": {"name": "f", "arguments": {"n": n}}} for n in numbers]
    results = [said("tool", f"OUT{n}", tool_call_id=f"c{n}") for n in reversed(numbers)]
    return [said("assistant", "", tool_calls=calls, reasoning_content="hm"), *results]


def render(name, messages):
    return ours(ALTERNATING if name == "alternating" else source(name), messages, TOOLS)


@each_template
def test_nothing_that_an_agent_says_is_lost(name):
    messages = [said("system", "S-1"), said("user", "U-1"), said("user", "U-2")]
    messages += [*calling(4711, 4712), said("system", "S-2"), said("user", "U-3")]
    messages += [said("assistant", "A-1"), said("system", "S-3"), said("user", "U-4")]
    text = render(name, [*messages, *calling(4713)])
    parts = ["S-1", "S-2", "S-3", "U-1", "U-2", "U-3", "U-4", "A-1", "OUT4711", "OUT4712"]
    assert [part for part in parts if text.count(part) != 1] == []
    assert [text.count(str(n)) for n in (4711, 4712, 4713)] == [2, 2, 2]


@each_template
def test_a_later_system_message_leaves_the_prompt_before_it_alone(name):
    before = [said("system", "S-1"), said("user", "U-1"), *calling(1), *calling(2)]
    earlier, later = (render(name, before + more) for more in ([], [said("system", "S-2")]))
    assert later.startswith(earlier[: earlier.index("OUT2")])
    assert later.index("S-2") > later.index("OUT2")


def test_each_of_llamas_calls_comes_before_its_own_result(data):
    text = render("meta-llama-Llama-3.1-8B-Instruct", [said("user", "U"), *calling(71, 72)])
    parts = ['"n": 72', "OUT72", '"n": 71', "OUT71"]
    assert sorted(parts, key=text.index) == parts


def test_nemos_system_text_stays_where_it_was(data):
    name, asked = "more/mistralai-Mistral-Nemo-Instruct-2407", TALK[:2]
    assert render(name, [*asked, *calling(1)]).startswith(render(name, asked))


@pytest.mark.parametrize(
    ("given", "taken"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(given, taken):
    text = "{% if reasoning_effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}"
    text += "{% endif %}{{ reasoning_effort }}"
    assert ours(text, TALK[1:2], reasoning_effort=given) == taken


@pytest.mark.parametrize(
    "text",
    [
        "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call><invoke>{{ c.function }}</invoke></tool_call>{% endfor %}{% endfor %}",
    ],
)
def test_tools_in_a_style_that_cannot_be_read_are_refused(text):
    with pytest.raises(RequestError, match=r"tools: .* style that is not supported"):
        ours(text, TALK, TOOLS)


def test_a_template_that_needs_a_description_gets_one(data):
    text = source("more/NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use")
    assert '"name": "bare"' in ours(text, TALK, [{"name": "bare"}])
