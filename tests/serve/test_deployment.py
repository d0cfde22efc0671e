"""What an orchestrator, a proxy and an operator's tools meet."""

import json
import logging
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import jsonschema
import pytest
from openapi_spec_validator import validate
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import jaxinfer
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.rejections import RejectionLog, cause_of
from tests.conftest import ROOT
from tests.serve.conftest import KEY, Server, serving
from tests.serve.test_limits import HEALTH, until_closed
from tests.serve.test_openai import HI
from tests.serve.test_operation import FOREVER
from tests.support.programs import find_program
from tests.support.scripted import HELLO

CHAT = "/v1/chat/completions"
SECRET = "my diagnosis"

# The model loads once a line has come on stdin, and with none it fails.
HELD = """
import sys
from jaxinfer.cli import main
from jaxinfer.errors import ModelError
from jaxinfer.serve.served import Served

def load(settings, load=Served.load):
    if not sys.stdin.readline():
        raise ModelError("it is broken")
    return load(settings)

Served.load = load
main(["serve", *sys.argv[1:], "--port=0"])
"""


@contextmanager
def starting(model, log, *settings):
    flags = [f"--set={its}" for its in ["server.model_id=m", "engine.max_context=2048", *settings]]
    command = [sys.executable, "-c", HELD, model, *flags]
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=file) as process,
        ThreadPoolExecutor(1) as client,
    ):
        try:
            server = Server(process, log)
            server.url = server.wait_for(r"Starting at (\S+)\n")[1]
            waiting = client.submit(httpx.post, server.url + CHAT, json=HI, timeout=120)
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            yield server, waiting
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()


def test_probes_are_answered_while_it_starts_and_other_requests_wait(scripted, tmp_path):
    def probes():
        answers = (httpx.get(server.url + path) for path in ("/health", "/livez"))
        return [(answer.status_code, answer.json()["status"]) for answer in answers]

    timeouts = "server.read_timeout=200ms", "server.idle_timeout=2s"
    with starting(scripted, tmp_path / "log", *timeouts) as (server, waiting):
        assert probes() == [(503, "starting"), (200, "ok")]
        assert httpx.get(f"{server.url}/version").json() == {"version": jaxinfer.__version__}
        assert httpx.get(server.url).is_success and not waiting.done()
        os.write(server.process.stdin.fileno(), b"\n")
        assert waiting.result().json()["choices"][0]["message"]["content"] == HELLO
        assert probes() == [(200, "ok")] * 2

        idle, slow = (server.connect(HEALTH + b"\r\n") for _ in range(2))
        time.sleep(1)
        idle.sendall(HEALTH + b"\r\n")
        slow.sendall(HEALTH)
        assert re.findall(rb"HTTP/1.1 (\d+)", until_closed(slow)) == [b"200", b"408"]
        assert re.findall(rb"HTTP/1.1 (\d+)", until_closed(idle)) == [b"200", b"200"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("status", [2, -signal.SIGTERM])
def test_a_start_that_fails_or_is_stopped_refuses_those_who_wait(scripted, tmp_path, status):
    with starting(scripted, tmp_path / "log") as (server, waiting):
        server.process.terminate() if status < 0 else server.process.stdin.close()
        assert waiting.result().json()["error"]["code"] == "model_unavailable"
        assert server.process.wait(20) == status


@pytest.mark.exhaustive
def test_an_idle_connection_outlasts_uvicorns_five_seconds(server):
    with server.connect(HEALTH + b"\r\n") as client:
        time.sleep(7)
        client.sendall(HEALTH + b"connection: close\r\n\r\n")
        assert until_closed(client).count(b"200 OK") == 2


@pytest.mark.exhaustive
def test_a_context_outlives_the_unloading_of_its_model(scripted, tmp_path):
    settings = ["engine.max_context=2048", "server.unload_after=1s"]
    settings += ["context_cache.disk_capacity=1GiB", f"context_cache.disk_path={tmp_path}"]
    with serving(scripted, tmp_path / "log", *settings) as server:
        for cached in (0, 199):
            server.wait_for("Unloaded", after=len(server.log.read_text()) * bool(cached))
            body = {"prompt": [7] * 200, "max_tokens": 1}
            usage = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).json()[
                "usage"
            ]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached
        assert server.metric("disk_restored_blocks_total") == 4
        assert server.metric("disk_cache_bytes") > server.metric("disk_errors_total") == 0


def test_openapi_is_valid_and_tells_good_requests_from_bad_as_the_server_does(server, guarded):
    validate(document := httpx.get(f"{server.url}/openapi.json").json())
    for path, good, bad in [
        (CHAT, HI | {"max_tokens": 1}, HI | {"stream": "yes"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}, {"prompt": "a", "echo": []}),
        ("/v1/responses", {"input": "a", "store": False}, {"input": 1}),
        ("/v1/messages", HI | {"max_tokens": 1}, {"model": "m", "max_tokens": 1}),
        ("/tokenize", {"prompt": "a"}, {}),
        ("/tokenize", HI, {"messages": []}),
        ("/detokenize", {"tokens": [1]}, {"tokens": [-1]}),
    ]:
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        validator = jsonschema.Draft202012Validator(document | schema["schema"])
        for body, is_good in [(good, True), (bad, False)]:
            assert validator.is_valid(body) == is_good, body
            assert httpx.post(server.url + path, json=body).is_success == is_good, body

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            is_open = httpx.request(method, guarded.url + path).status_code != 401
            assert is_open == (operation.get("security") == []), path
            assert ("requestBody" in operation) == (method == "post"), path


