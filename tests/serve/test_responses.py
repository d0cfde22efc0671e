"""The Responses routes. The client checks every answer and event against its own types."""

import json

import openai
import pytest

from tests.serve.conftest import refused
from tests.serve.test_openai import Flag, each_way
from tests.support.scripted import CALLS, HELLO, THOUGHT, TOOLS

FUNCTIONS = [{"type": "function", "strict": False} | tool for tool in TOOLS]


def respond(server, stream=False, **asked):
    responses = server.client().responses
    if not stream:
        return responses.create(model="m", **asked)
    with responses.stream(model="m", **asked) as helper:
        events, final = list(helper), helper.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind in ("added", "done"):
        ids = [event.item.id for event in events if event.type == f"response.output_item.{kind}"]
        assert ids == [item.id for item in final.output]
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == final.output_text
    )
    return final


@each_way
def test_reasoning_text_and_usage(server, stream):
    asked = {"input": "hi", "instructions": "Be brief."}
    harmless = {
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
    }
    reply = respond(server, stream, **asked, **harmless)
    assert (reply.output[0].content[0].text, reply.output_text, reply.status) == (
        THOUGHT,
        HELLO,
        "completed",
    )
    assert (
        reply.usage.input_tokens
        == server.client().responses.input_tokens.count(**asked).input_tokens
    )
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (
        14,
        5,
    )
    with pytest.raises(openai.NotFoundError):
        server.client().responses.retrieve(reply.id)


@each_way
def test_a_tool_round_trip_by_id_by_items_and_by_reference(server, stream):
    first = respond(server, stream, input="calls", tools=FUNCTIONS)
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    assert [(call.name, json.loads(call.arguments)) for call in first.output[2:]] == CALLS
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"}
        for c in first.output[2:]
    ]
    question, references = (
        {"role": "user", "content": "calls"},
        [{"type": "item_reference", "id": i.id} for i in first.output],
    )
    replies = [
        respond(server, stream, input=results, previous_response_id=first.id),
        respond(server, input=[question, *first.output, *results]),
        respond(server, input=[question, *references, *results]),
    ]
    assert {(reply.output_text, reply.usage.input_tokens) for reply in replies} == {
        ("It is sunny.", replies[0].usage.input_tokens)
    }


def test_codex_tools(server):
    space = {"type": "namespace", "name": "mcp", "description": "", "tools": FUNCTIONS[1:]}
    asked = {"input": "calls", "tools": [FUNCTIONS[0], {"type": "web_search"}, space]}
    assert respond(server, **asked).output[2].name == "weather"
    server.wait_for("Skipping tools of type 'web_search'")
    call = respond(
        server,
        **asked,
        tool_choice={"type": "function", "name": "clock", "namespace": "mcp"},
        reasoning={"effort": "none"},
    ).output[-1]
    assert (call.namespace, call.name) == ("mcp", "clock")


def test_a_past_call_of_a_freeform_tool(server):
    call = {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "x"}
    result = {"type": "custom_tool_call_output", "call_id": "a", "output": "ok"}
    assert (
        respond(server, input=[{"role": "user", "content": "hi"}, call, result]).output_text
        == "It is sunny."
    )


def test_structured_output_logprobs_and_a_cut_reply(server):
    assert isinstance(
        server.client().responses.parse(model="m", input="hi", text_format=Flag).output_parsed, Flag
    )
    reply = respond(
        server, input="forever", max_output_tokens=2, include=["message.output_text.logprobs"]
    )
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [entry.token for entry in reply.output[0].content[0].logprobs] == ["la ", "di "]


def test_the_store(server):
    responses = server.client().responses
    parent = respond(
        server, input=[{"role": "developer", "content": "a"}, {"role": "user", "content": "b"}]
    )
    child = respond(server, input="c", previous_response_id=parent.id)
    assert responses.retrieve(parent.id) == parent
    responses.delete(parent.id)
    with refused(openai.NotFoundError, "response_not_found"):
        respond(server, input="d", previous_response_id=parent.id)
    texts = [item.content[0].text for item in responses.input_items.list(child.id, limit=2)]
    assert texts == ["c", HELLO, THOUGHT, "b", "a"]
    assert responses.input_items.list(child.id, order="asc", limit=1).data[0].role == "developer"

    later = [respond(server, input="d", previous_response_id=child.id) for _ in range(4)]
    assert responses.retrieve(child.id) == child  # since each of them used it
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(later[0].id)
    with refused(openai.BadRequestError, "response_store_capacity_exceeded"):
        respond(server, input="hi", metadata={"a": "a" * 2**16})
