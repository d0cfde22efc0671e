"""The thread that steps one copy of the model for all of its requests."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

from jaxinfer.decoding.picks import UNUSED, Pick, Picked
from jaxinfer.engine.figures import Counters
from jaxinfer.engine.jobs import Job
from jaxinfer.engine.lanes import Lanes
from jaxinfer.engine.proposer import Proposer
from jaxinfer.engine.request import Failed
from jaxinfer.engine.scheduler import Planned
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.stepper import Stepper
from jaxinfer.errors import EngineError, EngineStopped, Error
from jaxinfer.runtime.steps import Launched, Steps
from jaxinfer.shortages import shortage_in

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class _Running(NamedTuple):
    planned: Planned
    picks: list[Pick]  # for each row of logits. A chunk with drafts may leave its last ones unused
    drafts: list[list[int]]
    step: Launched


class Loop(Stepper[Steps]):
    def __init__(self, steps: Steps, lanes: Lanes, proposer: Proposer) -> None:
        self.lanes, self._proposer = lanes, proposer
        self.counters = Counters()
        self.open = {scheduler: set[Job]() for scheduler in lanes.schedulers}  # also in the inbox
        self._jobs: set[Job] = set()
        super().__init__(steps)

    def add(self, job: Job) -> None:
        try:
            self.open[job.scheduler].add(job)
            self._post(partial(self._enter, job))
        except BaseException:  # such as Ctrl-C
            self.cancel(job)
            raise

    def cancel(self, job: Job) -> None:
        job.is_over = True
        self._inbox.put(partial(self._drop, job))

    def call(self, work: Callable[[Steps], None]) -> None:
        """Between two steps. Waits for it."""
        outcome = Future[None]()

        def run() -> None:
            try:
                if self._runner is None:
                    raise EngineStopped(self.stopped)
                work(self._runner)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._post(run)
        outcome.result()

    def _fail_all(self) -> None:
        for job in list(self._jobs):
            self._fail(job, EngineStopped(self.stopped))

    def _step_until_stopped(self, steps: Steps) -> None:
        """Starts each forward pass before reading the step before it, so the device never waits.

        Drafts are the exception, as they depend on the tokens before them.
        """
        running: _Running | None = None
        lanes, proposer = self.lanes, self._proposer
        while True:
            if running and (running.step.is_done or proposer.is_eager(lanes.replying())):
                self._deliver(running)
                running = None
            self._read_inbox(wait=not self._jobs and running is None)
            if self.stopped:
                break
            if planned := lanes.schedule(proposer.propose(lanes.replying())):
                self._begin(planned)
                drafts = steps.forward([chunk for _, chunk in planned], lanes.take_copies())
                if running:
                    self._deliver(running)
                running = self._choose(steps, planned, drafts)
                if any(drafts):
                    steps.commit(self._deliver(running))
                    running = None
            elif running:
                self._deliver(running)
                running = None
        if running:
            running.step.results()  # the process may be about to exit under it

    def _enter(self, job: Job) -> None:
        self._jobs.add(job)
        job.enter()

    def _drop(self, job: Job) -> None:
        job.leave()
        self._jobs.discard(job)
        self.open[job.scheduler].discard(job)

    def _begin(self, planned: Planned) -> None:
        self.counters.steps += 1
        self.counters.rows += len(planned)
        for sequence, chunk in planned:
            job = sequence.owner
            if (unread := len(job.request.prompt) - chunk.position) > 0:
                before = job.reused
                self._try(job, job.start, sequence)
                self.counters.cached_tokens += job.reused - before
                self.counters.prefill_tokens += min(unread, len(chunk.tokens)) + chunk.encoded

    def _choose(self, steps: Steps, planned: Planned, drafts: list[list[int]]) -> _Running:
        picks: list[Pick] = []
        for (sequence, chunk), drafted in zip(planned, drafts, strict=True):
            job = sequence.owner
            if drafted:
                own = self._try(job, job.picks_along, drafted) or []
                picks += own + [UNUSED] * (chunk.picks - len(own))
            else:
                for position in chunk.picked:
                    picks.append(self._try(job, job.pick, sequence, position) or UNUSED)
        return _Running(planned, picks, drafts, steps.choose(picks))

    def _deliver(self, running: _Running) -> list[int]:
        """Gives how many drafts of each chunk have become part of its sequence."""
        planned, picks, drafts, step = running
        results, first, confirmed = step.results(), 0, []
        for (sequence, chunk), drafted in zip(planned, drafts, strict=True):
            job, generated = sequence.owner, sequence.owner.generated
            if drafted:
                rows = range(first, first + chunk.picks)
                drawn = [results[row] for row in rows if picks[row] is not UNUSED]
                confirmed.append(self._verify(sequence, drafted, drawn))
            else:
                sequence.pace.record(0, 0)
                confirmed.append(0)
                for row, position in enumerate(chunk.picked, first):
                    self._try(job, job.take, sequence, position, results[row])
            first += chunk.picks
            self.counters.generated_tokens += job.generated - generated
        return confirmed

    def _verify(self, sequence: Sequence, drafts: list[int], results: list[Picked]) -> int:
        job = sequence.owner
        drafted, accepted, confirmed = job.drafted, job.accepted, sequence.confirmed
        self._try(job, job.verify, sequence, drafts, results)
        self.counters.drafted_tokens += job.drafted - drafted
        self.counters.accepted_tokens += job.accepted - accepted
        return sequence.confirmed - confirmed

    def _try(self, job: Job, work: Callable[[*Ts], T], *arguments: *Ts) -> T | None:
        """Does something for a job that has not ended. An error fails that job alone."""
        try:
            return None if job.is_over else work(*arguments)
        except Error as error:
            self._fail(job, error)
        except Exception as error:
            shortage = shortage_in(error)
            log.error("A request has failed: %s", shortage or repr(error), exc_info=not shortage)
            self._fail(job, EngineError(f"the request has failed: {shortage or repr(error)}"))
        finally:
            if job.is_over:
                self._drop(job)
        return None

    def _fail(self, job: Job, error: Error) -> None:
        with suppress(Exception):  # its listener may be what failed
            job.tell_all(Failed(error))
        self._drop(job)
