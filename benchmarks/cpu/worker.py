"""Each contender stays loaded in a process of its own, and takes turns at the same work."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

_PREFIX = "answer "  # libraries print to stdout too

Figures = dict[str, float]  # "prefill" and "decode" are tokens a second, of all requests together


class Work(NamedTuple):
    prompt: int
    tokens: int  # that each request decodes after it
    requests: int = 1


def ratio_by_round(above: list[Figures], below: list[Figures], figure: str) -> str:
    """Of each round by itself, as a shared machine's speed drifts."""
    return with_range([a[figure] / b[figure] for a, b in zip(above, below, strict=True)])


def with_range(each: Sequence[float]) -> str:
    return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


def serve(description: str, measure: Callable[..., Figures]) -> None:
    """The worker's side: each line of stdin has the arguments of a measurement."""
    print(_PREFIX + json.dumps(description), flush=True)
    for line in sys.stdin:
        print(_PREFIX + json.dumps(measure(*json.loads(line))), flush=True)


def answer(description: str, measure: Callable[[Work], Figures]) -> None:
    """`serve`, for a language model."""
    measure(Work(64, 4))  # brings the weights into memory
    serve(description, lambda *work: measure(Work(*work)))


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

    def measure(self, work: Sequence[object]) -> Figures:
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
