"""The engine for a conformer, which has no pages: a step takes the stretches that are waiting."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from jaxinfer.engine.stats import Counters, Usage
from jaxinfer.engine.thread import EngineThread
from jaxinfer.errors import EngineError, EngineStopped
from jaxinfer.runtime.encoders.conformer import Carried, ConformerRunner, Row
from jaxinfer.runtime.encoders.transducers import Emitted


@dataclass(eq=False)
class _Job:
    row: Row
    carried: Carried | None
    length: int  # once padded
    outcome: Future[tuple[Emitted, Carried]] = field(default_factory=Future)


class ConformerEngine(EngineThread[ConformerRunner]):
    def __init__(self, runner: ConformerRunner) -> None:
        self.plan, self._counters = runner.encoder, Counters()
        self._running: list[_Job] = []
        self._waiting: list[_Job] = []
        super().__init__(runner)

    @property
    def counters(self) -> Counters:
        return replace(self._counters)

    @property
    def usage(self) -> Usage:
        return Usage(len(self._running), len(self._waiting) + self._inbox.qsize())

    def run(self, row: Row, carried: Carried | None) -> tuple[Emitted, Carried]:
        """Waits for the step."""
        job = _Job(row, carried, self.plan.length_for(row.stretch.length))
        self._post(partial(self._waiting.append, job))
        emitted, carried = job.outcome.result()
        if not all(map(math.isfinite, emitted.logprobs)):
            raise EngineError("the model gave logits that are not finite")
        return emitted, carried

    def close(self) -> None:
        """Also waits until the device's memory is free."""
        self.stop("the model has been closed")
        self.join()

    def _step_until_stopped(self, runner: ConformerRunner) -> None:
        while not self.stopped:
            self._read_inbox(wait=not self._waiting)
            if self._waiting and not self.stopped:
                self._step(runner)

    def _step(self, runner: ConformerRunner) -> None:
        """The oldest goes first, and takes along others of its length, so none starves."""
        length, counters = self._waiting[0].length, self._counters
        alike = [job for job in self._waiting if job.length == length]
        self._running = jobs = alike[: self.plan.rows_of(length)[-1]]
        for job in jobs:
            self._waiting.remove(job)
        results = runner.step([job.row for job in jobs], [job.carried for job in jobs])
        self._running = []
        counters.steps += 1
        counters.rows += len(jobs)
        counters.prefill_tokens += sum(job.row.stretch.length for job in jobs)
        counters.generated_tokens += sum(emitted.total for emitted, _ in results)
        for job, result in zip(jobs, results, strict=True):
            job.outcome.set_result(result)

    def _fail_all(self) -> None:
        jobs, self._running, self._waiting = self._running + self._waiting, [], []
        for job in jobs:
            job.outcome.set_exception(EngineStopped(self.stopped))
