"""What the cache folder holds, and removing it.

The cache may be a folder that the user also uses, so only what shows that we wrote it counts.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxinfer.checkpoint.checksums import Checksums
from jaxinfer.converters.locating import CONVERTER_VERSION
from jaxinfer.errors import ConfigError
from jaxinfer.loader.conversions import conversions_named
from jaxinfer.platform import private_files
from jaxinfer.platform.storage import cache_root, discard, folder_size, sweep


@dataclass(frozen=True)
class Cached:
    path: Path
    bytes: int
    idle_days: float
    source: str = ""
    flaw: str = ""  # why no start would use it again
    is_older: bool = False

    def remove(self) -> None:
        try:
            discard(self.path)
        except OSError as error:
            raise ConfigError(f"cannot remove {self.path}: {error.strerror}") from None


def conversions() -> list[Cached]:
    found, entries = list(conversions_named("*")), []
    ours = [c.origin for c in found if c.origin.converter == CONVERTER_VERSION]
    for conversion in found:
        folder, origin = conversion.folder, conversion.origin
        with suppress(FileNotFoundError):
            used = (status := folder.stat()).st_mtime
            is_superseded = any(newer.supersedes(origin) for newer in ours)
            flaw = "it has been converted again" if is_superseded else conversion.flaw()
            _keep_times(folder, status)
            facts = origin.source, flaw, origin.converter < CONVERTER_VERSION
            entries.append(Cached(folder, folder_size(folder), _days_since(used), *facts))
    return entries


def executables() -> list[Cached]:
    return list(_files("executables", private_files.is_intact))


def checksums() -> list[Cached]:
    """Of checkpoints that lack their own."""
    return list(_files("checksums", Checksums.load))


def sweep_leftovers() -> None:
    for name in ("models", "executables", "checksums"):
        with suppress(FileNotFoundError):
            sweep(cache_root() / name)


def _files(name: str, is_ours: Callable[[Path], object]) -> Iterator[Cached]:
    for path in sorted((cache_root() / name).glob("[0-9a-f]" * 32)):
        with suppress(OSError):
            status = path.stat()
            if path.is_file() and is_ours(path):
                _keep_times(path, status)
                used = max(status.st_atime, status.st_mtime)
                yield Cached(path, status.st_size, _days_since(used))


def _keep_times(path: Path, status: os.stat_result) -> None:
    """Examining an entry is no use of it."""
    with suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _days_since(moment: float) -> float:
    return max(time.time() - moment, 0) / 86_400
