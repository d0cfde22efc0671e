"""What the cache folder holds, and removing it."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxinfer.checkpoint import read_checkpoint
from jaxinfer.converters.locating import stamp
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.storage import cache_folder, discard, folder_size


@dataclass(frozen=True)
class Cached:
    path: Path
    bytes: int
    idle_days: float
    source: str = ""
    flaw: str = ""  # why no start would use it again

    def remove(self) -> None:
        try:
            discard(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot remove {self.path}: {error.strerror}") from None


def conversions() -> list[Cached]:
    return [
        Cached(path, folder_size(path), _days_since(status.st_mtime), *_source_and_flaw(path))
        for path, status in _entries("models")
        if path.is_dir()
    ]


def executables() -> list[Cached]:
    return [
        Cached(path, status.st_size, _days_since(max(status.st_atime, status.st_mtime)))
        for path, status in _entries("executables")
        if path.is_file()
    ]


def _entries(name: str) -> Iterator[tuple[Path, os.stat_result]]:
    """Hidden ones are still being written."""
    for path in sorted(cache_folder(name).glob("[!.]*")):
        with suppress(FileNotFoundError):
            yield path, path.stat()


def _days_since(moment: float) -> float:
    return max(time.time() - moment, 0) / 86_400


def _source_and_flaw(folder: Path) -> tuple[str, str]:
    try:
        info = read_checkpoint(folder).info
    except ModelError:
        return "", "it is damaged"
    if info.origin is None:
        return info.name, "it is from an earlier version"
    try:
        is_current = stamp(info.origin.source) == info.origin.stamp
    except ModelError:
        return info.origin.source, "its source is gone"
    return info.origin.source, "" if is_current else "its source has changed"
