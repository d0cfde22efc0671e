"""The Messages routes. The client checks every answer and event against its own types."""

import anthropic
import pytest

from tests.serve.test_openai import Flag, each_way
from tests.support.scripted import CALLS, HELLO, THOUGHT, TOOLS

FUNCTIONS = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS]


def user(content):
    return {"role": "user", "content": content}


def ask(server, *messages, stream=False, **more):
    asked = {"model": "any-label", "max_tokens": 1500, "messages": messages} | more
    if not stream:
        return server.anthropic().messages.create(**asked)
    with server.anthropic().messages.stream(**asked) as helper:
        return helper.get_final_message()


def count(server, *messages, **more):
    return (
        server.anthropic().messages.count_tokens(model="m", messages=messages, **more).input_tokens
    )


@each_way
def test_thinking_text_and_usage(server, stream):
    reply = ask(
        server,
        user("hi"),
        stream=stream,
        system="Be brief.",
        thinking={"type": "enabled", "budget_tokens": 1024},
    )
    assert (reply.content[0].thinking, reply.content[1].text) == (THOUGHT, HELLO)
    assert (reply.model, reply.stop_reason, bool(reply.content[0].signature)) == (
        "any-label",
        "end_turn",
        True,
    )
    read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert (read, reply.usage.output_tokens) == (count(server, user("hi"), system="Be brief."), 14)


@each_way
def test_a_tool_round_trip(server, stream):
    tools = [*FUNCTIONS, {"type": "web_search_20250305", "name": "web_search"}]
    reply = ask(server, user("calls"), stream=stream, tools=tools)
    assert ([(use.name, use.input) for use in reply.content[2:]], reply.stop_reason) == (
        CALLS,
        "tool_use",
    )
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": "ok"} for use in reply.content[2:]
    ]
    turns = user("calls"), {"role": "assistant", "content": reply.content}, user(results)
    assert ask(server, *turns, stream=stream, tools=tools).content[0].text == "It is sunny."


@each_way
def test_each_way_to_end(server, stream):
    stopped = ask(
        server, user("hi"), stream=stream, stop_sequences=["<b>"], thinking={"type": "disabled"}
    )
    assert ([block.text for block in stopped.content], stopped.stop_sequence) == (["Hello "], "<b>")
    cut = [
        ask(server, user("x" * 2000), user("forever"), stream=stream, max_tokens=n) for n in (2, 99)
    ]
    full = ask(server, user("x" * 2024), stream=stream, thinking={"type": "disabled"})
    reasons = [reply.stop_reason for reply in (stopped, cut[0], full)]
    assert reasons == ["stop_sequence", "max_tokens", "model_context_window_exceeded"]


def test_a_forced_tool_and_structured_output(server):
    forced = ask(server, user("hi"), tools=FUNCTIONS, tool_choice={"type": "tool", "name": "clock"})
    assert [block.type for block in forced.content] == ["thinking", "tool_use"]
    parsed = server.anthropic().messages.parse(
        model="m", max_tokens=99, messages=[user("hi")], output_format=Flag
    )
    assert isinstance(parsed.parsed_output, Flag)


def test_a_last_assistant_turn_is_continued(server):
    assert (
        ask(server, user("hi"), {"role": "assistant", "content": "a<think>"})
        .content[0]
        .text.startswith("\nPondering")
    )


def test_what_claude_code_sends(server):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=12345"}
    system = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    assert count(server, user("hi"), system=[billing, system]) == count(
        server, user("hi"), system="a"
    )
    flattened = f"{billing['text']}\na"
    assert count(server, user("hi"), system=flattened) == count(server, user("hi"), system="a")
    thinking = {"type": "enabled", "budget_tokens": 1499}
    assert ask(server, user("hi"), thinking=thinking).content[1].text == HELLO
    later = [
        count(server, user("hi"), {"role": "system", "content": text}, system="a")
        for text in ("b", "bcd")
    ]
    assert later[1] - later[0] == 2
    assert [model.id for model in server.anthropic().models.list()] == ["m"]


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ([{"type": "image", "source": {"type": "base64", "data": ""}}], {}, "not text"),
        ("x" * 3000, {}, r"prompt is too long: 30\d\d tokens > 2047 maximum"),
        ("hi", {"thinking": {"type": "enabled", "budget_tokens": 1500}}, "budget_tokens"),
    ],
    ids=["image", "long", "budget"],
)
def test_errors_have_its_shape(server, content, more, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as raised:
        ask(server, user(content), stream=True, **more)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
