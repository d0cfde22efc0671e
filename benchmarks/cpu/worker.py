"""Each contender stays loaded in a process of its own, and takes turns at the same work."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple, Self

_PREFIX = "answer "  # libraries print to stdout too

Figures = dict[str, float]  # "prefill" and "decode" are tokens a second, of all requests together


class Work(NamedTuple):
    prompt: int
    tokens: int  # that each request decodes after it
    requests: int = 1


def answer(description: str, measure: Callable[[Work], Figures]) -> None:
    """The worker's side: measures each line of stdin."""
    measure(Work(64, 4))  # brings the weights into memory
    print(_PREFIX + json.dumps(description), flush=True)
    for line in sys.stdin:
        print(_PREFIX + json.dumps(measure(Work(*json.loads(line)))), flush=True)


class Worker:
    def __init__(self, module: str, *arguments: object, python: object = sys.executable) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [str(python), "-m", f"benchmarks.cpu.{module}", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.description = str(self._read())

    def measure(self, work: Work) -> Figures:
        time.sleep(0.2)  # the last one's threads may still be spinning
        print(json.dumps(work), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> Figures:
        for line in self._process.stdout or ():
            if line.startswith(_PREFIX):
                return json.loads(line.removeprefix(_PREFIX))
        self._log.seek(0)
        sys.exit(self._log.read()[-2000:])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        self._log.close()
