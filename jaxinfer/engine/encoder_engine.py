"""An engine for a model without a KV cache, whose jobs wait for a step and need no scheduler."""

from collections import deque
from dataclasses import replace
from typing import Generic, TypeVar

from jaxinfer.engine.stats import Counters, Usage
from jaxinfer.engine.thread import EngineThread

R = TypeVar("R")
J = TypeVar("J")


class EncoderEngine(EngineThread[R], Generic[R, J]):
    def __init__(self, runner: R) -> None:
        self._counters, self._waiting, self._running = Counters(), deque[J](), list[J]()
        super().__init__(runner)

    @property
    def counters(self) -> Counters:
        return replace(self._counters)

    @property
    def usage(self) -> Usage:
        return Usage(len(self._running), len(self._waiting) + self._inbox.qsize())

    def close(self) -> None:
        """Also waits until the device's memory is free."""
        self.stop("the model has been closed")
        self.join()

    def _step(self, runner: R) -> None:
        """Runs some of those that wait."""
        raise NotImplementedError

    def _step_until_stopped(self, runner: R) -> None:
        while not self.stopped:
            self._read_inbox(wait=not self._waiting)
            if self._waiting and not self.stopped:
                self._step(runner)
