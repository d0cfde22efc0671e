"""Plans in the cache, so that a warm start builds no model, and imports neither one nor Flax."""

import logging
import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.errors import EngineError
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.validation import check_suits, with_adapters
from jaxinfer.platform import machine, private_files
from jaxinfer.platform.device import Device
from jaxinfer.platform.fingerprint import fingerprint
from jaxinfer.platform.storage import cache_folder, digest
from jaxinfer.runtime.plan import Plan

if TYPE_CHECKING:
    from jaxinfer.runtime.sharding import Sharding

_OF_THIS_PROCESS = "bundle", "device", "build"  # the fields that are not stored


def stored_plan(settings: Settings, device: Device) -> Plan:
    """What `plan_for` gives. One that came with a warning is made anew, and so warns again."""
    check_suits(settings, bundle := open_model(settings.model))

    def make() -> Plan:
        from jaxinfer.loader.planning import plan_for

        return plan_for(settings, bundle, device)

    if not bundle.stamp:
        return make()
    log = logging.getLogger("jaxinfer")
    path = cache_folder("executables") / _key(settings, bundle, device)
    if payload := private_files.read(path):
        stored = pickle.loads(payload)
        return Plan(**stored, bundle=bundle, device=device, build=_builder(make, stored))
    (warnings := BufferingHandler(2**30)).setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        plan = make()
    finally:
        log.removeHandler(warnings)
    # With warnings off, nothing would show that a GPU's kernels have gone unchecked.
    is_vetted = log.isEnabledFor(logging.WARNING) or device.platform == "cpu"
    if plan.has_only_decoder and is_vetted and not warnings.buffer:
        names = (field.name for field in fields(plan) if field.name not in _OF_THIS_PROCESS)
        private_files.write(path, pickle.dumps({name: getattr(plan, name) for name in names}))
    return plan


def _key(settings: Settings, bundle: Bundle, device: Device) -> str:
    """All that planning reads."""
    sections = settings.model, with_adapters(settings), settings.speculative, settings.distributed
    host = machine.usable_cores(), machine.total_memory(), os.environ.get("JAXINFER_CPU_ISA")
    hears = logging.getLogger("jaxinfer").isEnabledFor(logging.WARNING)
    return digest(
        fingerprint(device), device.kind, device.is_shared, host, bundle.stamp, sections, hears
    )


def _builder(make: Callable[[], Plan], stored: dict[str, Any]) -> Callable[[], "Sharding"]:
    lock = threading.Lock()

    @cache
    def build() -> "Sharding":
        plan = make()
        if plan.networks_key != stored["networks_key"] or plan.ops != stored["ops"]:
            raise EngineError(
                "the stored plan is outdated: run `jaxinfer cache prune --executables`"
            )
        return plan.sharding

    def once() -> "Sharding":
        with lock:
            return build()

    return once
