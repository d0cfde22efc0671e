"""Admission, safety and what an operator sees."""

import asyncio
import json
import socket
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from jaxinfer.cli.arguments import read_settings
from jaxinfer.loader.models import TextModel
from jaxinfer.runtime.runner import Runner
from jaxinfer.serve import wire
from jaxinfer.serve.app import create_app
from tests.serve.conftest import KEY, refused, service_for, serving
from tests.serve.test_openai import HI
from tests.support.scripted import HELLO

DEEP = json.loads("[" * 70 + "]" * 70)
FOREVER = {"messages": [{"role": "user", "content": "forever"}], "stream": True}


@contextmanager
def never_reading(server, body):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        text = json.dumps(body)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\n"
        client.sendall(f"{head}content-length: {len(text)}\r\n\r\n{text}".encode())
        yield


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(scripted, tmp_path):
    room = ["engine.max_concurrency=1", "engine.max_pending_requests=1", "engine.max_context=32768"]
    with serving(scripted, tmp_path / "log", "server.model_id=m", *room) as server:
        chat, messages = server.client().chat.completions, server.anthropic().messages
        with never_reading(server, FOREVER | {"n": 8}):
            server.wait_until("sequences_running", 1)
            with never_reading(server, HI | {"n": 100}):
                server.wait_until("sequences_waiting", 104, within=4)
                with refused(openai.RateLimitError, "server_overloaded"):
                    chat.create(**HI)
                with pytest.raises(anthropic.OverloadedError):
                    messages.create(**HI, max_tokens=9)
            server.wait_until("sequences_waiting", 4, within=3)
        for name in ("sequences_waiting", "sequences_running", "kv_cache_usage_ratio"):
            server.wait_until(name, 0)
        assert chat.create(**HI).choices[0].message.content == HELLO


def test_a_request_that_waits_too_long_is_refused_before_any_stream(guarded):
    with never_reading(guarded, FOREVER | {"n": 8}):
        guarded.wait_until("sequences_running", 1)
        with refused(openai.InternalServerError, "request_queue_timeout"):
            guarded.client(KEY).chat.completions.create(**HI, stream=True)
        with pytest.raises(anthropic.APIStatusError, check=lambda error: error.status_code == 504):
            guarded.anthropic(KEY).messages.create(**HI, max_tokens=9)
    guarded.wait_until("sequences_waiting", 0)


def test_a_slow_reader_stalls_nobody(server):
    before = server.metric("generated_tokens_total")
    with never_reading(
        server, FOREVER | {"max_tokens": 1500, "n": 4, "temperature": 0, "top_logprobs": 20}
    ):
        server.wait_until("generated_tokens_total", before + 6000)  # 9 MB, more than sockets hold
        assert server.client().chat.completions.create(**HI).choices[0].message.content == HELLO


def test_the_key_guards_all_but_health_and_the_page_and_is_not_logged(guarded):
    with refused(openai.AuthenticationError, "invalid_api_key"):
        guarded.client("wrong").models.list()
    with pytest.raises(
        anthropic.AuthenticationError, check=lambda e: e.type == "authentication_error"
    ):
        guarded.anthropic("wrong").messages.count_tokens(**HI)
    assert guarded.anthropic(KEY).messages.count_tokens(**HI).input_tokens
    statuses = [
        httpx.get(guarded.url + path).status_code for path in ("/health", "/", "/metrics", "/no")
    ]
    assert statuses == [200, 200, 401, 401]
    assert guarded.metric('requests_total{route="",status="401"}') >= 4
    assert "server.api_key = configured (JAXINFER_API_KEY)" in guarded.log.read_text()
    assert KEY not in guarded.log.read_text() + guarded.log.with_name("events.jsonl").read_text()


