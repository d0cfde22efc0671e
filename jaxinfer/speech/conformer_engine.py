"""The engine for a conformer, which has no pages: a step takes the stretches that are waiting."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from jaxinfer.engine.encoder_engine import EncoderEngine
from jaxinfer.errors import EngineError, EngineStopped
from jaxinfer.runtime.encoders.conformer import Carried, ConformerRunner, Row
from jaxinfer.runtime.encoders.transducers import Emitted


@dataclass(eq=False)
class _Job:
    row: Row
    carried: Carried | None
    length: int  # once padded
    outcome: Future[tuple[Emitted, Carried]] = field(default_factory=Future)


class ConformerEngine(EncoderEngine[ConformerRunner, _Job]):
    def __init__(self, runner: ConformerRunner) -> None:
        self.plan = runner.encoder
        super().__init__(runner)

    def run(self, row: Row, carried: Carried | None) -> tuple[Emitted, Carried]:
        """Waits for the step."""
        job = _Job(row, carried, self.plan.length_for(row.stretch.length))
        self._post(partial(self._waiting.append, job))
        emitted, carried = job.outcome.result()
        if not all(map(math.isfinite, emitted.logprobs)):
            raise EngineError("the model gave logits that are not finite")
        return emitted, carried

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
        jobs, self._running = [*self._running, *self._waiting], []
        self._waiting.clear()
        for job in jobs:
            job.outcome.set_exception(EngineStopped(self.stopped))
