"""The engine for a model that pools. A step takes texts from each waiting request in turn."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from jaxinfer.engine.encoder_engine import EncoderEngine
from jaxinfer.errors import EngineError, EngineStopped
from jaxinfer.platform.device import own_semantics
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


class PoolingEngine(EncoderEngine[PoolingRunner, _Job]):
    def __init__(self, runner: PoolingRunner) -> None:
        self.plan, self._lone = runner.encoder, threading.Lock()
        super().__init__(runner)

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
                with own_semantics():
                    vectors = runner.step(texts)
                if np.isfinite(vectors).all():
                    return vectors.copy()
                raise EngineError(_NOT_FINITE)
            finally:
                self._lone.release()
        outcome = self.submit(texts)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # as at Ctrl-C

    def _take(self) -> list[int]:
        """Fills a step, and gives each text's index in its job. One that does not fit is next."""
        room, tokens, waiting, indices = self.plan.step_tokens, 0, self._waiting, list[int]()
        (most,) = self.plan.rows_of(room)
        while waiting and len(indices) < most:
            job = waiting[0]
            if job.outcome.done():
                waiting.popleft()
                continue
            if tokens and tokens + len(job.texts[job.taken].ids) > room:
                break
            self._running.append(waiting.popleft())
            indices.append(job.taken)
            tokens, job.taken = tokens + len(job.texts[job.taken].ids), job.taken + 1
            waiting.extend([job] * (job.taken < len(job.texts)))
        return indices

    def _step(self, runner: PoolingRunner) -> None:
        if not (indices := self._take()):
            return
        taken = list(zip(self._running, indices, strict=True))
        vectors = runner.step(texts := [job.texts[index] for job, index in taken])
        self._running = []
        self._counters.steps += 1
        self._counters.rows += len(texts)
        self._counters.prefill_tokens += sum(len(text.ids) for text in texts)
        for (job, index), vector in zip(taken, vectors, strict=True):
            job.vectors[index] = vector
            if not np.isfinite(vector).all():
                job.end(EngineError(_NOT_FINITE))
            elif index == len(job.texts) - 1:
                job.end()

    def _fail_all(self) -> None:
        for job in (*self._waiting, *self._running):
            job.end(EngineStopped(self.stopped))
