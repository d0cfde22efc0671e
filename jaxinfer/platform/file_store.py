"""A private folder of checksummed files, from which the least recently used go when it is full.

It is a cache, which several processes may share: whatever goes wrong with a file, it is only
absent. Nothing is synced, as the checksum also finds what a power cut has left.
"""

import errno
import heapq
import logging
import os
import queue
import secrets
import shutil
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from jaxinfer.platform.private_files import is_private
from jaxinfer.platform.storage import sweep, write_whole

log = logging.getLogger(__name__)

_HEX = "[0-9a-f]"
_SECRET = "secret"
_CHECKSUM_BYTES = 16
_SPARE_BYTES, _SPARE_SHARE = 2**30, 0.05  # it leaves the lesser of these free on its disk
_RECOUNTS = 16  # for each capacity that it writes, to learn what other processes have added


def stored_files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """No file of another form is ours."""
    for path in folder.glob(f"{_HEX * 2}/{_HEX * 32}-{_HEX * 32}"):
        with suppress(OSError):
            yield path, path.lstat()


def sweep_store(folder: Path) -> None:
    for subfolder in folder.glob(_HEX * 2):
        with suppress(OSError):
            sweep(subfolder)


def claim(folder: Path) -> None:
    """Makes the folder, and closes it to other users."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (status := folder.stat()).st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it belongs to another user")
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "it cannot be written")
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)


def lasting_secret(folder: Path) -> bytes:
    """Random bytes, which stay the same for as long as the folder can keep them."""
    path, new = folder / _SECRET, secrets.token_bytes(16)
    with suppress(OSError):
        if is_private(path.stat()) and len(known := path.read_bytes()) == len(new):
            return known
    with suppress(OSError):
        claim(folder)
        write_whole(path, new, mode=0o600)
    return new


class FileStore:
    """A file's name is two digests, as `FAMILY-MEMBER`. Any thread may read."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity = folder, capacity
        self.size = self.errors = 0
        self._sizes: dict[Path, int] = {}
        self._by_age: list[tuple[int, Path]] = []  # a heap, whose times may be out of date
        self._uncounted, self._is_failing, self._is_closed = 0, False, False
        self._writes = queue.Queue[Callable[[], object] | None]()
        self._writes.put(self._recount)
        threading.Thread(target=self._work, name="disk", daemon=True).start()

    def has(self, name: str) -> bool:
        return os.access(self._path(name), os.F_OK)

    def family(self, digest: str) -> list[str]:
        with suppress(OSError):
            names = os.listdir(self._path(digest).parent)  # noqa: PTH208
            return [name for name in names if name.startswith(digest)]
        return []

    def peek(self, name: str, size: int) -> bytes:
        """Its first bytes, unchecked."""
        with suppress(OSError), self._path(name).open("rb", buffering=0) as file:
            return file.read(_CHECKSUM_BYTES + size)[_CHECKSUM_BYTES:]
        return b""

    def read(self, name: str) -> memoryview | None:
        """One that cannot be trusted is removed, so that it is written anew."""
        try:
            with self._path(name).open("rb", buffering=0) as file:
                if not is_private(os.fstat(file.fileno())):
                    raise ValueError("another user could have written it")
                whole = memoryview(file.read())
            if _checksum(name, [whole[_CHECKSUM_BYTES:]]) != whole[:_CHECKSUM_BYTES]:
                raise ValueError("it is damaged")
            return whole[_CHECKSUM_BYTES:]
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self._note_error("read", error)
            with suppress(OSError):
                self._path(name).unlink()
            return None

    def touch(self, name: str, used_ns: int) -> None:
        with suppress(OSError):
            os.utime(self._path(name), ns=(used_ns, used_ns))

    def later(self, work: Callable[[], object]) -> None:
        """On its own thread, and in order. Only such work may `write` and `remove`."""
        if self._is_closed:  # by a finalizer that could not wait for the engine
            self.wait()
            self._attempt(work)
        else:
            self._writes.put(work)

    def wait(self) -> None:
        self._writes.join()

    def close(self) -> None:
        self._is_closed = True
        self._writes.put(None)

    def write(self, name: str, pieces: Sequence[Any], used_ns: int) -> bool:
        """False if all that it could push out has been used later."""
        path, size = self._path(name), _CHECKSUM_BYTES + sum(memoryview(p).nbytes for p in pieces)
        if self._uncounted > self.capacity // _RECOUNTS or not self._by_age:
            self._recount()
        if not self.folder.exists():  # the user has cleared it
            claim(self.folder)
        disk = shutil.disk_usage(self.folder)
        free = disk.free - min(_SPARE_BYTES, int(disk.total * _SPARE_SHARE))
        if size > self.size + free:
            raise OSError(errno.ENOSPC, "its disk is full")
        room = min(self.capacity, self.size + free)
        if size > room or not self._trim(room - size, used_ns):
            return False
        path.parent.mkdir(0o700, exist_ok=True)
        write_whole(path, _checksum(name, pieces), *pieces, mode=0o600)
        self.touch(name, used_ns)
        self.size += size - self._sizes.get(path, 0)
        self._sizes[path], self._is_failing = size, False
        self._uncounted += size
        heapq.heappush(self._by_age, (used_ns, path))
        return True

    def remove(self, name: str) -> None:
        (path := self._path(name)).unlink(missing_ok=True)
        self.size -= self._sizes.pop(path, 0)

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / name

    def _work(self) -> None:
        while work := self._writes.get():
            self._attempt(work)
            del work  # with what it holds
            self._writes.task_done()
        self._writes.task_done()

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._note_error("written", error)

    def _recount(self) -> None:
        sweep_store(self.folder)
        files = dict(stored_files(self.folder))
        self._sizes = {path: status.st_size for path, status in files.items()}
        self._by_age = sorted((status.st_mtime_ns, path) for path, status in files.items())
        self.size, self._uncounted = sum(self._sizes.values()), 0
        self._trim(self.capacity, 2**63)

    def _trim(self, size: int, spared_since: int) -> bool:
        while self.size > size and self._by_age and self._by_age[0][0] < spared_since:
            known, path = heapq.heappop(self._by_age)
            with suppress(FileNotFoundError):
                if (used := path.lstat().st_mtime_ns) > known:
                    heapq.heappush(self._by_age, (used, path))
                    continue
            self.remove(path.name)
        return self.size <= size

    def _note_error(self, verb: str, error: Exception) -> None:
        """One line, until a file has been written again."""
        self.errors += 1
        if not self._is_failing:
            facts = self.folder, verb, getattr(error, "strerror", None) or error
            log.warning("Going without a file in %s, which cannot be %s: %s", *facts)
        self._is_failing = True


def _checksum(name: str, pieces: Sequence[Any]) -> bytes:
    """With the name, so that no other file passes for it."""
    state = xxhash.xxh3_128(name.encode())
    for piece in pieces:
        state.update(piece)
    return state.digest()
