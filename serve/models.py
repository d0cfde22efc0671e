"""A server's models, by the names that requests use. Nothing else can be opened."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Self

from jaxinfer.config import Settings
from jaxinfer.converters.locating import source_files
from jaxinfer.errors import ConfigError, Error
from jaxinfer.loader.catalog import Entry, name_for
from jaxinfer.loader.conversions import despite_damage
from jaxinfer.loader.models import model_type
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.validation import use_of
from jaxinfer.models.task import Use, wrong_use
from jaxinfer.platform import allocator
from jaxinfer.platform.device import find_device
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.residency import Fitted, Residency, Slot, check_fits
from jaxinfer.serve.served import Served

log = logging.getLogger(__name__)

_HOST_SHARE = 0.75  # of a CPU's memory, as the system lives there too
_USUAL_REQUESTS = 64  # that are taken to run at once in a model that is not yet loaded


class Models:
    def __init__(self, settings: Settings, residency: Residency) -> None:
        self.settings, self.residency = settings, residency
        self.slots = slots = residency.slots
        usual = settings.engine.max_pending_requests + _USUAL_REQUESTS
        self.places = sum(slot.served.places if slot.served else usual for slot in slots)
        names = Counter(name for slot in slots for name in (slot.name, *slot.adapters))
        if twice := next((name for name, count in names.items() if count > 1), None):
            if any(twice in slot.adapters for slot in slots if slot.name == twice):
                raise ConfigError(f"the adapter {twice!r} has the model's own name")
            raise ConfigError(f"two models or adapters are called {twice!r}")

    @classmethod
    def alone(cls, served: Served, journal: Journal, size: int = 0) -> Self:
        settings, loaded = served.settings, served.loaded
        fitted = Fitted(settings, size, loaded.use)
        slot = Slot(settings.server.model_id or loaded.name, lambda: fitted, [*settings.adapters])
        slot.adopt(served, size)
        return cls(settings, Residency(settings, [slot], math.inf, journal))

    @classmethod
    def start(cls, settings: Settings, entries: Sequence[Entry], journal: Journal) -> Self:
        """It loads `[model]`, whose failure ends the start only if there is no other."""
        if not entries:
            if not (budget := settings.server.model_memory):
                return cls.alone(Served.load(settings), journal)
            check_fits(settings.model.path, (fitted := _fit(settings, budget)).size, budget)
            return cls.alone(Served.load(fitted.settings), journal, fitted.size)
        allocator.budget_elsewhere()
        budget = _budget(settings)
        slots = [_slot(entry, budget) for entry in entries]
        residency = Residency(settings, slots, budget, journal)
        if settings.model.path:
            _load_default(slots[0], residency, is_named=bool(entries[0].name))
        return cls(settings, residency)

    @property
    def are_several(self) -> bool:
        return bool(self.settings.models)

    def named(self, name: object) -> Slot | None:
        return next((slot for slot in self.slots if name in slot.ids), None)

    def require(self, name: object) -> Slot:
        """The model of that name, or with an adapter of that name."""
        if slot := self.named(name):
            return slot
        served = ", ".join(repr(id) for slot in self.slots for id in slot.ids)
        message = f"the model {name!r:.200} is not served here, only {served}"
        raise Refused(404, "model_not_found", message)

    async def choose(self, name: object, use: Use) -> Slot:
        """A model of another task is refused before it loads."""
        slot = await self._first_for(use) if name is None else self.require(name)
        own = await self.residency.use_of(slot)
        if own not in (None, use) and (own, use) != ("rerank", "classify"):
            raise wrong_use(slot.name, own or use, use)
        return slot

    async def _first_for(self, use: Use) -> Slot:
        """One that cannot be opened may be an embedder, for whose vectors no other's will do."""
        for slot in self.slots:
            if (own := await self.residency.use_of(slot)) == use or (use == "embed" and not own):
                return slot
        return next((slot for slot in self.slots if not slot.use), self.slots[0])


def _budget(settings: Settings) -> int:
    device, engine = find_device(settings.engine.device), settings.engine
    share = min(engine.memory_share, _HOST_SHARE if device.platform == "cpu" else 1)
    automatic = min(int(share * device.memory), device.memory - engine.memory_headroom)
    return settings.server.model_memory or automatic


@despite_damage
def _fit(settings: Settings, budget: int) -> Fitted:
    bundle = open_model(settings.model)
    return Fitted(*model_type(bundle).within(settings, bundle, budget), use_of(bundle))


def _slot(entry: Entry, budget: int) -> Slot:
    written = entry.written
    name = entry.name or name_for(written.model.path)
    try:
        source_files(written.model.path)
    except Error as error:
        log.warning("%s will not load: %s", name, error)
    return Slot(name, lambda: _fit(entry.settings(), budget), [*written.adapters])


def _load_default(slot: Slot, residency: Residency, *, is_named: bool) -> None:
    try:
        settings, size, _ = slot.fit()
        check_fits(slot.name, size, residency.budget)
        served = Served.load(settings)
    except Error as error:
        return residency.note_failure(slot, error)
    slot.name = slot.name if is_named else settings.server.model_id or served.loaded.name
    slot.adopt(served, size)
