"""Each setting that llama.cpp's own server reports acts, is harmless, or is refused by name."""

import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from jaxinfer.serve import fields
from tests.serve.test_openai import HI
from tests.support.gguf_files import save_gguf
from tests.support.programs import find_program

ACTS = """
    seed temperature top_k top_p min_p repeat_last_n repeat_penalty presence_penalty stream n_probs
    frequency_penalty max_tokens n_predict ignore_eos samplers stop logit_bias grammar
"""
HARMLESS = {
    "they tune what is refused unless it is off": """dynatemp_exponent xtc_threshold dry_base
        dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat_tau mirostat_eta
        adaptive_decay grammar_triggers""",
    "a full context ends the reply, and is never shifted": "n_keep n_discard",
    "speed, and figures on it": "speculative backend_sampling timings_per_token",
    "reasoning always has a field of its own": "reasoning_format reasoning_in_content",
    "the template decides it": "chat_format",
}


@pytest.fixture(scope="module")
def reported(tiny, tmp_path_factory):
    """Its defaults, and the longer list that comes with a reply."""
    program = find_program("llama-server")
    home = tmp_path_factory.mktemp("llama")
    model = save_gguf(tiny, home / "a.gguf", edit=lambda writer: writer.add_token_merges(["a b"]))
    command = [program, "--model", model, "--host", "a.sock", "--threads", "1", "--offline"]
    transport = httpx.HTTPTransport(uds=str(home / "a.sock"))
    with (
        subprocess.Popen(command, cwd=home, env={"HOME": str(home)}) as process,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=60) as client,
    ):
        try:
            deadline = time.monotonic() + 60
            while not is_ready(client):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            defaults = client.get("/props").json()["default_generation_settings"]["params"]
            # The grammar keeps a random model's reply valid text.
            reply = client.post(
                "/completion", json={"prompt": "x", "n_predict": 1, "grammar": 'root ::= "a"'}
            ).json()
            return defaults, reply["generation_settings"]
        finally:
            process.kill()


def is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success


def test_every_setting_is_accounted_for(reported):
    listed = [*ACTS.split(), *" ".join(HARMLESS.values()).split(), *fields.COMPLETIONS]
    known = {name.partition(".")[0] for name in listed}
    assert {name.partition(".")[0] for settings in reported for name in settings} <= known


@pytest.mark.parametrize(
    ("route", "body"), [("chat/completions", HI), ("completions", {"prompt": "a"})]
)
def test_a_client_may_send_its_defaults(server, reported, route, body):
    asked = reported[0] | body | {"n_predict": 2, "stream": False, "ignore_eos": True}
    reply = httpx.post(f"{server.url}/v1/{route}", json=asked | {"grammar": "", "logit_bias": []})
    assert reply.is_success, reply.text
    assert reply.json()["usage"]["completion_tokens"] == 2
