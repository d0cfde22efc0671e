"""No client hurts the others. The real process, under caps on its memory and open files."""

import gc
import json
import resource
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from jaxinfer.results import Logprob
from jaxinfer.serve.app import create_app
from jaxinfer.serve.json_limits import Meter
from tests.serve.conftest import KEY, service_for, serving
from tests.serve.test_openai import HI
from tests.serve.test_operation import FOREVER, never_reading
from tests.support.scripted import HELLO

pytestmark = pytest.mark.needs("prlimit")

MB, FILES = 10**6, 200
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"
CHAT = "/v1/chat/completions"
LEFT = f'requests_total{{route="{CHAT}",status="499"}}'


@pytest.fixture(scope="module")
def capped(scripted, tmp_path_factory):
    settings = ["server.model_id=m", "engine.max_context=2048", "server.request_memory=40MiB"]
    settings += ["server.read_timeout=3s", "server.idle_timeout=1s"]
    settings += ["server.max_request_logprobs=200000", 'server.allowed_hosts=["*.Proxy.example"]']
    log, through = tmp_path_factory.mktemp("log") / "log", ["prlimit", f"--nofile=100:{FILES}"]
    with serving(scripted, log, *settings, through=through) as server:
        resource.prlimit(
            server.process.pid, resource.RLIMIT_DATA, [server.memory("VmData") + 800 * MB] * 2
        )
        yield server


def post(server, path, body):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(server.url + path, content=content, timeout=60)


def head_of(path, length):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def until_closed(client):
    received = b""
    with client, suppress(ConnectionError):
        while more := client.recv(2**20):
            received += more
    return received


def answers(server):
    return server.client().chat.completions.create(**HI).choices[0].message.content == HELLO


def test_a_keyless_server_on_loopback_answers_only_to_its_own_names(server, capped, guarded):
    def status(server, host, path="/v1/models"):
        return httpx.get(server.url + path, headers={"host": host, "x-api-key": KEY}).status_code

    for host in ["localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.1:9", "[::1]:8080"]:
        assert status(server, host) == 200
    for host in ["other.example", "localhost.other.example:80", "127.0.0.1.other.example", "a:b"]:
        assert [status(server, host, path) for path in ("/", "/health", "/no")] == [403] * 3
    assert [status(s, "llm.proxy.example:443") for s in (server, capped, guarded)] == [
        403,
        200,
        200,
    ]
    assert status(capped, "llm.proxy.example.other.example") == 403
    with pytest.raises(InvalidStatus) as raised:
        connect("ws://other.example/v1/realtime", sock=server.connect())
    assert b"server.allowed_hosts lacks 'other.example'" in raised.value.response.body


def _calling(arguments, times):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return json.dumps({"messages": [{"role": "assistant", "tool_calls": [call] * times}]}).encode()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: b'{"messages": [' + b"[]," * 10 * MB + b"[]]}", "50000 lists"),
        (lambda: b'{"a": "\\\\", "prompt": [' + b'"ab",' * 6 * MB + b"1]}", "500000 strings"),
        (lambda: b'{"prompt": [' + b"1," * 15 * MB + b"1]}", "5000000 values and token ids"),
        (lambda: b'{"lora": [' + b"1," * MB + b"1]}", "500000 values"),
        (lambda: _calling("[" + "[]," * 10 * MB + "[]]", 1), "in the strings"),
        (lambda: _calling("[" + "[]," * 9999 + "[]]", 999), "in the strings"),
        (lambda: {"guided_json": "[" * 60_000} | HI, "in the strings"),
        (lambda: {"samplers": ";" * 30 * MB} | HI, "samplers has more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_would_swell_is_refused(capped, body, message):
    answer = post(capped, CHAT, body())
    assert answer.status_code == 400 and message in answer.text


_JSON = st.recursive(
    st.integers() | st.text('\\"[{,é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\"[{,'), inner),
)


@given(_JSON, st.integers(1, 9))
def test_what_is_in_strings_is_not_counted_however_it_arrives(value, step):
    def containers(x):
        if not isinstance(x, list | dict):
            return 0
        return 1 + sum(map(containers, x.values() if isinstance(x, dict) else x))

    text, meter = json.dumps(value).encode(), Meter()
    for at in range(0, len(text), step):
        meter.feed(text[at : at + step])
    assert meter.containers == containers(value)


