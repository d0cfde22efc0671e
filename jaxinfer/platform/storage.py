"""The user's cache folder, and writing folders so that they appear whole or not at all."""

import fcntl
import hashlib
import logging
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jaxinfer.errors import ConfigError

log = logging.getLogger(__name__)

_PARTIAL = ".jaxinfer-partial-"
_GROWTH = ".jaxinfer-growth"  # a line with the bytes of each write since the cache was last tidied


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxinfer"
    return Path(os.environ.get("JAXINFER_CACHE") or default).expanduser().absolute()


def cache_folder(name: str) -> Path:
    """A subfolder of the cache, made on first use and private to the user."""
    folder = cache_root() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot create the cache folder {folder}: {error.strerror}. "
            "Set JAXINFER_CACHE to a writable folder."
        ) from None
    return folder


def contexts_folder(parent: Path | None = None) -> Path:
    """Of the prefix cache's disk tier."""
    return (parent or cache_root()).absolute() / "contexts"


def digest(*parts: object) -> str:
    """A cache key for values whose `repr` identifies them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def file_states(folder: Path) -> list[os.stat_result]:
    return [path.stat() for path in sorted(folder.rglob("*")) if path.is_file()]


def folder_size(folder: Path) -> int:
    return sum(status.st_size for status in file_states(folder))


def note_use(path: Path) -> None:
    """For eviction, as a file system need not keep the time of a read."""
    with suppress(OSError):
        os.utime(path)


def note_growth(size: int) -> None:
    with suppress(OSError), (cache_root() / _GROWTH).open("a") as tally:
        tally.write(f"{size}\n")


def has_grown_by(size: int) -> bool:
    """Since this was last true. It spares most starts a walk through the whole cache."""
    with suppress(OSError):
        lines = (tally := cache_root() / _GROWTH).read_bytes().split()
        if sum(map(int, filter(bytes.isdigit, lines))) >= size:
            tally.unlink()
            return True
    return False


@contextmanager
def published(target: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which becomes `target` if the block ends without an error.

    If that is an empty folder already, its owner and permissions hold from the start.
    """
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, partial := _hidden_beside(target), ignore_errors=True)
        with _locked(target.parent):  # or another writer could sweep ours before we have locked it
            _sweep(target.parent)
            partial.mkdir()
            _try_lock(cleanup.enter_context(_opened(partial)), wait=True)
        if target.is_dir():
            _copy_access(target, partial)
        yield partial
        for path in partial.rglob("*"):  # a power cut must not publish empty files either
            with _opened(path) as descriptor:
                os.fsync(descriptor)
        partial.rename(target)


def _copy_access(folder: Path, to: Path) -> None:
    shutil.copystat(folder, to)  # with any access control list
    status = folder.stat()
    with suppress(OSError):  # only root can give a folder away
        os.chown(to, status.st_uid, -1)
    if to.stat().st_gid != status.st_gid:
        try:
            os.chown(to, -1, status.st_gid)
        except OSError:  # then what that group may do must not pass to another
            to.chmod(status.st_mode & ~stat.S_IRWXG)


def write_whole(path: Path, *pieces: bytes | memoryview, mode: int = 0o666) -> None:
    with writing_whole(path, mode) as file:
        file.writelines(pieces)


@contextmanager
def writing_whole(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Creates or replaces a file so that no reader finds half of it."""
    partial = _hidden_beside(path)
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            _try_lock(file.fileno(), wait=True)
            yield file
            file.flush()
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def exclusively(work: str) -> Iterator[None]:
    """Waits for any other user of the cache who is doing that work.

    It only saves doing it twice, so a cache that cannot be written goes without.
    """
    with ExitStack() as held:
        with suppress(OSError, ConfigError):
            path = cache_folder("locks") / digest(work)
            file = held.enter_context(path.open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.warning("Waiting for another process, which is %s", work)
                fcntl.flock(file, fcntl.LOCK_EX)
            held.callback(path.unlink, missing_ok=True)
        yield


def discard(path: Path) -> None:
    """Removes it so that no reader finds half of it."""
    with suppress(FileNotFoundError):
        path.rename(hidden := _hidden_beside(path))
        _remove(hidden)


def sweep(folder: Path) -> None:
    with _locked(folder):
        _sweep(folder)


def _sweep(folder: Path) -> None:
    """Removes what killed writers left. A live writer holds a lock on what it writes."""
    for partial in folder.glob(_PARTIAL + "[0-9a-f]" * 32):
        with suppress(OSError), _opened(partial) as descriptor:
            if _try_lock(descriptor, wait=False):
                _remove(partial)


def _hidden_beside(path: Path) -> Path:
    return path.parent / f"{_PARTIAL}{uuid.uuid4().hex}"


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _try_lock(descriptor: int, *, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:  # it is held, or the file system cannot lock folders and so nothing is swept
        return False
    return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        _try_lock(descriptor, wait=True)
        yield


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def record_path(*key: object) -> Path:
    """Of a short text about a model's name. Eviction leaves those, as only the hub could say."""
    return cache_root() / "names" / digest(*key)


def read_record(path: Path) -> str:
    """Empty if there is none."""
    with suppress(OSError, ValueError):
        return path.read_text()
    return ""


def write_record(path: Path, text: str) -> None:
    cache_folder(path.parent.name)
    write_whole(path, text.encode())
