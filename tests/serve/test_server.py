"""The real process, driven by the official client."""

import itertools
import re
import signal
from concurrent.futures import ThreadPoolExecutor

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
    assert (last.choices, last.usage) == ([], whole.usage)
    with chat.stream(**FRANCE) as helper:
        final = helper.get_final_completion()
    assert (final.choices[0].message.content, final.usage) == (PARIS, None)


def test_eight_clients_share_batches(quickstart):
    def ask(index):
        chat = quickstart.client().chat.completions
        options = FRANCE | {"max_tokens": 48, "extra_body": {"ignore_eos": True}}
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
        ({"extra_body": {"guided_choice": ["a"]}}, 400, "guided_choice is not supported"),
        ({"n": 2}, 400, "n is not supported"),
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
    def ask(words):
        messages = [{"role": "user", "content": "word " * words}]
        chat = quickstart.client().chat.completions
        return chat.create(model=SMOLLM, messages=messages, max_tokens=words % 23, top_p=0.9)

    with ThreadPoolExecutor(9) as clients:
        list(clients.map(ask, [1, 20, 60, 200, 700, 3, 5, 9, 13]))
    before, _, after = quickstart.log.read_text().partition("Ready at")
    assert "engine.max_context = 4096 (" in before
    assert "Finished XLA compilation" in before
    assert not re.search("(?i)compil|tracing", after)


def test_the_api_key_guards_all_but_health_and_is_not_logged(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.client("wrong").models.list()
    assert [model.id for model in guarded.client("hunter2").models.list()] == ["small"]
    assert httpx.get(f"{guarded.url}/v1/models", headers={"x-api-key": "hunter2"}).is_success
    assert httpx.get(f"{guarded.url}/health").is_success
    assert "hunter2" not in guarded.log.read_text()


def test_cors_is_off_unless_configured(guarded, quickstart):
    preflight = {"origin": "http://localhost:1", "access-control-request-method": "POST"}
    on, off = (
        httpx.options(f"{s.url}/v1/chat/completions", headers=preflight)
        for s in (guarded, quickstart)
    )
    assert on.headers["access-control-allow-origin"] == "*"
    assert "access-control-allow-origin" not in off.headers


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_limit(guarded, chunked):
    body = iter([b" " * 2000] * 2) if chunked else b" " * 4000
    url, headers = f"{guarded.url}/v1/chat/completions", {"x-api-key": "hunter2"}
    assert httpx.post(url, content=body, headers=headers).status_code == 413


def test_a_signal_drains_and_a_second_one_fails_what_still_runs(quickstart):
    """Last of the tests on this server."""
    chunks = quickstart.client().chat.completions.create(**FRANCE, **ENDLESS, stream=True)
    quickstart.process.send_signal(signal.SIGINT)
    quickstart.wait_for("Stopping")
    assert len(list(itertools.islice(chunks, 30))) == 30
    quickstart.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="closed"):
        list(chunks)
    assert quickstart.process.wait(30) == 0
