"""What the fronts see of a model: one engine, however many replicas and adp groups it has."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import partial
from typing import TYPE_CHECKING

from jaxinfer.engine.adapters import Adapter, Slots
from jaxinfer.engine.jobs import Beams, Generation
from jaxinfer.engine.loop import Loop
from jaxinfer.engine.request import Listener, Request
from jaxinfer.engine.routing import Router
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.stats import Counters, Usage
from jaxinfer.errors import RequestError
from jaxinfer.ops.store import Changes
from jaxinfer.platform.buffers import content_digest
from jaxinfer.platform.device import own_semantics
from jaxinfer.platform.file_store import FileStore
from jaxinfer.runtime.executor import Commit, Executor

if TYPE_CHECKING:
    from jaxinfer.converters.peft import Lora


def _usage(scheduler: Scheduler) -> Usage:
    pool, host = scheduler.pool, scheduler.prefix_cache.tiers
    queues = len(scheduler.running), len(scheduler.waiting)
    blocks = pool.size, pool.size - pool.available, pool.available - pool.free
    away = host.host_size, host.host_used, host.restored
    disk = scheduler.prefix_cache.disk
    return Usage(*queues, *blocks, *away, scheduler.preemptions, disk.restored if disk else 0)


class Engine:
    """Any thread may use it."""

    def __init__(
        self, loops: Sequence[Loop], router: Router, adapter_slots: int, disk: FileStore | None
    ) -> None:
        self._disk = disk
        self._loops, self._router, self.adapters = loops, router, Slots(adapter_slots)
        self._groups = [
            (loop, scheduler) for loop in loops for scheduler in loop.adp_groups.schedulers
        ]
        self.schedulers = [scheduler for _, scheduler in self._groups]
        # Requests that are submitted within one hold of this run on the same weights.
        self.admitting = threading.RLock()
        self._loading, self._pending = threading.Lock(), list[Future[None]]()
        self.is_asleep = False

    @property
    def stopped(self) -> str | None:
        """Why, once it has."""
        return next(filter(None, (loop.stopped for loop in self._loops)), None)

    @property
    def counters(self) -> Counters:
        return Counters(*map(sum, zip(*(astuple(n.counters) for n in self._loops), strict=True)))

    @property
    def usage(self) -> Usage:
        usage = Usage(*map(sum, zip(*map(_usage, self.schedulers), strict=True)))
        disk = self._disk
        return usage._replace(disk_errors=disk.errors, disk_bytes=disk.size) if disk else usage

    def submit(self, request: Request, *listeners: Listener) -> Callable[[], None]:
        """Returns a function that cancels the request, which must fit the context.

        A beam search takes a listener for each sequence that it is to return, and all else one.
        """
        with self.admitting:
            if (reason := self.stopped) is not None:
                self.stop(reason)
            if self.is_asleep:
                raise RequestError("the model is asleep: call wake()")
            if (adapter := request.adapter) and adapter not in self.adapters.loaded.values():
                raise RequestError(f"the adapter {adapter.name!r} has been unloaded")
            if adapter and adapter.digest:  # it may have been updated since the request was made
                request = replace(request, adapter=self.adapters.get(adapter.name))
            loads = [len(loop.open[scheduler]) for loop, scheduler in self._groups]
            loop, scheduler = self._groups[self._router.choose(request, loads)]
            loop.add(job := (Beams if request.beams else Generation)(request, listeners, scheduler))
        return partial(loop.cancel, job)

    def load_adapter(self, name: str, lora: "Lora") -> None:
        with self._alone():
            adapter = replace(self.adapters.vacancy(name), towers=lora.towers, config=lora.config)
            for loop in self._loops:
                loop.call(lambda executor: executor.write_adapter(adapter.slot, lora.weights))
            self.adapters.add(replace(adapter, digest=self._digest(adapter, lora)))

    def update_adapter(self, name: str, lora: "Lora") -> None:
        """It is loaded if need be."""
        with self._alone():
            known = self.adapters.loaded.get(name)
            adapter = known or self.adapters.vacancy(name)
            towers = {**adapter.towers, **lora.towers}
            digest = self._digest(adapter, lora)

            def unsettle() -> None:
                """Until the change has been made, no digest is sure to be of its weights."""
                if known and digest:
                    self.adapters.add(replace(known, digest=secrets.token_bytes(len(digest))))

            self._change(
                lambda its: its.stage_adapter(adapter.slot, lora.weights, is_new=not known),
                unsettle,
            )
            self.adapters.add(replace(adapter, digest=digest, towers=towers, config=lora.config))

    def _digest(self, adapter: Adapter, lora: "Lora") -> bytes:
        """Of the adapter once it has those weights."""
        names = sorted(lora.weights)
        halves = (half for name in names for half in lora.weights[name])
        return content_digest(halves, (adapter.digest, names)) if self._disk else b""

    def update_weights(self, changes: Changes) -> None:
        with self._alone():
            self._change(lambda executor: executor.stage_weights(changes))

    def set_asleep(self, is_asleep: bool) -> None:
        with self._alone():
            if is_asleep != self.is_asleep:
                self._change(
                    lambda its: its.stage_sleep() if is_asleep else its.stage_waking(),
                    partial(setattr, self, "is_asleep", is_asleep),
                )

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._loading, own_semantics():
            wait(self._pending)  # of a caller that was interrupted
            yield

    def _change(
        self, stage: Callable[[Executor], Commit], announce: Callable[[], None] = lambda: None
    ) -> None:
        """No replica changes unless all can. Just the requests after it see what is announced."""
        commits = [stage(loop.executor) for loop in self._loops]
        with self.admitting:
            announce()
            self._pending = list(map(Loop.change, self._loops, commits))
        for outcome in self._pending:
            outcome.result()

    def unload_adapter(self, name: str) -> None:
        with self._alone(), self.admitting:
            adapter = self.adapters.get(name)
            jobs = (job for loop, scheduler in self._groups for job in list(loop.open[scheduler]))
            if any(job.request.adapter == adapter and not job.is_over for job in jobs):
                raise RequestError(f"the adapter {name!r} is in use by a request")
            self.adapters.remove(adapter)

    def stop(self, reason: str) -> None:
        """Fails the requests in progress, and all later ones."""
        for loop in self._loops:
            loop.stop(reason)

    def close(self) -> None:
        """Also waits until the devices' memory is free."""
        self.stop("the model has been closed")
        for loop in self._loops:
            loop.join()
