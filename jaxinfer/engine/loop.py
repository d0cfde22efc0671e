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
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from jaxinfer.decoding.picks import UNUSED, Pick
from jaxinfer.engine.adapters import Slots
from jaxinfer.engine.jobs import Beams, Generation, Job
from jaxinfer.engine.proposer import Proposer
from jaxinfer.engine.request import Failed, Listener, Request
from jaxinfer.engine.scheduler import Planned, Scheduler
from jaxinfer.errors import EngineError, EngineStopped, Error, RequestError
from jaxinfer.runtime.runner import Forwarded, Launched, Runner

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
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class _Running(NamedTuple):
    planned: Planned
    picks: list[list[Pick]]  # of each chunk. One with drafts may have fewer than its rows of logits
    step: Launched


class Engine:
    """Any thread may submit and cancel. All else happens on the engine's own thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler, proposer: Proposer) -> None:
        self._proposer = proposer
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
        """Starts each forward pass before reading the step before it, so the device never waits.

        Drafts are the exception, as they depend on the tokens before them.
        """
        running: _Running | None = None
        scheduler, proposer = self.scheduler, self._proposer
        while True:
            if running and (running.step.is_done or proposer.is_eager(scheduler.replying)):
                self._deliver(running)
                running = None
            self._read_inbox(wait=not self._jobs and running is None)
            if self.stopped:
                break
            if planned := scheduler.schedule(proposer.propose(scheduler.replying)):
                copies, scheduler.pool.copies = scheduler.pool.copies, []
                self._begin(planned)
                forwarded = runner.forward([chunk for _, chunk in planned], copies)
                if running:
                    self._deliver(running)
                running = self._choose(runner, planned, forwarded)
                if any(chunk.drafts for _, chunk in planned):
                    runner.commit(forwarded, self._deliver(running))
                    running = None
            elif running:
                self._deliver(running)
                running = None
            elif self._jobs:
                scheduler.unblock()
        if running:
            running.step.results()  # the process may be about to exit under it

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

    def _begin(self, planned: Planned) -> None:
        self.counters.steps += 1
        self.counters.rows += len(planned)
        for sequence, chunk in planned:
            job, before = sequence.owner, sequence.owner.reused
            self._try(job, partial(job.start, sequence))
            self.counters.cached_tokens += job.reused - before
            prompt = len(job.request.prompt)
            self.counters.prefill_tokens += max(0, min(chunk.end, prompt) - chunk.position)

    def _choose(self, runner: Runner, planned: Planned, forwarded: Forwarded) -> _Running:
        picks, rows = list[list[Pick]](), list[Pick]()
        for sequence, chunk in planned:
            job = sequence.owner
            if chunk.drafts:
                own = self._try(job, partial(job.picks_along, forwarded.drafts(chunk))) or []
            else:
                own = [
                    self._try(job, partial(job.pick, sequence, at)) or UNUSED for at in chunk.picked
                ]
            picks.append(own)
            rows += own + [UNUSED] * (chunk.picks - len(own))
        return _Running(planned, picks, runner.choose(forwarded, rows))

    def _deliver(self, running: _Running) -> list[int]:
        """Gives how many drafts of each chunk have become part of its sequence."""
        (planned, picks, step), counters, confirmed = running, self.counters, []
        results = iter(step.results())
        for (sequence, chunk), own in zip(planned, picks, strict=True):
            job, drawn = sequence.owner, list(islice(results, chunk.picks))[: len(own)]
            before = job.generated, job.drafted, job.accepted, sequence.confirmed
            if chunk.drafts:
                self._try(job, partial(job.verify, sequence, step.forwarded.drafts(chunk), drawn))
            else:
                sequence.pace.record(drafted=0, accepted=0)
                for position, picked in zip(chunk.picked, drawn, strict=True):
                    self._try(job, partial(job.take, sequence, position, picked))
            counters.generated_tokens += job.generated - before[0]
            counters.drafted_tokens += job.drafted - before[1]
            counters.accepted_tokens += job.accepted - before[2]
            confirmed.append(sequence.confirmed - before[3])
        return confirmed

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
