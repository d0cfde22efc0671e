"""What this process may use of the host."""

import ctypes
import gc
import math
import os
import platform
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxinfer.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")
_DEFERRED = 5000  # lesser collections. It is finite, in case such spans overlap without end

_deferrals: list[int] = []  # the first is the usual threshold


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _limits(name: str) -> list[list[int]]:
    """The numbers in a file of our cgroup and of each of its ancestors that sets a limit."""
    ours = _CGROUP / _read(Path("/proc/self/cgroup")).rpartition("0::/")[2].strip()
    folders = [folder for folder in [ours, *ours.parents] if folder.is_relative_to(_CGROUP)]
    found = [_read(folder / name).split() for folder in folders]
    return [list(map(int, words)) for words in found if words and words[0].isdigit()]


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(Path(siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)}
    old = [_read(_CGROUP / f"cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]  # v1
    quotas = _limits("cpu.max") + ([list(map(int, old))] if all(map(str.isdigit, old)) else [])
    return min([len(cores), *(math.ceil(quota / period) for quota, period in quotas)])


def total_memory() -> int:
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(limit for (limit,) in limits)])


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # Linux's getrusage would also count the parent's memory at the time of the fork.
    if high_water := _field("/proc/self/status", "VmHWM"):
        return int(high_water.split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def release_freed_memory() -> None:
    """glibc keeps what threads have freed, which after reading a model is hundreds of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def collect_garbage_after(objects: int) -> None:
    """Lets so many short-lived objects exist at once without setting off Python's collector.

    It would take them for lasting ones, and so keep walking the whole heap, for 100 ms at a time.
    """
    if 0 < gc.get_threshold()[0] < objects:
        gc.set_threshold(objects)


@contextmanager
def no_full_collections() -> Iterator[None]:
    """For one thread, while millions of objects live that are in no cycle.

    Each full collection would walk them all, and stop every thread for up to a second.
    """
    _deferrals.append(gc.get_threshold()[2])
    gc.set_threshold(*gc.get_threshold()[:2], _DEFERRED)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], _deferrals.pop())


def identity() -> str:
    """The same for processes that share cores and memory."""
    return socket.gethostname() + _read(Path("/proc/sys/kernel/random/boot_id"))


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
    return listener


def host_and_port(listener: socket.socket, host: str) -> str:
    """As in a URL."""
    return f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def cpu_features() -> str:
    return _field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "Features") or cpu_name()


def _field(path: str, name: str) -> str:
    lines = (line.partition(":") for line in _read(Path(path)).splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")
