"""The thread that steps the model for all requests."""

import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from jaxinfer.decoding.params import NOT_FINITE
from jaxinfer.engine.pool import PagePool
from jaxinfer.engine.request import (
    Event,
    Failed,
    Finished,
    FinishReason,
    Listener,
    Logits,
    Request,
    Timings,
    Token,
)
from jaxinfer.engine.scheduler import Scheduler, Sequence
from jaxinfer.errors import EngineError
from jaxinfer.runtime.runner import Launched, Runner
from jaxinfer.runtime.work import Chunk

log = logging.getLogger(__name__)

Planned = list[tuple[Sequence, Chunk]]


@dataclass
class Counters:
    """Totals since the start."""

    steps: int = 0
    rows: int = 0  # sequences, summed over steps
    prefill_tokens: int = 0
    generated_tokens: int = 0


@dataclass(eq=False)
class _Job:
    listener: Listener
    sequence: Sequence | None = None
    submitted: float = field(default_factory=time.perf_counter)
    started: float = 0.0
    first_output: float = 0.0
    is_cancelled: bool = False  # set by any thread, ahead of the inbox


class Engine:
    """Any thread may submit and cancel. All else happens on the engine's own thread."""

    def __init__(self, runner: Runner) -> None:
        plan = runner.plan
        pool = PagePool(plan.blocks, plan.layout.blocks_for)
        self.scheduler = Scheduler(pool, plan.buckets.max_rows, plan.buckets.max_tokens)
        self.counters = Counters()
        self.stopped: str | None = None  # why, once it has
        self._jobs: dict[Sequence, _Job] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._gate = threading.Lock()  # keeps a request from slipping in as the engine stops
        self._thread = threading.Thread(target=self._run, args=[runner], name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> Callable[[], None]:
        """Returns a function that cancels the request. The request must fit the context."""
        job = _Job(listener)
        with self._gate:
            if self.stopped:
                raise EngineError(self.stopped)
            self._inbox.put(partial(self._add, request, job))
        return partial(self._cancel, job)

    def _cancel(self, job: _Job) -> None:
        job.is_cancelled = True
        self._inbox.put(partial(self._drop, job))

    def close(self) -> None:
        """Fails the requests in progress, and frees the device's memory."""
        self.stopped = self.stopped or "the model has been closed"
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, runner: Runner) -> None:
        try:
            self._step_until_closed(runner)
        except Exception as error:  # a failed step has consumed the donated cache
            log.exception("The engine has stopped")
            self.stopped = f"the engine has stopped: {error}"
            traceback.clear_frames(error.__traceback__)
        with self._gate:
            self._read_inbox(wait=False)
        for job in list(self._jobs.values()):
            self._end(job, Failed(EngineError(self.stopped)))

    def _step_until_closed(self, runner: Runner) -> None:
        """Launches each step before reading the one before it, so the device never waits."""
        running: tuple[Planned, Launched] | None = None
        while True:
            self._read_inbox(wait=not self._jobs and running is None)
            if self.stopped:
                break
            previous, running = running, None
            if planned := self.scheduler.schedule():
                self._count(planned)
                running = planned, runner.launch([chunk for _, chunk in planned])
            if previous:
                self._deliver(*previous)
            if running and running[1].is_done:  # as on a CPU, where launching a step runs it
                self._deliver(*running)
                running = None
        if running:
            running[1].tokens()  # the process may be about to exit under it

    def _read_inbox(self, *, wait: bool) -> None:
        while wait or not self._inbox.empty():
            self._inbox.get()()
            wait = False

    def _add(self, request: Request, job: _Job) -> None:
        job.sequence = self.scheduler.add(request)
        self._jobs[job.sequence] = job

    def _drop(self, job: _Job) -> None:
        if job.sequence and self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)

    def _count(self, planned: Planned) -> None:
        self.counters.steps += 1
        self.counters.rows += len(planned)
        for sequence, chunk in planned:
            job = self._jobs[sequence]
            job.started = job.started or time.perf_counter()
            prompt = len(sequence.request.prompt)
            self.counters.prefill_tokens += max(0, min(chunk.end, prompt) - chunk.position)

    def _deliver(self, planned: Planned, step: Launched) -> None:
        tokens = iter(step.tokens())
        for sequence, chunk in planned:
            token = next(tokens) if chunk.sampling else None
            job = self._jobs.get(sequence)
            if job is None or not (chunk.sampling or chunk.scored):
                continue  # it ended while this step ran, or is partway through its prompt
            job.first_output = job.first_output or time.perf_counter()
            if token is None:
                self._tell(job, Logits(step.scores()))
                self._finish(job, "length" if chunk.end == sequence.length else None)
            elif token == NOT_FINITE:
                self._end(job, Failed(EngineError("the model gave logits that are not finite")))
            else:
                self.counters.generated_tokens += 1
                reason = sequence.append(token)
                self._tell(job, Token(token))
                self._finish(job, reason)

    def _finish(self, job: _Job, reason: FinishReason | None) -> None:
        if reason and job.sequence in self._jobs:
            queued, prefill = job.started - job.submitted, job.first_output - job.started
            timings = Timings(queued, prefill, time.perf_counter() - job.first_output)
            self._end(job, Finished(reason, timings))

    def _end(self, job: _Job, event: Finished | Failed) -> None:
        self._drop(job)
        self._tell(job, event)

    def _tell(self, job: _Job, event: Event) -> None:
        if job.is_cancelled:
            return
        try:
            job.listener(event)
        except Exception:
            log.exception("A request is dropped, as its listener failed")
            self._drop(job)
