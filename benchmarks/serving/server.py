"""A real jaxinfer server on loopback, for as long as a benchmark needs it."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Running(NamedTuple):
    url: str  # ends in /v1
    pid: int
    log: list[str]  # grows while it runs


@contextmanager
def serving(model: object, *settings: str) -> Iterator[Running]:
    flags = [f"--set={setting}" for setting in ["server.port=0", *settings]]
    command = [sys.executable, "-m", "jaxinfer.serve", str(model), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = iter(process.stderr or ())
        log: list[str] = []
        reading = threading.Thread(target=log.extend, args=[lines])
        try:
            for line in lines:
                log.append(line)
                if "Ready at" in line:
                    break
            else:
                sys.exit("".join(log[-20:]))
            reading.start()
            yield Running(line.split()[-1], process.pid, log)
        finally:
            process.terminate()
            if reading.is_alive():
                reading.join()
