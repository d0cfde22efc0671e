"""Which of a server's models are in memory. Only the event loop's thread changes that."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from jaxinfer.config import Settings
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError, Error
from jaxinfer.models.task import Use
from jaxinfer.platform.machine import release_freed_memory
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.served import Served, pending, queue_full

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 10  # after a failure to load
_TICK_SECONDS = 0.25


class Fitted(NamedTuple):
    """A model that has been opened and planned, but not loaded."""

    settings: Settings
    size: int  # in bytes
    use: Use


Ticket = asyncio.Future[Served]  # a request's hold on a model, or its wait for one


@dataclass(eq=False)
class Slot:
    """A model that the operator has named."""

    name: str
    fit: Callable[[], Fitted]  # may download and convert it
    adapters: Sequence[str] = ()  # that it is loaded with
    use: Use | None = None  # once it has been opened
    fitted: Fitted | None = None  # for its next load
    size: int = 0  # of the budget, from when it begins to load until it is gone
    served: Served | None = None
    change: asyncio.Task[None] | None = None  # while it is opened, loaded or unloaded
    users: set[Ticket] = field(default_factory=set)
    last_used: float = field(default_factory=time.monotonic)
    loads: int = 0
    failure: str | None = None  # of the last load
    retry_at: float = 0.0

    @property
    def ids(self) -> list[str]:
        return [self.name, *(self.served.loaded.adapters if self.served else self.adapters)]

    @property
    def status(self) -> str:
        if self.served:
            return "loaded"
        if self.change and (self.fitted or not self.size):
            return "loading"
        return "failed" if self.failure else "unloaded"

    def adopt(self, served: Served, size: int) -> None:
        self.served, self.size, self.use = served, size, served.loaded.use
        self.fitted, self.failure = None, None
        self.loads, self.last_used = self.loads + 1, time.monotonic()


class Residency:
    def __init__(
        self, settings: Settings, slots: Sequence[Slot], budget: float, journal: Journal
    ) -> None:
        self._settings, self.slots, self.budget, self._journal = settings, slots, budget, journal
        self._waiting: dict[Ticket, Slot] = {}  # in their order of arrival
        self._draining: list[Slot] = []  # take no new request, as another needs their room

    def __iter__(self) -> Iterator[tuple[str, Served]]:
        return iter([(slot.name, slot.served) for slot in self.slots if slot.served])

    def is_ready(self, slot: Slot) -> bool:
        return bool(slot.served) and slot not in self._draining

    async def acquire(self, slot: Slot, held: ExitStack) -> Served:
        """It stays loaded until `held` closes."""
        if time.monotonic() < slot.retry_at:
            raise _unavailable(slot)
        if len(self._tickets_for(slot)) > self._settings.engine.max_pending_requests:
            raise queue_full(self._settings)
        self._waiting[ticket := Ticket()] = slot
        held.callback(self._release, slot, ticket)
        self._arrange()
        if not ticket.done():
            async with pending(self._settings):
                await asyncio.wait([ticket])
        if ticket.cancelled():
            raise _unavailable(slot)
        return ticket.result()

    async def use_of(self, slot: Slot) -> Use | None:
        """None if it cannot be opened."""
        if not slot.use and time.monotonic() >= slot.retry_at:
            async with pending(self._settings):
                await asyncio.wait([slot.change or self._begin(slot, self._open(slot))])
        return slot.use

    def note_failure(self, slot: Slot, error: Exception) -> None:
        is_ours = isinstance(error, Error)
        slot.failure = str(error) if is_ours else "an internal error"
        slot.fitted, slot.size, slot.retry_at = None, 0, time.monotonic() + _RETRY_SECONDS
        log.error("%s did not load: %s", slot.name, error, exc_info=None if is_ours else error)
        self._journal.write("model_failed", model=slot.name)
        for ticket in self._tickets_for(slot):
            del self._waiting[ticket]
            ticket.cancel()

    async def unload_unwanted(self) -> None:
        """For as long as the server runs."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for slot in self.slots:
                if why := self._why_unwanted(slot):
                    self._unload_if_idle(slot, why)

    def close(self) -> None:
        for _, served in self:
            served.loaded.close()

    def _why_unwanted(self, slot: Slot) -> str | None:
        """The only model stays when its engine has stopped, and `/health` says so."""
        if not slot.served:
            return None
        if slot.served.loaded.stopped:
            return "its engine has stopped" if self._settings.models else None
        patience = slot.served.settings.server.unload_after / 1000
        is_due = 0 < patience <= time.monotonic() - slot.last_used
        return f"it has been idle for {patience:g} s" if is_due else None

    def _tickets_for(self, slot: Slot) -> list[Ticket]:
        return [ticket for ticket, its in self._waiting.items() if its is slot]

    def _grant(self, slot: Slot, served: Served) -> None:
        for ticket in self._tickets_for(slot):
            del self._waiting[ticket]
            slot.users.add(ticket)
            ticket.set_result(served)

    def _release(self, slot: Slot, ticket: Ticket) -> None:
        if not self._waiting.pop(ticket, None):
            slot.users.discard(ticket)
            slot.last_used = time.monotonic()
        self._arrange()

    def _arrange(self) -> None:
        """After every change. Room is made for the first model that lacks it, and none may take
        that room. Others load if they fit beside it."""
        free, draining = self.budget - sum(slot.size for slot in self.slots), list[Slot]()
        for slot in dict.fromkeys(self._waiting.values()):
            if slot.served or slot.change:
                continue
            if not slot.fitted:
                self._begin(slot, self._open(slot))
            elif (size := slot.fitted.size) <= free:
                slot.size, free = size, free - size
                self._begin(slot, self._load(slot, slot.fitted))
            elif not draining:
                draining = self._victims(size - free)
                free = min(free, free + sum(its.size for its in draining) - size)
                for victim in draining:
                    self._unload_if_idle(victim, f"{slot.name} needs the room")
        self._draining = draining
        for slot in dict.fromkeys(self._waiting.values()):
            if slot.served and slot not in draining:
                self._grant(slot, slot.served)

    def _victims(self, lacking: float) -> list[Slot]:
        """Those idle longest, and of busy ones those that were chosen before."""

        def rank(slot: Slot) -> tuple[bool, bool, float]:
            is_busy = bool(slot.users or slot.fitted)
            return is_busy, slot not in self._draining, slot.last_used

        victims = sorted((slot for slot in self.slots if slot.size), key=rank)
        for slot in victims[::-1]:
            if sum(its.size for its in victims) - slot.size >= lacking:
                victims.remove(slot)
        return victims

    def _begin(self, slot: Slot, change: Coroutine[None, None, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await change
            except Exception as error:
                self.note_failure(slot, error)
            slot.change = None
            self._arrange()

        slot.change = asyncio.create_task(run())
        return slot.change

    async def _open(self, slot: Slot) -> None:
        slot.use = (fitted := await _in_background(slot.fit)).use
        check_fits(slot.name, fitted.size, self.budget)
        slot.fitted = fitted

    async def _load(self, slot: Slot, fitted: Fitted) -> None:
        """All who wait are served, however many others need its room by now."""
        began = time.perf_counter()
        served = await _in_background(partial(Served.load, fitted.settings))
        gc.freeze()
        slot.adopt(served, fitted.size)
        self._grant(slot, served)
        log.info("Loaded %s in %.1f s", slot.name, seconds := time.perf_counter() - began)
        self._journal.write("model_loaded", model=slot.name, bytes=slot.size, seconds=seconds)

    def _unload_if_idle(self, slot: Slot, why: str) -> None:
        if slot.served and not slot.users:
            close, slot.served = slot.served.loaded.close, None
            self._begin(slot, self._unload(slot, close, why))

    async def _unload(self, slot: Slot, close: Callable[[], object], why: str) -> None:
        await asyncio.to_thread(close)
        await asyncio.to_thread(_free_memory)
        slot.size = 0
        log.info("Unloaded %s, as %s", slot.name, why)
        self._journal.write("model_unloaded", model=slot.name)


def check_fits(name: str, size: int, budget: float) -> None:
    if size > budget:
        raise ConfigError(
            f"{name} needs {format_bytes(size)}, but server.model_memory is "
            f"{format_bytes(int(budget))}"
        )


def _unavailable(slot: Slot) -> Refused:
    return Refused(503, "model_unavailable", f"{slot.name} did not load: {slot.failure}")


def _free_memory() -> None:
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    release_freed_memory()


async def _in_background(work: Callable[[], T]) -> T:
    """On a thread that nothing waits for at exit, as a download may take hours."""
    (outcome := Future[T]()).set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="jaxinfer-loading", daemon=True).start()
    return await asyncio.wrap_future(outcome)
