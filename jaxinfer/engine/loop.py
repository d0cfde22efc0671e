"""The thread that steps one copy of the model for all of its requests."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

from jaxinfer.engine.attention_groups import AttentionGroups
from jaxinfer.engine.jobs import Job
from jaxinfer.engine.request import Failed
from jaxinfer.engine.scheduler import Planned
from jaxinfer.engine.stats import Counters
from jaxinfer.engine.thread import EngineThread
from jaxinfer.errors import EngineError, EngineStopped, Error
from jaxinfer.platform.shortages import shortage_in
from jaxinfer.runtime.executor import Commit, Executor, Launched
from jaxinfer.sampling.metadata import UNUSED, SamplingMetadata
from jaxinfer.sampling.sampler import NotReady
from jaxinfer.spec_decode.speculator import Reader, Speculator

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_WAITERS = 2  # so slow grammars take no more cores than that


class _Asked(NamedTuple):
    planned: Planned
    readers: list[Reader]  # for each chunk
    wanted: list[SamplingMetadata | None]  # of each row of logits

    @property
    def metadata(self) -> list[SamplingMetadata]:
        return [meta or UNUSED for meta in self.wanted]


class _Running(NamedTuple):
    asked: _Asked
    step: Launched


class _Change(NamedTuple):
    commit: Commit
    outcome: Future[None]


class Loop(EngineThread[Executor]):
    def __init__(
        self, executor: Executor, adp_groups: AttentionGroups, speculator: Speculator
    ) -> None:
        self.adp_groups, self._speculator = adp_groups, speculator
        self._counters = Counters()
        # With those that are still in the inbox.
        self.open = {scheduler: set[Job]() for scheduler in adp_groups.schedulers}
        self._jobs, self._paused = set[Job](), set[Job]()
        self._held = deque[Job | _Change]()  # in order, from the first change that has to wait
        self._waiters = threading.Semaphore(_WAITERS)
        super().__init__(executor)

    @property
    def counters(self) -> Counters:
        its = self._speculator
        return replace(self._counters, drafted_tokens=its.drafted, accepted_tokens=its.accepted)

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

    @property
    def executor(self) -> Executor:
        if (executor := self._runner) is None:
            raise EngineStopped(self.stopped)
        return executor

    def call(self, work: Callable[[Executor], None]) -> None:
        """Between two steps. Waits for it."""
        outcome = Future[None]()
        self._post(partial(_settle, outcome, lambda: work(self.executor)))
        outcome.result()

    def change(self, commit: Commit) -> Future[None]:
        """After the requests so far, and before any later one. The prefix cache goes with it."""
        self._post(partial(self._held.append, change := _Change(commit, Future())))
        return change.outcome

    def _release(self) -> None:
        while self._held and (isinstance(self._held[0], Job) or not self._jobs):
            if isinstance(first := self._held.popleft(), _Change):
                self.adp_groups.flush_to_disk(self.executor)
                for scheduler in self.adp_groups.schedulers:
                    scheduler.prefix_cache.tiers.clear()
                _settle(first.outcome, first.commit)
            elif not first.is_over:
                self._admit(first)

    def _fail_all(self) -> None:
        for waiting in [*self._jobs, *self._held]:
            if isinstance(waiting, Job):
                self._fail(waiting, EngineStopped(self.stopped))
            else:
                waiting.outcome.set_exception(EngineStopped(self.stopped))
        self._held.clear()

    def _step_until_stopped(self, executor: Executor) -> None:
        """Starts each forward pass before reading the step before it, so the device never waits."""
        running: _Running | None = None
        adp_groups, speculator = self.adp_groups, self._speculator
        idle = 0  # rounds. A scheduler needs one to start what it has put off
        while True:
            if running and (running.step.is_done or speculator.awaits(adp_groups.replying())):
                self._deliver(executor, running)
                running = None
            if self._held and not running:
                self._release()
            is_stuck = idle > 1 and bool(self._paused)
            is_idle = not running and (is_stuck or not self._jobs)
            self._read_inbox(wait=is_idle and not adp_groups.has_disk_work)
            if self.stopped:
                break
            adp_groups.exchange_with_disk(executor, self._wake)
            if planned := adp_groups.schedule(speculator.propose(adp_groups.replying())):
                self._begin(planned)
                executor.forward([chunk for _, chunk in planned], adp_groups.take_copies())
            idle = 0 if planned or running else idle + 1
            if running:
                self._deliver(executor, running)
            running = self._sample(executor, planned) if planned else None
            if running and self._inbox.empty() and (count := adp_groups.further_steps):
                running = self._run_further(executor, running, count)
        if running:
            running.step.results()  # the process may be about to exit under it
        if adp_groups.disks:
            self._fail_all()  # which keeps what they have computed
            adp_groups.flush_to_disk(executor)

    def _run_further(self, executor: Executor, running: _Running, count: int) -> _Running:
        """Plans decode steps in a row, while Python's code is in the CPU's cache, and runs them."""
        if self._speculator.awaits(self.adp_groups.replying()):
            return running
        further = [self._ask(executor, self.adp_groups.schedule({})) for _ in range(count)]
        steps = [([chunk for _, chunk in its.planned], its.metadata) for its in further]
        launched = executor.decode(steps, self.adp_groups.take_copies())
        for asked, step in zip(further, launched, strict=True):
            self._begin(asked.planned)
            self._deliver(executor, running)
            running = _Running(asked, step)
            if not self._jobs:
                break
        return running

    def _enter(self, job: Job) -> None:
        (self._held.append if self._held else self._admit)(job)

    def _admit(self, job: Job) -> None:
        self._jobs.add(job)
        job.enter()

    def _drop(self, job: Job) -> None:
        job.leave()
        self._jobs.discard(job)
        self.open[job.scheduler].discard(job)

    def _begin(self, planned: Planned) -> None:
        self._counters.steps += 1
        self._counters.rows += len(planned)
        for sequence, chunk in planned:
            job = sequence.owner
            if (unread := len(job.request.prompt) - chunk.position) > 0:
                before = job.num_cached_tokens
                self._try(job, job.start, sequence)
                self._counters.cached_tokens += job.num_cached_tokens - before
                self._counters.prefill_tokens += min(unread, len(chunk.tokens)) + chunk.encoded

    def _sample(self, executor: Executor, planned: Planned) -> _Running:
        asked = self._ask(executor, planned)
        return _Running(asked, executor.sample(asked.metadata))

    def _ask(self, executor: Executor, planned: Planned) -> _Asked:
        readers = self._speculator.readers(executor, planned)
        wanted = [
            self._try(sequence.owner, reader.metadata, sequence, position)
            for (sequence, chunk), reader in zip(planned, readers, strict=True)
            for position in chunk.logits_positions
        ]
        return _Asked(planned, readers, wanted)

    def _deliver(self, executor: Executor, running: _Running) -> None:
        (planned, readers, wanted), step = running
        results = zip(wanted, step.results(), strict=True)
        for (sequence, chunk), reader in zip(planned, readers, strict=True):
            job, generated = sequence.owner, sequence.owner.generated
            for position in chunk.logits_positions:
                meta, result = next(results)
                if meta:
                    self._try(job, reader.take, sequence, position, result)
            self._counters.generated_tokens += job.generated - generated
        self._speculator.settle(executor, planned)

    def _try(self, job: Job, work: Callable[[*Ts], T], *arguments: *Ts) -> T | None:
        """Does something for a job that has not ended. An error fails that job alone."""
        try:
            return None if job.is_over else work(*arguments)
        except NotReady as delay:
            self._try(job, self._pause, job, delay.wait)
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

    def _pause(self, job: Job, wait: Callable[[], object]) -> None:
        """The others go on meanwhile."""
        waited = Future[object]()

        def wait_aside() -> None:
            try:
                with self._waiters:
                    waited.set_result(job.is_over or wait())
            except Exception as error:
                waited.set_exception(error)
            self._inbox.put(resume)

        def resume() -> None:
            self._paused.discard(job)
            self._try(job, waited.result)
            self._try(job, job.resume)

        job.pause()
        threading.Thread(target=wait_aside, name="mask", daemon=True).start()
        self._paused.add(job)

    def _fail(self, job: Job, error: Error) -> None:
        with suppress(Exception):  # its listener may be what failed
            job.tell_all(Failed(error))
        self._drop(job)


def _settle(outcome: Future[None], work: Callable[[], None]) -> None:
    try:
        work()
        outcome.set_result(None)
    except Exception as error:
        outcome.set_exception(error)
