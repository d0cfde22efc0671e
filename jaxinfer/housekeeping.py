"""What the cache folder holds, and removing it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jaxinfer.checkpoint import Origin, is_checkpoint, read_checkpoint
from jaxinfer.checkpoint.store import NewerFormat
from jaxinfer.converters.locating import CONVERTER_VERSION, stamp
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.storage import cache_folder, discard, folder_size


@dataclass(frozen=True)
class Cached:
    path: Path
    bytes: int
    idle_days: float
    source: str = ""
    flaw: str = ""  # why no start would use it again
    origin: Origin | None = None

    @property
    def is_older(self) -> bool:
        return self.origin is not None and self.origin.converter < CONVERTER_VERSION

    def remove(self) -> None:
        try:
            discard(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot remove {self.path}: {error.strerror}") from None


def conversions() -> list[Cached]:
    found = [
        Cached(path, folder_size(path), _days_since(status.st_mtime), *_examine(path))
        for path, status in _entries("models", r"[^.].*-[0-9a-f]{16}")
        if is_checkpoint(path)
    ]
    ours = [c.origin for c in found if c.origin and c.origin.converter == CONVERTER_VERSION]
    return [
        replace(entry, flaw="it has been converted again")
        if entry.origin and any(origin.supersedes(entry.origin) for origin in ours)
        else entry
        for entry in found
    ]


def executables() -> list[Cached]:
    return [
        Cached(path, status.st_size, _days_since(max(status.st_atime, status.st_mtime)))
        for path, status in _entries("executables", "[0-9a-f]{32}")
        if path.is_file()
    ]


def _entries(name: str, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    """Only those named as we name ours: the cache may be a folder that the user also uses."""
    for path in sorted(cache_folder(name).iterdir()):
        with suppress(FileNotFoundError):
            if re.fullmatch(pattern, path.name):
                yield path, path.stat()


def _days_since(moment: float) -> float:
    return max(time.time() - moment, 0) / 86_400


def _examine(folder: Path) -> tuple[str, str, Origin | None]:
    """Its source, flaw and origin."""
    try:
        info = read_checkpoint(folder).info
    except NewerFormat:
        return "", "", None
    except ModelError:
        return "", "it is damaged", None
    if info.origin is None:
        return info.name, "it is from an earlier version", None
    try:
        is_current = stamp(info.origin.source) == info.origin.stamp
    except ModelError:
        return info.origin.source, "its source is gone", info.origin
    return info.origin.source, "" if is_current else "its source has changed", info.origin
