"""Good bodies with some values replaced by any JSON at all."""

import copy
import os

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import TOOLS

SCHEMA, TEXT = TOOLS[0]["parameters"], {"type": "text", "text": "hi"}
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1, "stream": False, "model": "m"}
OPENAI = SAMPLING | {"n": 1, "stop": ["x"], "logit_bias": {"1": 1}, "min_tokens": 0, "num_beams": 1}
OPENAI |= {
    "stop_token_ids": [1],
    "structured_outputs": {},
    "stream_options": {"include_usage": True},
}
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT], "name": "a"},
        {"role": "assistant", "content": None, "reasoning_content": "a", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "b"},
    ],
    "tools": [{"type": "function", "function": TOOLS[0] | {"strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning": {"effort": "low"},
    "thinking": {"type": "enabled", "budget_tokens": 30},
    "logprobs": True,
}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "id": "r", "summary": [TEXT], "content": []},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "b"},
    ],
    "instructions": "a",
    "previous_response_id": None,
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function"} | TOOLS[0]]}],
    "tool_choice": "required",
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "top_logprobs": 1,
}
MESSAGE = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}],
        },
    ],
    "tools": [{"name": "f", "type": "custom", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": [],
}
BODIES = {
    "/v1/chat/completions": CHAT | OPENAI | {"max_tokens": 12, "stop": [], "stop_token_ids": []},
    "/v1/completions": OPENAI
    | {
        "prompt": ["a", [1]],
        "echo": True,
        "logprobs": 1,
        "prompt_logprobs": 1,
        "best_of": 1,
        "max_tokens": 2,
    },
    "/v1/responses": RESPONSE | SAMPLING | {"max_output_tokens": 12},
    "/v1/responses/input_tokens": RESPONSE,
    "/v1/messages": MESSAGE | SAMPLING | {"max_tokens": 12},
    "/v1/messages/count_tokens": MESSAGE,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [1, 2]},
}
ODD = [
    0,
    -1,
    1,
    2,
    2**31,
    2**70,
    0.5,
    -1e308,
    "",
    "default",
    "model",
    "none",
    "<|turn|>",
    "\x00",
    "#",
    "function",
    "object",
]
KEYS = st.sampled_from(
    ["type", "role", "name", "text", "$ref", "properties", "enum", "x-guidance"]
) | st.text(max_size=3)
ANY = st.recursive(
    st.none() | st.booleans() | st.sampled_from(ODD) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=120) as opened:
        yield opened


@pytest.mark.parametrize("route", BODIES)
@settings(max_examples=int(os.environ.get("FUZZED_BODIES", 120)))
@given(data=st.data())
def test_no_body_gives_a_500(client, route, data):
    body = copy.deepcopy(BODIES[route])
    changes = data.draw(st.integers(0, 2))
    for _ in range(changes):
        holder, key = data.draw(st.sampled_from(list(places(body))))
        holder[key] = data.draw(ANY)
    answer = client.post(route, json=body)
    assert answer.status_code in ((200, 400, 404) if changes else (200,)), answer.text
    assert "server_error" not in answer.text
    assert "api_error" not in answer.text
    if answer.is_error:
        shape = {"type", "error"} if "messages" in route else {"error"}
        assert answer.json().keys() == shape
        assert answer.json()["error"]["message"]
