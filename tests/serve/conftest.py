import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from tests.conftest import ROOT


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
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)


@contextmanager
def serving(model, log, *settings):
    flags = [f"--set={s}" for s in ["server.port=0", "logging.stats_interval=200ms", *settings]]
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxinfer.serve", model, *flags],
            stderr=file,
            env=os.environ | {"JAX_LOG_COMPILES": "1"},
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
def quickstart(tmp_path_factory):
    with serving(ROOT / "configs" / "quickstart.toml", tmp_path_factory.mktemp("log") / "log") as s:
        yield s


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    settings = ["api_key=hunter2", "model_id=small", "cors=true", "max_request_size=2KiB"]
    log = tmp_path_factory.mktemp("log") / "log"
    with serving(tiny, log, *(f"server.{setting}" for setting in settings)) as server:
        yield server
