import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from jaxinfer.serve.journal import Journal
from jaxinfer.serve.models import Models
from jaxinfer.serve.served import Served
from jaxinfer.serve.service import Service
from tests.conftest import ROOT

KEY = "hunter2"


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def wait_for(self, pattern, after=0):
        deadline = time.monotonic() + 300
        while not (match := re.search(pattern, self.log.read_text()[after:])):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return match

    def client(self, key="none"):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
        )

    def anthropic(self, key="none"):
        return anthropic.Anthropic(
            base_url=self.url,
            api_key=key,
            max_retries=0,
            timeout=60,
            _strict_response_validation=True,
        )

    def connect(self, data=b""):
        client = socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 60)
        client.sendall(data)
        return client

    def memory(self, kind):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{kind}:\s*(\d+)", status)[1])

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics", headers={"x-api-key": KEY}).text
        found = re.search(rf"^jaxinfer_{re.escape(name)} (.*)", text, re.MULTILINE)
        return 0 if not found and name.startswith("requests_total") else float(found[1])

    def wait_until(self, name, value, within=0):
        deadline = time.monotonic() + 120
        while abs(self.metric(name) - value) > within:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.02)


def service_for(loaded):
    return Service.of(Models.alone(Served(loaded), Journal(None)), Journal(None))


def refused(kind, code):
    return pytest.raises(kind, check=lambda error: error.code == code)


@contextmanager
def serving(model, log, *settings, through=(), **environment):
    flags = [f"--set={s}" for s in ["server.port=0", "logging.stats_interval=200ms", *settings]]
    with log.open("w") as file:
        process = subprocess.Popen(
            [*through, sys.executable, "-m", "jaxinfer.serve", model, *flags],
            stderr=file,
            env=os.environ | {"JAX_LOG_COMPILES": "1"} | environment,
        )
    try:
        server = Server(process, log)
        server.url = server.wait_for(r"Ready at (\S+)/v1")[1]
        yield server
    finally:
        process.terminate()
        process.wait(60)
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def quickstart(smollm, tmp_path_factory):
    with serving(ROOT / "configs" / "quickstart.toml", tmp_path_factory.mktemp("log") / "log") as s:
        yield s


@pytest.fixture(scope="session")
def server(scripted, tmp_path_factory):
    """Of the model that recites."""
    log = tmp_path_factory.mktemp("log") / "log"
    settings = [
        "server.model_id=m",
        "server.responses.max_records=4",
        "server.responses.max_size=64KiB",
    ]
    with serving(scripted, log, *settings, "engine.max_context=2048") as started:
        yield started


@pytest.fixture(scope="session")
def guarded(scripted, tmp_path_factory):
    """With a key, and room for one request to run and one to wait."""
    folder = tmp_path_factory.mktemp("log")
    settings = ["server.model_id=m", "server.cors=true", "server.max_request_size=2KiB"]
    settings += [
        "engine.max_concurrency=1",
        "engine.max_pending_requests=1",
        "engine.max_context=32768",
    ]
    settings += ["engine.pending_timeout=3s", f"logging.request_jsonl={folder / 'events.jsonl'}"]
    with serving(scripted, folder / "log", *settings, JAXINFER_API_KEY=KEY) as started:
        yield started