def test_what_users_bring_is_within_the_limits(capped):
    code = 'print({"a": [1, 2]}, "\\\\")\n' * 100_000
    assert post(capped, CHAT, HI | {"user": code}).status_code == 200
    answer = post(capped, "/v1/completions", {"prompt": [[1] * 8192] * 512})
    assert answer.json()["error"]["code"] == "context_length_exceeded"


def test_stored_items_and_namespaces_cannot_be_multiplied(capped):
    first = post(capped, "/v1/responses", {"input": "forever", "max_output_tokens": 500}).json()
    again = [{"id": first["output"][0]["id"]}]
    assert "refers to exceed" in post(capped, "/v1/responses", {"input": again * 40_000}).text
    space = {"type": "namespace", "name": "a" * MB, "tools": [{"type": "function", "name": "f"}]}
    assert "over 256" in post(capped, "/v1/responses", {"input": "a", "tools": [space]}).text
    body = {"input": [{"type": "reasoning"}] * 45_000 + HI["messages"]}
    body["previous_response_id"] = post(capped, "/v1/responses", body).json()["id"]
    assert "conversation has more than 500000 values" in post(capped, "/v1/responses", body).text


def test_large_bodies_share_their_memory_and_crowd_out_no_small_one(capped):
    body = json.dumps(HI | {"user": "a" * 25 * MB}).encode()
    stored = post(capped, "/v1/responses", {"input": "hi", "metadata": {"a": "a" * 25 * MB}})
    chained = {"input": "hi", "previous_response_id": stored.json()["id"]}
    with capped.connect(head_of(CHAT, len(body)) + body[:-1]):
        for answer in [post(capped, CHAT, body), post(capped, "/v1/responses", chained)]:
            assert answer.status_code == 429 and "server.request_memory" in answer.text
        assert answers(capped)
    assert post(capped, CHAT, body).status_code == 200


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /" + b"a" * 70_000, 431),
        (HEALTH + b"a: " + b"a" * 70_000, 431),
        (HEALTH + b"a: a\r\n" * 300 + b"\r\n", 431),
        (b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\na:" + b"a" * MB, 431),
        (HEALTH + b"connection: close\r\ncookie: " + b"a" * 60_000 + b"\r\n\r\n", 200),
        (b"junk\r\n\r\n", 400),
    ],
    ids=["url", "value", "lines", "trailer", "cookie", "junk"],
)
def test_the_size_of_a_head(capped, data, status):
    client = capped.connect()
    with suppress(ConnectionError):
        client.sendall(data)
    assert until_closed(client).startswith(b"HTTP/1.1 %d" % status)


def test_slow_and_idle_clients_are_dropped_and_a_steady_one_is_not(capped):
    def drip(start, piece):
        client, deadline = capped.connect(start), time.monotonic() + 30
        with suppress(ConnectionError):
            while not select.select([client], [], [], 0.1)[0]:
                assert time.monotonic() < deadline
                client.sendall(next(piece, b""))
        return until_closed(client)[9:12]

    body = json.dumps({"prompt": "a"}).encode().ljust(40_000)
    steady = head_of("/tokenize", len(body)).replace(b"\r\n", b"\r\nconnection: close\r\n", 1)
    cases = [
        (b"", b"", 1, b""),
        (HEALTH + b"a: ", b"a" * 999, 1, b"408"),
        (head_of(CHAT, 999), b" " * 999, 1, b"408"),
        (steady, body, 1000, b"200"),
    ]
    with ThreadPoolExecutor(len(cases)) as clients:
        seen = [
            clients.submit(drip, start, iter([rest[i : i + n] for i in range(0, len(rest), n)]))
            for start, rest, n, _ in cases
        ]
    assert [future.result() for future in seen] == [case[-1] for case in cases]