def test_other_sites_pages_are_kept_out_unless_cors_is_on(guarded, server):
    preflight = {"origin": "http://localhost:1", "access-control-request-method": "POST"}
    on, off = (
        httpx.options(f"{s.url}/v1/chat/completions", headers=preflight) for s in (guarded, server)
    )
    assert on.headers["access-control-allow-origin"] == "*"
    assert "access-control-allow-origin" not in off.headers
    form = {"origin": "http://localhost:1", "content-type": "text/plain"}
    assert (
        httpx.post(
            f"{server.url}/v1/chat/completions", content=json.dumps(HI), headers=form
        ).status_code
        == 415
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_limit(guarded, chunked):
    body = iter([b" " * 2000] * 2) if chunked else b" " * 4000
    url, headers = f"{guarded.url}/v1/chat/completions", {"x-api-key": KEY}
    assert httpx.post(url, content=body, headers=headers).status_code == 413


def test_the_limits_on_a_bodys_shape(server):
    for value, message in [([[]] * 50_001, "more than 50000"), (DEEP, "more than 64 deep")]:
        assert message in httpx.post(f"{server.url}/v1/responses", json={"input": value}).text


def test_a_warning_beyond_loopback_with_no_key(command, caplog, tmp_path):
    for flags, warns in [([], False), (["--set=server.host=0.0.0.0"], True)]:
        assert command("serve", tmp_path, "--port=0", *flags)[0] == 2
        assert ("set server.api_key" in caplog.text) == warns


def test_request_ids_the_journal_and_metrics(guarded):
    def post(id, **more):
        headers = {"x-api-key": KEY, "x-request-id": id}
        return httpx.post(f"{guarded.url}/v1/chat/completions", json=HI | more, headers=headers)

    assert [post("good").headers["x-request-id"], post("bad", top_p=2).status_code] == ["good", 400]
    assert post('"{}"').headers["request-id"].startswith("req_")
    text = httpx.get(f"{guarded.url}/metrics", headers={"x-api-key": KEY}).text
    values = {
        s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples
    }
    assert all(
        values[f"jaxinfer_{name}_seconds_sum"] > 0
        for name in ("time_to_first_token", "time_per_token", "queue")
    )
    assert guarded.metric('requests_total{route="/v1/chat/completions",status="400"}') >= 1

    guarded.wait_for("requests a step")
    lines = guarded.log.with_name("events.jsonl").read_text()
    events = list(map(json.loads, lines.splitlines()))
    assert [event["event"] for event in events[:2]] == ["startup_config", "server_start"]
    start, done, rejected = (event for event in events if event.get("id") in ("good", "bad"))
    assert (start["event"], done["completion_tokens"], rejected["status"]) == (
        "request_start",
        14,
        400,
    )
    assert "Hello" not in lines


def test_a_dead_engine_fails_its_requests_and_health_at_once(scripted, monkeypatch):
    service = service_for(TextModel(read_settings(scripted, []), compile_all=False))
    monkeypatch.setattr(Runner, "_launch", lambda *_: 1 / 0)
    with TestClient(create_app(service, on_loopback=False)) as client:
        assert client.get("/health").status_code == 200
        assert "engine_stopped" in client.post("/v1/chat/completions", json=FOREVER).text
        assert client.post("/v1/chat/completions", json=FOREVER).status_code == 503
        assert client.get("/health").status_code == 503


def test_an_idle_stream_is_kept_alive(monkeypatch):
    async def run():
        sent, beat = [], asyncio.Event()

        async def events():
            await beat.wait()
            yield b"data"

        async def send(message):
            sent.append(message.get("body"))
            if message.get("body"):
                beat.set()

        await asyncio.wait_for(wire.EventStream(events())({}, None, send), 30)
        return sent

    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    assert list(dict.fromkeys(asyncio.run(run()))) == [None, b": keep-alive\n\n", b"data", b""]


def test_bench_against_a_url(command, server, guarded):
    flags = ["--requests=12", "--rate=200", "--prompt-tokens=20", "--tokens=30"]
    report = json.loads(command("bench", "m", f"--url={server.url}/v1", *flags, "--json")[1])
    assert (report["completed"], report["failed"]) == (12, 0)
    assert report["output_tokens_per_s"] * report["seconds"] == pytest.approx(360)
    assert 0 < report["time_to_first_token_s"]["p50"] < report["latency_s"]["p99"]
    assert "time per token" in command("bench", "m", f"--url={server.url}/v1", *flags)[1]
    code, _, err = command("bench", "m", f"--url={guarded.url}/v1", *flags)
    assert (code, "401" in err) == (2, True)
