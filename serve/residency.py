"""Which of a server's models are in memory. Only the event loop's thread changes that."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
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


@dataclass(eq=False)
class Slot:
    """A model that the operator has named."""

    name: str
    fit: Callable[[], Fitted]  # may download and convert it
    adapters: Sequence[str] = ()  # that it is loaded with
    use: Use | None = None  # once it has been opened
    stay: "Stay | None" = None  # the one that new requests join
    loads: int = 0
    failure: str | None = None  # of the last load
    retry_at: float = 0.0

    @property
    def served(self) -> Served | None:
        return self.stay.served if self.stay else None

    @property
    def ids(self) -> list[str]:
        return [self.name, *(self.served.loaded.adapters if self.served else self.adapters)]

    @property
    def status(self) -> str:
        if self.stay:
            return "loaded" if self.served else "loading"
        return "failed" if self.failure else "unloaded"


@dataclass(eq=False)
class Stay:
    """One spell of a model in memory. The requests that wait for it count among its users."""

    slot: Slot
    size: int = 0
    served: Served | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # as loaded, or as failed
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    def enter(self, held: ExitStack) -> None:
        self.users += 1
        self.idle.clear()
        held.callback(self._leave)

    def _leave(self) -> None:
        self.users, self.last_used = self.users - 1, time.monotonic()
        if not self.users:
            self.idle.set()

    def detach(self) -> None:
        """Later requests wait for the next stay."""
        if self.slot.stay is self:
            self.slot.stay = None


class Residency:
    def __init__(self, settings: Settings, budget: float, journal: Journal) -> None:
        self._settings, self.budget, self._journal = settings, budget, journal
        self._stays: list[Stay] = []  # that have their share of the budget
        self._room = asyncio.Lock()  # first come, first served
        self._loading = set[asyncio.Task[None]]()

    @property
    def used(self) -> int:
        return sum(stay.size for stay in self._stays)

    def __iter__(self) -> Iterator[tuple[str, Served]]:
        return iter([(stay.slot.name, stay.served) for stay in self._stays if stay.served])

    def adopt(self, slot: Slot, served: Served, size: int) -> None:
        """One that was loaded before the server started."""
        slot.stay = stay = Stay(slot, size, served)
        slot.use, slot.loads = served.loaded.use, 1
        stay.settled.set()
        stay.idle.set()
        self._stays.append(stay)

    async def acquire(self, slot: Slot, held: ExitStack) -> Served:
        """It stays loaded until `held` closes."""
        if not slot.stay:
            if time.monotonic() < slot.retry_at:
                raise _unavailable(slot)
            slot.stay = Stay(slot)
            self._loading.add(task := asyncio.create_task(self._load(slot.stay)))
            task.add_done_callback(self._loading.discard)
        stay = slot.stay
        if not stay.served and stay.users > self._settings.engine.max_pending_requests:
            raise queue_full(self._settings)
        stay.enter(held)
        if not stay.served:
            async with pending(self._settings):
                await stay.settled.wait()
        if not stay.served:
            raise _unavailable(slot)
        return stay.served

    async def use_of(self, slot: Slot) -> Use | None:
        """None if it cannot be opened."""
        if not slot.use and time.monotonic() >= slot.retry_at:
            try:
                slot.use = (await _in_background(slot.fit)).use
            except Exception as error:
                self.note_failure(slot, error)
        return slot.use

    def note_failure(self, slot: Slot, error: Exception) -> None:
        is_ours = isinstance(error, Error)
        slot.failure = str(error) if is_ours else "an internal error"
        slot.retry_at = time.monotonic() + _RETRY_SECONDS
        log.error("%s did not load: %s", slot.name, error, exc_info=None if is_ours else error)
        self._journal.write("model_failed", model=slot.name)

    async def unload_unwanted(self) -> None:
        """For as long as the server runs."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for stay in list(self._stays):
                if stay.slot.stay is stay and (why := self._why_unwanted(stay)):
                    await self._unload(stay, why)

    def close(self) -> None:
        for _, served in self:
            served.loaded.close()

    def _why_unwanted(self, stay: Stay) -> str | None:
        """The only model stays when its engine has stopped, and `/health` says so."""
        if stay.users or not stay.served:
            return None
        if stay.served.loaded.stopped:
            return "its engine has stopped" if self._settings.models else None
        patience = stay.served.settings.server.unload_after / 1000
        is_due = 0 < patience <= time.monotonic() - stay.last_used
        return f"it has been idle for {patience:g} s" if is_due else None

    async def _load(self, stay: Stay) -> None:
        slot, began = stay.slot, time.perf_counter()
        try:
            settings, stay.size, slot.use = await _in_background(slot.fit)
            async with self._room:
                if not await self._make_room(stay):
                    return
                self._stays.append(stay)
            stay.served = await _in_background(partial(Served.load, settings))
            gc.freeze()
            slot.failure, slot.loads, stay.last_used = None, slot.loads + 1, time.monotonic()
            seconds = time.perf_counter() - began
            log.info("Loaded %s in %.1f s", slot.name, seconds)
            self._journal.write("model_loaded", model=slot.name, bytes=stay.size, seconds=seconds)
        except Exception as error:
            self.note_failure(slot, error)
        finally:
            if not stay.served:
                self._forget(stay)
            stay.settled.set()

    async def _make_room(self, stay: Stay) -> bool:
        """False if nobody waits for it any more."""
        check_fits(stay.slot.name, stay.size, self.budget)
        while stay.users:
            leaving = [its for its in self._stays if its.slot.stay is not its]
            is_doubled = any(its.slot is stay.slot for its in leaving)
            if self.used + stay.size <= self.budget and not is_doubled:
                return True
            victim = min(leaving or self._stays, key=lambda its: (its.users > 0, its.last_used))
            await self._unload(victim, f"{stay.slot.name} needs the room")
        return False

    async def _unload(self, stay: Stay, why: str) -> None:
        """It takes no new request, and ends those that it has."""
        is_ours = stay.slot.stay is stay
        stay.detach()
        await stay.settled.wait()
        await stay.idle.wait()
        if is_ours and stay.served:
            await asyncio.to_thread(stay.served.loaded.close)
            stay.served = None
            await asyncio.to_thread(_free_memory)
            self._forget(stay)
            log.info("Unloaded %s, as %s", stay.slot.name, why)
            self._journal.write("model_unloaded", model=stay.slot.name)
        await stay.gone.wait()

    def _forget(self, stay: Stay) -> None:
        stay.detach()
        stay.gone.set()
        with suppress(ValueError):
            self._stays.remove(stay)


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
