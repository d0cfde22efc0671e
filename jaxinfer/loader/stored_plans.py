"""Plans in the cache, so that a warm start builds no model, and imports neither one nor Flax."""

import logging
import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING

from msgspec import structs

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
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
    if not bundle.stamp:
        return _plan_for(settings, bundle, device)
    log = logging.getLogger("jaxinfer")
    settled = structs.replace(settings, engine=with_adapters(settings), adapters={})
    path = cache_folder("executables") / _key(settled, bundle, device)
    if payload := private_files.read(path):
        build = _builder(settled, bundle, device)
        return Plan(**pickle.loads(payload), bundle=bundle, device=device, build=build)
    (warnings := BufferingHandler(2**30)).setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        plan = _plan_for(settings, bundle, device)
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
    sections = settings.model, settings.engine, settings.speculative, settings.distributed
    host = machine.usable_cores(), machine.total_memory(), os.environ.get("JAXINFER_CPU_ISA")
    hears = logging.getLogger("jaxinfer").isEnabledFor(logging.WARNING)
    return digest(
        fingerprint(device), device.kind, device.is_shared, host, bundle.stamp, sections, hears
    )


def _plan_for(settings: Settings, bundle: Bundle, device: Device) -> Plan:
    from jaxinfer.loader.planning import plan_for

    return plan_for(settings, bundle, device)


def _builder(settings: Settings, bundle: Bundle, device: Device) -> Callable[[], "Sharding"]:
    """It may run long after the start, so it reads no adapter's folder and checks no kernel."""
    lock, described = threading.Lock(), replace(device, is_present=False)
    build = cache(lambda: _plan_for(settings, bundle, described).sharding)

    def once() -> "Sharding":
        with lock:
            return build()

    return once
