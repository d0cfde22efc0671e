"""Spreading memory over the NUMA nodes of a Linux machine, so that all their channels serve it."""

import ctypes
import logging
import os
import platform
from collections.abc import Collection
from pathlib import Path

log = logging.getLogger(__name__)

_CPUS = Path("/sys/devices/system/cpu")
_CALLS = {"x86_64": (239, 237), "aarch64": (236, 235)}  # get_mempolicy and mbind. libc lacks them
_DEFAULT, _INTERLEAVE, _MOST_NODES = 0, 3, 1024


def usable_nodes() -> set[int]:
    """Those with a core that this process may run on."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    links = (link for cpu in cpus for link in _CPUS.glob(f"cpu{cpu}/node[0-9]*"))
    return {int(link.name.removeprefix("node")) for link in links}


def interleave(address: int, size: int, nodes: Collection[int]) -> None:
    """Pages that have yet to be touched then go to those nodes in turn, unless the user has set a
    policy for the process, as `numactl` does."""
    (get_policy, bind), policy = _CALLS[platform.machine()], ctypes.c_int(_DEFAULT)
    _system_call(get_policy, ctypes.addressof(policy), 0, 0, 0, 0)
    mask = sum(1 << node for node in nodes).to_bytes(_MOST_NODES // 8, "little")
    if policy.value == _DEFAULT and _system_call(
        bind, address, size, _INTERLEAVE, mask, _MOST_NODES, 0
    ):
        reason = os.strerror(ctypes.get_errno())
        log.warning("The weights cannot be spread over the NUMA nodes, which is slower: %s", reason)


def _system_call(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)
    return ctypes.CDLL(None, use_errno=True).syscall(*words)
