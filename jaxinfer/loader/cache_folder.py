"""What the cache folder holds, and removing it.

The cache may be a folder that the user also uses, so only what shows that we wrote it counts.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxinfer.checkpoint import packed_folders
from jaxinfer.config.hub_ids import is_hub_id
from jaxinfer.converters.hub_pins import unpin
from jaxinfer.converters.locating import CONVERTER_VERSION
from jaxinfer.errors import ConfigError
from jaxinfer.loader.conversion_folders import Conversion, conversions_named
from jaxinfer.platform import private_files
from jaxinfer.platform.file_store import stored_files, sweep_store
from jaxinfer.platform.storage import cache_root, contexts_folder, discard, folder_size, sweep


@dataclass(frozen=True)
class Cached:
    path: Path
    bytes: int
    used: float  # when it last was

    @property
    def idle_days(self) -> float:
        return max(time.time() - self.used, 0) / 86_400

    def remove(self) -> None:
        try:
            discard(self.path)
        except OSError as error:
            raise ConfigError(f"cannot remove {self.path}: {error.strerror}") from None


@dataclass(frozen=True)
class Packed(Cached):
    checkpoint: Path


@dataclass(frozen=True)
class Converted(Cached):
    conversion: Conversion
    is_superseded: bool  # by a later converter's

    @property
    def source(self) -> str:
        return self.conversion.origin.source

    def remove(self) -> None:
        super().remove()
        Cached(packed_folders.folder_for(self.path), 0, 0).remove()
        if is_hub_id(self.source):
            unpin(self.source)


def conversions() -> list[Converted]:
    found, entries = list(conversions_named("*")), []
    ours = [c.origin for c in found if c.origin.converter == CONVERTER_VERSION]
    for conversion in found:
        is_superseded = any(newer.supersedes(conversion.origin) for newer in ours)
        with suppress(FileNotFoundError):
            facts = folder_size(folder := conversion.folder), folder.stat().st_mtime
            entries.append(Converted(folder, *facts, conversion, is_superseded))
    return entries


def packed_weights() -> list[Packed]:
    entries = []
    for checkpoint in packed_folders.packed_checkpoints():
        with suppress(FileNotFoundError):
            files = packed_folders.packed_files(folder := packed_folders.folder_for(checkpoint))
            used = max(path.stat().st_mtime for path in files or [folder])
            entries.append(Packed(folder, folder_size(folder), used, checkpoint))
    return entries


def executables() -> list[Cached]:
    """With the kernels and the plans that go with them."""
    return list(_files("executables", private_files.is_intact))


def checksums() -> list[Cached]:
    """Of checkpoints that lack their own."""
    from jaxinfer.checkpoint.checksums import Checksums  # with JAX

    return list(_files("checksums", Checksums.load))


def contexts() -> list[Cached]:
    """The disk tier's files, unless `context_cache.disk_path` puts them elsewhere."""
    return [
        Cached(path, its.st_size, its.st_mtime) for path, its in stored_files(contexts_folder())
    ]


def sweep_leftovers() -> None:
    sweep_store(contexts_folder())
    folders = [cache_root() / name for name in ("models", "executables", "checksums", "packed")]
    for folder in folders + [entry.path for entry in packed_weights()]:
        with suppress(FileNotFoundError):
            sweep(folder)


def _files(name: str, is_ours: Callable[[Path], object]) -> Iterator[Cached]:
    for path in sorted((cache_root() / name).glob("[0-9a-f]" * 32)):
        with suppress(OSError):
            status = path.stat()
            if path.is_file() and is_ours(path):
                yield Cached(path, status.st_size, status.st_mtime)