def test_pipelined_requests_are_bounded_and_end_with_their_client(capped):
    last = HEALTH + b"connection: close\r\n\r\n"
    assert until_closed(capped.connect((HEALTH + b"\r\n") * 3 + last)).count(b" 200 OK") == 4
    assert until_closed(capped.connect((HEALTH + b"\r\n") * 999)).count(b" 200 OK") < 20
    body, before = json.dumps(FOREVER | {"n": 128, "stream": False}).encode(), capped.metric(LEFT)
    with capped.connect(head_of(CHAT, len(body)) + body + last):
        while not capped.metric("sequences_running"):
            time.sleep(0.02)
    capped.wait_until(LEFT, before + 1)


@pytest.mark.parametrize("pause", [0, 0.1])
def test_an_offer_of_http_2_is_declined_and_its_request_answered(capped, pause):
    body = json.dumps(HI).encode()
    offer = (
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n\r\n"
    )
    head = head_of(CHAT, len(body))[:-2] + offer
    whole, cut = (head + body) * 2 + HEALTH + b"connection: close\r\n\r\n", len(head)
    client = capped.connect(whole[:cut] if pause else whole)
    time.sleep(pause)
    client.sendall(whole[cut:] if pause else b"")
    answers = until_closed(client)
    assert (answers.count(b" 200 OK"), answers.count(HELLO.encode())) == (3, 2)


def test_a_client_that_never_reads_is_dropped(capped):
    before = capped.metric(LEFT)
    asked = {"max_tokens": 1500, "n": 4, "temperature": 0, "top_logprobs": 20}
    with never_reading(capped, FOREVER | asked):
        capped.wait_until(LEFT, before + 1)


def test_too_many_logprobs(capped):
    steps, completions = capped.metric("steps_total"), capped.client().completions
    for asked in [
        {"prompt": [[1] * 2000] * 5, "echo": True, "max_tokens": 0},
        {"prompt": "a", "n": 5, "max_tokens": 2000, "extra_body": {"ignore_eos": True}},
    ]:
        with pytest.raises(openai.BadRequestError, match="max_request_logprobs"):
            completions.create(model="m", logprobs=20, **asked)
    assert capped.metric("steps_total") == steps
    asked = FOREVER | {"stream": False, "n": 16, "temperature": 0, "top_logprobs": 20}
    assert "max_request_logprobs" in post(capped, CHAT, asked).text
    assert answers(capped)


def test_health_is_answered_while_many_logprobs_are_written(reciter, monkeypatch):
    """It is asked from within that work, which could not wait for it on the event loop."""
    spelt, statuses = Logprob.token.fget, []

    def token(logprob):
        statuses[:] = statuses or [client.get("/health").status_code]
        return spelt(logprob)

    monkeypatch.setattr(Logprob, "token", property(token))
    app = create_app(service_for(reciter._loaded), on_loopback=False)
    scored = {"prompt": [1] * 200, "max_tokens": 0}
    thresholds = gc.get_threshold()
    with TestClient(app) as client:
        for path, body in [
            (CHAT, FOREVER | {"stream": False, "max_tokens": 125, "n": 8, "top_logprobs": 20}),
            ("/v1/completions", scored | {"echo": True, "logprobs": 20}),
            ("/v1/completions", scored | {"echo": True, "logprobs": 20, "stream": True}),
            ("/v1/completions", scored | {"prompt_logprobs": 20, "stream": True}),
        ]:
            assert "logprob" in client.post(path, json=body).raise_for_status().text
            assert statuses.pop() == 200
    assert gc.get_threshold() == thresholds


def test_running_out_of_open_files(capped):
    """Last of the tests on this server."""
    with ExitStack() as idle:
        for _ in range(2 * FILES):
            idle.enter_context(capped.connect())
        assert answers(capped)
    pid, files = capped.process.pid, resource.RLIMIT_NOFILE
    assert resource.prlimit(pid, files, (3, FILES)) == (FILES, FILES)
    with suppress(OSError), capped.connect(HEALTH + b"\r\n") as client:
        client.settimeout(1)
        assert not client.recv(1)
    resource.prlimit(pid, files, (FILES, FILES))
    assert answers(capped)
    assert capped.log.read_text().count("out of open files") == 1
