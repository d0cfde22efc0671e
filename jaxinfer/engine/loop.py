"""The thread that steps the model for all requests."""

import logging
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from jaxinfer.decoding.picks import UNUSED
from jaxinfer.engine.adapters import Slots
from jaxinfer.engine.jobs import Beams, Generation, Job
from jaxinfer.engine.request import Failed, Listener, Request
from jaxinfer.engine.scheduler import Planned, Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.errors import EngineError, EngineStopped, Error, RequestError
from jaxinfer.runtime.runner import Launched, Runner

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Counters:
    """Totals since the start."""

    steps: int = 0
    rows: int = 0  # sequences, summed over steps
    prefill_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class _Row(NamedTuple):
    """Of logits."""

    job: Job
    sequence: Sequence
    position: int


class Engine:
    """Any thread may submit and cancel. All else happens on the engine's own thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.scheduler, self.adapters = scheduler, Slots(runner.plan.bank.slots)
        self._write_adapter: Callable[[int, Any], None] | None = runner.write_adapter
        self.counters = Counters()
        self.stopped: str | None = None  # why, once it has
        self._jobs: set[Job] = set()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._gate = threading.Lock()  # keeps a request from slipping in as the engine stops
        self._thread = threading.Thread(target=self._run, args=[runner], name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, *listeners: Listener) -> Callable[[], None]:
        """Returns a function that cancels the request, which must fit the context.

        A beam search takes a listener for each sequence that it is to return, and all else one.
        """
        job = (Beams if request.beams else Generation)(request, listeners, self.scheduler)
        self._post(partial(self._add, job))
        return partial(self._cancel, job)

    def load_adapter(self, name: str, values: Any) -> None:
        """`values` fill a slot of the bank."""

        def load() -> None:
            adapter = self.adapters.vacancy(name)
            if self._write_adapter is None:
                raise EngineStopped(self.stopped)
            self._write_adapter(adapter.slot, values)
            self.adapters.add(adapter)

        self._call(load)

    def unload_adapter(self, name: str) -> None:
        def unload() -> None:
            adapter = self.adapters.get(name)
            if any(job.request.adapter == adapter and not job.is_over for job in self._jobs):
                raise RequestError(f"the adapter {name!r} is in use by a request")
            self.adapters.remove(adapter)

        self._call(unload)

    def close(self) -> None:
        """Fails the requests in progress, and frees the device's memory."""
        self.stopped = self.stopped or "the model has been closed"
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, work: Callable[[], None]) -> None:
        with self._gate:
            if self.stopped:
                raise EngineStopped(self.stopped)
            self._inbox.put(work)

    def _call(self, work: Callable[[], None]) -> None:
        """Between two steps. Waits for it."""
        outcome = Future[None]()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        self._post(run)
        outcome.result()

    def _cancel(self, job: Job) -> None:
        job.is_over = True
        self._inbox.put(partial(self._drop, job))

    def _run(self, runner: Runner) -> None:
        try:
            self._step_until_closed(runner)
        except Exception as error:  # a failed step has consumed the donated cache
            log.exception("The engine has stopped")
            self.stopped = f"the engine has stopped: {error}"
            traceback.clear_frames(error.__traceback__)
        self._write_adapter = None  # the last hold on the device's memory
        with self._gate:
            self._read_inbox(wait=False)
        for job in list(self._jobs):
            self._fail(job, EngineStopped(self.stopped))

    def _step_until_closed(self, runner: Runner) -> None:
        """Starts each forward pass before reading the step before it, so the device never waits."""
        running: tuple[list[_Row], Launched] | None = None
        pool = self.scheduler.pool
        while True:
            if running and running[1].is_done:
                self._deliver(*running)
                running = None
            self._read_inbox(wait=not self._jobs and running is None)
            if self.stopped:
                break
            if planned := self.scheduler.schedule():
                copies, pool.copies = pool.copies, []
                rows = self._begin(planned)
                forwarded = runner.forward([chunk for _, chunk in planned], copies)
                if running:
                    self._deliver(*running)
                picks = [self._try(job, partial(job.pick, s, at)) or UNUSED for job, s, at in rows]
                running = rows, runner.choose(forwarded, picks)
            elif running:
                self._deliver(*running)
                running = None
            elif self._jobs:
                self.scheduler.unblock()
        if running:
            running[1].results()  # the process may be about to exit under it

    def _read_inbox(self, *, wait: bool) -> None:
        while wait or not self._inbox.empty():
            self._inbox.get()()
            wait = False

    def _add(self, job: Job) -> None:
        self._jobs.add(job)
        job.enter()
        if (adapter := job.request.adapter) and adapter not in self.adapters.loaded.values():
            self._fail(job, RequestError(f"the adapter {adapter.name!r} has been unloaded"))

    def _drop(self, job: Job) -> None:
        job.leave()
        self._jobs.discard(job)

    def _begin(self, planned: Planned) -> list[_Row]:
        self.counters.steps += 1
        self.counters.rows += len(planned)
        rows = []
        for sequence, chunk in planned:
            job, before = sequence.owner, sequence.owner.reused
            self._try(job, partial(job.start, sequence))
            self.counters.cached_tokens += job.reused - before
            prompt = len(job.request.prompt)
            self.counters.prefill_tokens += max(0, min(chunk.end, prompt) - chunk.position)
            rows += [_Row(job, sequence, at) for at in range(chunk.end - chunk.picks, chunk.end)]
        return rows

    def _deliver(self, rows: list[_Row], step: Launched) -> None:
        for (job, sequence, position), picked in zip(rows, step.results(), strict=True):
            before = job.generated
            self._try(job, partial(job.take, sequence, position, picked))
            self.counters.generated_tokens += job.generated - before

    def _try(self, job: Job, work: Callable[[], T]) -> T | None:
        """Does something for a job that has not ended. An error fails that job alone."""
        try:
            return None if job.is_over else work()
        except Error as error:
            self._fail(job, error)
        except Exception as error:
            log.exception("A request has failed")
            self._fail(job, EngineError(f"the request has failed: {error!r}"))
        finally:
            if job.is_over:
                self._drop(job)
        return None

    def _fail(self, job: Job, error: Error) -> None:
        with suppress(Exception):  # its listener may be what failed
            job.tell_all(Failed(error))
        self._drop(job)