@pytest.mark.parametrize(
    ("path", "body", "line"),
    [
        (CHAT, HI | {"top_p": 2}, "400: top_p"),
        (CHAT, HI | {"model": SECRET}, "404 model_not_found: the model … is not served here"),
        (CHAT, {"messages": SECRET}, "400: Expected `array`, got `str` - at `messages`"),
        (CHAT, HI | {"reasoning_effort": SECRET}, "400: reasoning_effort"),
        (CHAT, HI | {"guided_regex": f"({SECRET}"}, "400: regex: …"),
        (CHAT, HI | {"guided_json": {"type": SECRET}}, "400: json_schema: …"),
        ("/v1/completions", {"prompt": SECRET * 200}, "400 context_length_exceeded: the prompt"),
        ("/v1/embeddings", {"input": "a", "encoding_format": SECRET}, "400: Invalid value …"),
        ("/chat/completions", HI, "404: Not Found"),
    ],
)
def test_a_rejection_is_logged_with_its_cause_and_none_of_its_text(server, path, body, line):
    id = httpx.post(server.url + path, json=body).headers["x-request-id"]
    assert server.wait_for(f"WARNING Rejected {id} POST {path} with (.*)\n")[1].startswith(line)
    assert "diagnosis" not in server.log.read_text()


def test_rejections_before_any_route_are_logged_too(guarded, server):
    httpx.get(f"{guarded.url}/a%0AERROR%1B?key=wrong-key", headers={"x-api-key": "wrong-key"})
    guarded.wait_for(r"GET /a\\nERROR\\x1b with 401 invalid_api_key: the API key is missing")
    assert "wrong-key" not in guarded.log.read_text()
    until_closed(server.connect(b"nonsense\r\n\r\n"))
    server.wait_for("Rejected with 400: the request is not valid HTTP")
    with pytest.raises(InvalidStatus):
        connect(f"ws{server.url[4:]}/v1/realtime")
    server.wait_for("/v1/realtime with 400")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (f"the chat template refused the messages: Expected `a` {SECRET}", "the chat template"),
        (f"""{"it's " + SECRET!r} is not a token id""", "… is not a token id"),
        (f"""{SECRET + '"' + "'" + SECRET!r} isn't the model's""", "… isn't the model's"),
        (f"{SECRET * 9!r:.60} is not a token id", "…"),
    ],
)
def test_what_a_message_quotes_is_left_out(message, cause):
    logged = cause_of(Failure(400, None, message))
    assert logged.startswith(cause) and "diagnosis" not in logged


def test_a_flood_of_rejections_is_cut_short(caplog):
    rejections = RejectionLog()
    with caplog.at_level(logging.WARNING, "jaxinfer"):
        for _ in range(1000):
            rejections.write(Failure(400, None, "wrong"), {})
    assert caplog.text.count("Rejected") == 100 and "only counted" in caplog.text


@contextmanager
def behind_nginx(server, folder):
    """With deploy/nginx.conf, in which only the addresses and the certificate's place change."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", folder / "fullchain.pem", "-keyout", folder / "privkey.pem"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run(["openssl", "req", "-x509", *key, *subject, *files], check=True)
    site = (ROOT / "deploy" / "nginx.conf").read_text()
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}")
    site = site.replace("127.0.0.1:8080", server.url.removeprefix("http://"))
    site = site.replace("/etc/ssl/jaxinfer", str(folder))
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    own = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    (config := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log off; {own}\n{site}}}"
    )
    with subprocess.Popen([find_program("nginx"), "-e", "stderr", "-c", config]) as nginx:
        try:
            while not (folder / "pid").exists():
                assert nginx.poll() is None
                time.sleep(0.02)
            yield f"127.0.0.1:{port}", ssl.create_default_context(cafile=folder / "fullchain.pem")
        finally:
            nginx.terminate()


@pytest.mark.needs("nginx", "openssl")
def test_the_proxy_passes_streams_large_bodies_and_websockets(guarded, server, tmp_path):
    (first := tmp_path / "guarded").mkdir()
    with behind_nginx(guarded, first) as (address, tls):
        asked = {"json": FOREVER, "headers": {"x-api-key": KEY}, "verify": tls}
        with httpx.stream("POST", f"https://{address}{CHAT}", **asked) as stream:
            lines = stream.iter_lines()
            assert any("la " in line for line in lines)
            assert guarded.metric("sequences_running") == 1
        guarded.wait_for("0 running", after=len(guarded.log.read_text()))
        assert guarded.metric(f'requests_total{{route="{CHAT}",status="499"}}')

    with behind_nginx(server, tmp_path) as (address, tls):
        url, origin = f"https://{address}", {"origin": f"https://{address}"}
        large = httpx.post(url + CHAT, json=HI | {"unknown": "a" * 2**22}, verify=tls)
        assert large.json()["choices"][0]["message"]["content"] == HELLO
        upload = httpx.post(
            f"{url}/v1/audio/transcriptions", files={"file": b"a"}, headers=origin, verify=tls
        )
        with pytest.raises(InvalidStatus) as raised:
            connect(f"wss://{address}/v1/realtime", ssl=tls, additional_headers=origin)
        refusals = upload.json(), json.loads(raised.value.response.body)
        for refusal in refusals:  # by the route itself, and not for the origin
            assert "not a speech model" in refusal["error"]["message"]


def test_the_alerts_use_metrics_that_the_server_has(server):
    used = set(re.findall(r"jaxinfer_\w+", (ROOT / "deploy" / "alerts.yml").read_text()))
    httpx.get(f"{server.url}/health")
    assert used and used <= set(re.findall(r"\w+", httpx.get(f"{server.url}/metrics").text))
