"""Noticing that files have changed since they were first read.

Whatever opens a model's file calls `note` first. A reader may then come back to it by name: if
nothing has changed in the end, all that it read was of one model.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jaxinfer.errors import ModelError


class State(NamedTuple):
    """No write leaves it the same, as a ctime cannot be set. A chmod or a new link changes it."""

    size: int
    inode: int
    mtime: int
    ctime: int


def state_of(path: Path) -> State | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return State(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@dataclass
class Watch:
    states: dict[Path, State | None] = field(default_factory=dict)  # None if it was not there
    trusted: set[Path] = field(default_factory=set)
    downloads: set[Path] = field(default_factory=set)

    def changed(self) -> Path | None:
        return next((path for path, was in self.states.items() if state_of(path) != was), None)

    def require_unchanged(self) -> None:
        if path := self.changed():
            raise ModelError(
                f"{path} changed while it was being read: try again once it is written"
            ) from None


_watches = ContextVar[tuple[Watch, ...]]("watches", default=())


def note(*paths: Path) -> None:
    for watch in _watches.get():
        for path in map(Path.absolute, paths):
            if path not in watch.states and watch.trusted.isdisjoint(path.parents):
                watch.states[path] = state_of(path)


def trust(folder: Path) -> None:
    """Its files never change, and may be deleted once they have been read."""
    for watch in _watches.get():
        watch.trusted.add(folder)


def note_downloads(paths: Collection[Path]) -> None:
    for watch in _watches.get():
        watch.downloads.update(paths)


def is_there(path: Path) -> bool:
    """For an optional file. A broken link counts, so that reading it says what is wrong."""
    note(path)
    return os.path.lexists(path)


@contextmanager
def watching() -> Iterator[Watch]:
    """Yields a record of the files that the block reads."""
    token = _watches.set((*_watches.get(), watch := Watch()))
    try:
        yield watch
    finally:
        _watches.reset(token)


@contextmanager
def blaming_changes() -> Iterator[Watch]:
    """A file that changes under a reader can cause any error, and is the thing to report."""
    with watching() as watch:
        try:
            yield watch
        except Exception:
            watch.require_unchanged()
            raise


@contextmanager
def unchanging() -> Iterator[None]:
    with blaming_changes() as watch:
        yield
    watch.require_unchanged()
