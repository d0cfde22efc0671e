"""Plans in the cache, so that a warm start builds no model.

A plain decoder's holds no Flax module, so neither a family nor Flax is then imported. The host
works with a tower, an encoder and a drafter, so those are part of their plan.
"""

import io
import logging
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import structs

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.speculative import COMPANIONS, companion_source
from jaxinfer.distributed.topology import topology_of
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.validation import check_suits, with_adapters
from jaxinfer.platform import machine, private_files
from jaxinfer.platform.device import Device
from jaxinfer.platform.fingerprint import fingerprint
from jaxinfer.platform.storage import cache_folder, digest
from jaxinfer.runtime.network_plan import Networks
from jaxinfer.runtime.plan import Plan

if TYPE_CHECKING:
    from jaxinfer.runtime.encoders.conformer_plan import ConformerPlan
    from jaxinfer.runtime.encoders.pooling import PoolingPlan

P = TypeVar("P", Plan, "ConformerPlan", "PoolingPlan")


def stored_plan(settings: Settings, device: Device) -> Plan:
    def make(*given: Any) -> Plan:
        from jaxinfer.loader.planning import plan_for

        return plan_for(*given)

    return stored(make, settings, open_model(settings.model), device)


def stored(
    make: Callable[[Settings, Bundle, Device], P],
    settings: Settings,
    bundle: Bundle,
    device: Device,
) -> P:
    """What `make` gives. One that came with a warning is made anew, and so warns again."""
    check_suits(settings, bundle)
    if not bundle.stamp:
        return make(settings, bundle, device)
    log, settled = logging.getLogger("jaxinfer"), settings
    if settings.adapters:
        settled = structs.replace(settings, engine=with_adapters(settings), adapters={})
    path = cache_folder("executables") / digest(make.__qualname__, _key(settled, bundle, device))
    if payload := private_files.read(path):
        # It may run long after the start, so it reads no adapter's folder and checks no kernel.
        described = replace(device, is_present=False)
        networks = Networks(lambda: make(settled, bundle, described).sharding)
        return _Unpickler(payload, bundle, device, networks).load()
    (warnings := BufferingHandler(2**30)).setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        plan = make(settings, bundle, device)
    finally:
        log.removeHandler(warnings)
    # With warnings off, nothing would show that a GPU's kernels have gone unchecked.
    is_vetted = log.isEnabledFor(logging.WARNING) or device.platform == "cpu"
    if is_vetted and not warnings.buffer:
        _Pickler(file := io.BytesIO()).dump(replace(plan))  # without what it has cached
        private_files.write(path, file.getvalue())
    return plan


def _key(settings: Settings, bundle: Bundle, device: Device) -> str:
    """All that planning reads."""
    sections, topology = (
        (settings.model, settings.engine, settings.speculative),
        topology_of(settings),
    )
    others = (
        settings.pooling,
        settings.speech,
        settings.vision,
        topology.ranks,
        len(topology.places),
        len(topology.nodes),
    )
    stamps = [bundle.stamp]
    if settings.speculative.backend in COMPANIONS:
        stamps.append(open_model(companion_source(settings)).stamp)
    host = machine.usable_cores(), machine.total_memory(), os.environ.get("JAXINFER_CPU_ISA")
    hears = logging.getLogger("jaxinfer").isEnabledFor(logging.WARNING)
    kind = fingerprint(device), device.kind, device.is_shared
    return digest(kind, host, stamps, sections, others, hears)


class _Pickler(pickle.Pickler):
    """It leaves out what belongs to this process."""

    def persistent_id(self, part: object) -> object:
        if isinstance(part, Bundle):
            return Bundle, part.stamp
        return (type(part), None) if isinstance(part, Device | Networks) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, bundle: Bundle, device: Device, networks: Networks) -> None:
        super().__init__(io.BytesIO(payload))
        self._bundle, self._own = bundle, {Device: device, Networks: networks}

    def persistent_load(self, id: Any) -> object:
        """A bundle that a drafter has joined keeps the stamp of both."""
        kind, stamp = id
        return replace(self._bundle, stamp=stamp) if kind is Bundle else self._own[kind]
