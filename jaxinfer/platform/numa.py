"""Spreading memory over the NUMA nodes of a Linux machine, so that all their channels serve it."""

import ctypes
import logging
import os
import platform
from collections.abc import Collection
from pathlib import Path

log = logging.getLogger(__name__)

_CPUS = Path("/sys/devices/system/cpu")
_MBIND = {"x86_64": 237, "aarch64": 235}  # libc has no wrapper for it
_INTERLEAVE, _MOST_NODES = 3, 1024


def usable_nodes() -> set[int]:
    """Those with a core that this process may run on."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    links = (link for cpu in cpus for link in _CPUS.glob(f"cpu{cpu}/node[0-9]*"))
    return {int(link.name.removeprefix("node")) for link in links}


def interleave(address: int, size: int, nodes: Collection[int]) -> None:
    """Pages that have yet to be touched then go to those nodes in turn."""
    mask = sum(1 << node for node in nodes).to_bytes(_MOST_NODES // 8, "little")
    numbers = map(ctypes.c_long, [_MBIND[platform.machine()], address, size, _INTERLEAVE])
    if ctypes.CDLL(None, use_errno=True).syscall(*numbers, mask, ctypes.c_long(_MOST_NODES), 0):
        reason = os.strerror(ctypes.get_errno())
        log.warning("The weights cannot be spread over the NUMA nodes, which is slower: %s", reason)
