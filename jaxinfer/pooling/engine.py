"""The engine for a model that pools. A step takes texts from each waiting request in turn."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from jaxinfer.engine.stats import Counters, Usage
from jaxinfer.engine.thread import EngineThread
from jaxinfer.errors import EngineError, EngineStopped
from jaxinfer.runtime.encoders.pooling import PoolingRunner, Text

Vectors = NDArray[np.float32]

_NOT_FINITE = "the model gave values that are not finite"


@dataclass(eq=False)
class _Job:
    texts: Sequence[Text]
    vectors: Vectors
    taken: int = 0
    outcome: Future[Vectors] = field(default_factory=Future)

    def end(self, error: Exception | None = None) -> None:
        if not self.outcome.done() and self.outcome.set_running_or_notify_cancel():
            self.outcome.set_exception(error) if error else self.outcome.set_result(self.vectors)


class PoolingEngine(EngineThread[PoolingRunner]):
    def __init__(self, runner: PoolingRunner) -> None:
        self.plan, self._counters = runner.encoder, Counters()
        self._waiting, self._lone = deque[_Job](), threading.Lock()
        self._running: list[tuple[_Job, int]] = []
        super().__init__(runner)

    @property
    def counters(self) -> Counters:
        return replace(self._counters)

    @property
    def usage(self) -> Usage:
        return Usage(len(self._running), len(self._waiting) + self._inbox.qsize())

    def submit(self, texts: Sequence[Text]) -> Future[Vectors]:
        """Cancelling the future drops the texts that have not run."""
        job = _Job(texts, np.empty((len(texts), self.plan.network.pooler.width), np.float32))
        self._post(partial(self._waiting.append, job) if texts else job.end)
        return job.outcome

    def run(self, texts: Sequence[Text]) -> Vectors:
        """A lone query runs on this thread, as waking another takes a good part of its time."""
        runner, is_lone = self._runner, len(texts) == 1 and not any(self.usage)
        if runner and is_lone and not self.stopped and self._lone.acquire(blocking=False):
            try:
                if np.isfinite(vectors := runner.step(texts)).all():
                    return vectors.copy()
                raise EngineError(_NOT_FINITE)
            finally:
                self._lone.release()
        outcome = self.submit(texts)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # as at Ctrl-C

    def close(self) -> None:
        """Also waits until the device's memory is free."""
        self.stop("the model has been closed")
        self.join()

    def _step_until_stopped(self, runner: PoolingRunner) -> None:
        while not self.stopped:
            self._read_inbox(wait=not self._waiting)
            if not self.stopped and (tokens := self._take()):
                self._step(runner, tokens)

    def _take(self) -> int:
        """Fills a step, and gives its tokens. A job whose text does not fit is next."""
        room, tokens, waiting = self.plan.step_tokens, 0, self._waiting
        (most,) = self.plan.rows_of(room)
        while waiting and len(self._running) < most:
            job = waiting[0]
            if job.outcome.done():
                waiting.popleft()
                continue
            if tokens and tokens + len(job.texts[job.taken].ids) > room:
                break
            self._running.append((waiting.popleft(), job.taken))
            tokens, job.taken = tokens + len(job.texts[job.taken].ids), job.taken + 1
            waiting.extend([job] * (job.taken < len(job.texts)))
        return tokens

    def _step(self, runner: PoolingRunner, tokens: int) -> None:
        vectors = runner.step([job.texts[index] for job, index in self._running])
        done, self._running = self._running, []
        self._counters.steps += 1
        self._counters.rows += len(done)
        self._counters.prefill_tokens += tokens
        are_finite = np.isfinite(vectors).min(axis=1)
        for (job, index), vector, is_finite in zip(done, vectors, are_finite, strict=True):
            job.vectors[index] = vector
            if not is_finite:
                job.end(EngineError(_NOT_FINITE))
            elif index == len(job.texts) - 1:
                job.end()

    def _fail_all(self) -> None:
        for job in (*self._waiting, *(job for job, _ in self._running)):
            job.end(EngineStopped(self.stopped))
