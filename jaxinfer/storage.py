"""The user's cache folder, and writing folders so that they appear whole or not at all."""

import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxinfer.errors import ConfigError

_PARTIAL = ".jaxinfer-partial-"


def cache_folder(name: str) -> Path:
    """A subfolder of the cache, made on first use and private to the user."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxinfer"
    folder = Path(os.environ.get("JAXINFER_CACHE") or default).expanduser().absolute() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot create the cache folder {folder}: {error.strerror}. "
            "Set JAXINFER_CACHE to a writable folder."
        ) from None
    return folder


def digest(*parts: object) -> str:
    """A cache key for values whose `repr` identifies them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextmanager
def published(target: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which becomes `target` if the block ends without an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _locked(target.parent):  # or another writer could sweep ours before we have locked it
        _sweep(target.parent)
        partial = target.parent / f"{_PARTIAL}{uuid.uuid4().hex}"
        partial.mkdir()
        claim = os.open(partial, os.O_RDONLY)
        _try_lock(claim, wait=True)
    try:
        yield partial
        for path in partial.rglob("*"):  # a power cut must not publish empty files either
            with _opened(path) as descriptor:
                os.fsync(descriptor)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(claim)


def discard(folder: Path) -> None:
    """Removes a folder so that no reader finds half of it."""
    folder.rename(hidden := folder.parent / f"{_PARTIAL}{uuid.uuid4().hex}")
    shutil.rmtree(hidden, ignore_errors=True)


def sweep(folder: Path) -> None:
    with _locked(folder):
        _sweep(folder)


def _sweep(folder: Path) -> None:
    """Removes what killed writers left. A live writer holds a lock on its folder."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError), _opened(partial) as descriptor:
            if _try_lock(descriptor, wait=False):
                shutil.rmtree(partial)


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
