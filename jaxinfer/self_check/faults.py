"""Which kernels fail their check. A pass is remembered, so that a warm start runs none."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jaxinfer.platform.device import Device
from jaxinfer.platform.fingerprint import fingerprint
from jaxinfer.platform.storage import cache_folder, digest
from jaxinfer.self_check.miniature import Subject
from jaxinfer.self_check.process import Verdict, run_apart, run_here
from jaxinfer.self_check.trial import try_kernels

log = logging.getLogger(__name__)


def kernels_to_check(ops: object, device: Device) -> tuple[str, ...]:
    """Only the GPU's back end names its kernels."""
    return getattr(ops, "kernels", ()) if device.is_present else ()


def find_faults(subject: Subject, ops: Any, names: Sequence[str], device: Device) -> dict[str, str]:
    """By the name of each of those kernels that cannot be used, why not."""

    def fault_of(*kernels: str) -> str | None:
        return _check(subject, replace(ops, kernels=kernels), device) if kernels else None

    if not (fault := fault_of(*names)):
        return {}
    alone = {name: fault_of(name) for name in names} if len(names) > 1 else {}
    faults = {name: reason for name, reason in alone.items() if reason}
    others = [name for name in names if name not in faults]
    if together := fault_of(*others) if faults else fault:
        faults |= dict.fromkeys(others, together)
    return {
        name: f"the {name} kernel failed its check on {device.name}: {reason}"
        for name, reason in faults.items()
    }


def _check(subject: Subject, ops: Any, device: Device) -> str | None:
    passed = cache_folder("executables") / digest(fingerprint(device), subject, ops)
    if passed.exists():  # an empty file, which is pruned with the executables
        return None
    log.info("Checking %s against the reference", ops.describe())
    trial = partial(try_kernels, subject, ops)
    verdict, reason = run_apart(trial, device)
    if verdict is Verdict.NO_ROOM:  # ours has the GPU's memory, and has put nothing there yet
        log.warning("The GPU kernels are checked in this process, as another failed: %s", reason)
        verdict, reason = run_here(trial, device)
    if verdict is Verdict.PASSED:
        with suppress(OSError):
            passed.touch()
    elif verdict is not Verdict.FAILED:
        log.warning("The GPU kernels run unchecked, as their check could not finish: %s", reason)
    return reason if verdict is Verdict.FAILED else None
