"""The real process, driven by the official client."""

import itertools
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.conftest import SMOLLM

FRANCE = {
    "model": SMOLLM,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
}
PARIS = "The capital of France is Paris."
ENDLESS = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}


def test_health_and_models(quickstart):
    assert httpx.get(f"{quickstart.url}/health").json() == {"status": "ok"}
    assert [model.id for model in quickstart.client().models.list()] == [SMOLLM]
    assert quickstart.client().models.retrieve(SMOLLM).max_model_len == 4096


def test_an_answer_whole_and_streamed(quickstart):
    chat = quickstart.client().chat.completions
    whole = ChatCompletion.model_validate(chat.create(**FRANCE).to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (PARIS, "stop")

    stream = chat.create(**FRANCE, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == PARIS
    assert chunks[-1].choices[0].finish_reason == "stop"
    whole.usage.prompt_tokens_details.cached_tokens = whole.usage.prompt_tokens - 1
    assert (last.choices, last.usage) == ([], whole.usage)
    with chat.stream(**FRANCE) as helper:
        final = helper.get_final_completion()
    assert (final.choices[0].message.content, final.usage) == (PARIS, None)


def test_eight_clients_share_batches(quickstart):
    chat = quickstart.client().chat.completions

    def ask(index):
        options = FRANCE | {"max_tokens": 128, "extra_body": {"ignore_eos": True}}
        if index % 2:
            return chat.create(**options).choices[0].message.content
        return "".join(
            c.choices[0].delta.content or "" for c in chat.create(**options, stream=True)
        )

    start = len(quickstart.log.read_text())
    with ThreadPoolExecutor(8) as clients:
        assert all(answer.startswith(PARIS) for answer in clients.map(ask, range(8)))
    quickstart.wait_for(r"8\.0 requests a step", after=start)


def test_options_act(quickstart):
    def ask(**options):
        return quickstart.client().chat.completions.create(**FRANCE, **options).choices[0]

    cut = ask(max_completion_tokens=2, n=1, frequency_penalty=0, user="me", stop=None)
    assert (cut.message.content, cut.finish_reason) == ("The capital", "length")
    a, b, c = (ask(temperature=2, seed=seed, max_tokens=12).message.content for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_cancelled(quickstart, stream):
    chat = quickstart.client().chat.completions
    if stream:
        with chat.create(**FRANCE, **ENDLESS, stream=True) as chunks:
            assert next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    else:
        with pytest.raises(openai.APITimeoutError):
            chat.create(**FRANCE, **ENDLESS, timeout=0.5)
    start = len(quickstart.log.read_text())
    chat.create(**FRANCE, max_tokens=100, extra_body={"ignore_eos": True})
    quickstart.wait_for("0 running, 0 waiting, KV 0% used", after=start)
    assert quickstart.log.read_text()[start:].count("requests a step") < 50  # not 4,000 tokens


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, 400, r"50\d\d tokens.* 4096"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        ({"model": "other"}, 404, "'other' is not served"),
        ({"top_p": 2}, 400, "top_p"),
        ({"modalities": ["audio"]}, 400, "modalities is not supported"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
    ],
)
def test_a_bad_request_is_refused_before_any_stream(quickstart, stream, changes, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        quickstart.client().chat.completions.create(**FRANCE | changes, stream=stream)
    assert raised.value.status_code == status


@pytest.mark.parametrize("body", [b"", b"[]", b'{"messages": "\xff"}', b'{"a":' + b"[" * 10**5])
def test_a_malformed_body(quickstart, body):
    response = httpx.post(f"{quickstart.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


def test_nothing_compiles_once_ready(quickstart):
    extras = [
        {"top_p": 0.9},
        {"num_beams": 3},
        {"regex": "a+"},
        {"logprobs": 2, "echo": True},
        {"presence_penalty": 1},
    ]

    def ask(words, extra):
        body = {"prompt": "word " * words, "max_tokens": words % 23} | extra
        httpx.post(f"{quickstart.url}/v1/completions", json=body, timeout=120).raise_for_status()

    with ThreadPoolExecutor(9) as clients:
        list(clients.map(ask, [1, 20, 60, 100, 700, 3, 5, 9, 13], itertools.cycle(extras)))
    before, _, after = quickstart.log.read_text().partition("Ready at")
    assert "engine.max_context = 4096 (" in before
    assert "Finished XLA compilation" in before
    assert not re.search("(?i)compil|tracing", after)


def test_a_tool_round_trip_with_a_real_model(quickstart):
    city = {
        "type": "object",
        "properties": {"city": {"enum": ["Rome", "Paris"]}},
        "required": ["city"],
    }
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    chat, messages = (
        quickstart.client().chat.completions,
        [{"role": "user", "content": "Weather in Paris?"}],
    )
    asked = {"model": SMOLLM, "tools": tools, "max_tokens": 30}
    reply = chat.create(
        **asked, messages=messages, tool_choice="required", parallel_tool_calls=False
    )
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "Paris"}'
    messages += [
        reply.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "Hail"},
    ]
    assert chat.create(**asked, messages=messages).usage.prompt_tokens > reply.usage.total_tokens


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_an_idle_server_uses_no_cpu(quickstart):
    quickstart.client().chat.completions.create(**FRANCE)
    before = cpu_seconds(quickstart.process)
    time.sleep(1)
    assert cpu_seconds(quickstart.process) - before < 0.1


def test_a_signal_drains_and_a_second_one_fails_what_still_runs(quickstart):
    """Last of the tests on this server."""
    chunks = quickstart.client().chat.completions.create(**FRANCE, **ENDLESS, stream=True)
    stalled = socket.create_connection(("127.0.0.1", int(quickstart.url.rpartition(":")[2])))
    stalled.sendall(b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
    assert len(list(itertools.islice(chunks, 5))) == 5
    quickstart.process.send_signal(signal.SIGTERM)
    quickstart.wait_for("Stopping")
    assert len(list(itertools.islice(chunks, 30))) == 30
    quickstart.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="closed"):
        list(chunks)
    with stalled:
        assert quickstart.process.wait(20) == 0
