"""A client's grammar holds up no other request, and goes when the client does."""

import json
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil

from tests.text.test_bounds import ENDLESS, chained_lark


def complete(server, **fields):
    body = {"prompt": "a", "max_tokens": 2} | fields
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)


def test_a_grammar_that_overflows_the_stack_is_a_bad_request(server):
    refusal = complete(server, grammar=chained_lark(45_000))
    assert refusal.status_code == 400
    assert "too deeply" in refusal.json()["error"]["message"]
    assert complete(server, regex="b").json()["choices"][0]["text"] == "b"


def test_slow_grammars_block_nothing_and_stop_when_their_clients_leave(server):
    address, body = urlsplit(server.url), json.dumps({"prompt": "a", "grammar": ENDLESS})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    process = psutil.Process(server.process.pid)
    with ExitStack() as clients:
        for _ in range(8):
            client = socket.create_connection((address.hostname, address.port))
            clients.enter_context(client).sendall((head + body).encode())
        assert complete(server).status_code == 200
        assert complete(server, regex="b").status_code == 200
    time.sleep(1)  # of the ten that they would take
    assert psutil.STATUS_RUNNING not in [part.status() for part in process.children(recursive=True)]
