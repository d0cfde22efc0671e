"""Memory for weights. A decode step reads all of them, and is slower on small pages."""

import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from jaxinfer.platform import numa

_HUGE_PAGE = 2 * 2**20
_ENOUGH = 0.75  # of a file on huge pages. A copy is seldom all on them either


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed, aligned so that JAX takes it without a copy, and on huge pages if there are any."""
    array = _advised(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    if len(nodes := numa.usable_nodes()) > 1:  # or all would lie by the thread that fills it
        numa.interleave(array.ctypes.data, size, nodes)
    return array


def map_file(file: BinaryIO) -> NDArray[np.uint8]:
    """Read-only, on pages that all processes share."""
    return _advised(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_as_fast_as_a_copy(mapped: NDArray[np.uint8]) -> bool:
    """Once it has been read. Only some file systems give huge pages, and none spreads them."""
    if mapped.size < 4 * _HUGE_PAGE:
        return True
    if len(numa.usable_nodes()) > 1:
        return False
    return not _are_enabled() or _huge_bytes(mapped) >= _ENOUGH * mapped.size


def _advised(memory: mmap.mmap) -> NDArray[np.uint8]:
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _are_enabled() -> bool:
    with suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


def _huge_bytes(mapped: NDArray[np.uint8]) -> int:
    """The kernel counts them anew for each mapping that is read, so this stops at ours."""
    start, is_ours, kibibytes = f"{mapped.ctypes.data:08x}-", False, 0
    with suppress(OSError), Path("/proc/self/smaps").open(errors="replace") as lines:
        for line in lines:
            if (is_ours := is_ours or line.startswith(start)) and line.startswith("VmFlags"):
                break
            if is_ours and (count := re.match(r"(?:File|Shmem)PmdMapped: +(\d+)", line)):
                kibibytes += int(count[1])
    return kibibytes * 1024
