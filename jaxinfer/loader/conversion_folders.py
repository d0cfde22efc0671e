"""The conversions in the cache: one folder for each source and way of reading it."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from jaxinfer.checkpoint.layout import MANIFEST
from jaxinfer.checkpoint.origin import Origin
from jaxinfer.converters.locating import source_files, stamp
from jaxinfer.converters.watching import note
from jaxinfer.errors import OutOfReach
from jaxinfer.loader.provenance import Provenance
from jaxinfer.platform.storage import cache_folder, digest

_FirstOrigin = msgspec.defstruct("Origin", ["source", "stamp", "options"])  # of converter 0


class _Info(msgspec.Struct):
    origin: Origin


class _Manifest(msgspec.Struct):
    model: _Info


@dataclass(frozen=True)
class Conversion:
    folder: Path
    origin: Origin
    provenance: Provenance | None  # converter 0 kept none

    @staticmethod
    def at(folder: Path) -> "Conversion | None":
        """Only if we wrote it there, which shows in that its name is a digest of its origin."""
        try:
            if provenance := Provenance.load(folder):
                origin = provenance.origin
            else:
                written = (folder / MANIFEST).read_bytes()
                origin = msgspec.json.decode(written, type=_Manifest).model.origin
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise OutOfReach(f"cannot read {folder}: {error.strerror}") from None
        is_ours = folder.name == _folder_name(origin)
        return Conversion(folder, origin, provenance) if is_ours else None

    def is_current(self, *, reread: bool = True) -> bool:
        """Whether its source is as it was. Without `reread`, any doubt counts against it."""
        source = self.origin.source
        if not self.provenance:
            return stamp(source) == self.origin.stamp
        note(*(files := source_files(source)), *map(Path, self.provenance.sources))
        if not (touched := self.provenance.touched(files)):
            return True
        if renewed := reread and self.provenance.renewed(touched):
            with suppress(OSError):  # the next start then reads them again
                renewed.save(self.folder)
        return bool(renewed)


def conversions_named(pattern: str) -> Iterator[Conversion]:
    for folder in sorted(cache_folder("models").glob(pattern + "-" + "[0-9a-f]" * 16)):
        with suppress(OutOfReach):
            if conversion := Conversion.at(folder):
                yield conversion


def of_source(source: str) -> list[Conversion]:
    named = conversions_named(glob.escape(_stem(source)))
    return [conversion for conversion in named if conversion.origin.source == source]


def folder_of(origin: Origin) -> Path:
    return cache_folder("models") / _folder_name(origin)


def _folder_name(origin: Origin) -> str:
    key = origin if origin.converter else _FirstOrigin(origin.source, origin.stamp, origin.options)
    return f"{_stem(origin.source)}-{digest(key)[:16]}"


def _stem(source: str) -> str:
    """Short enough for a name of 255 bytes."""
    name = Path(source).name[:80].replace(":", "-").lstrip(".")
    return os.fsencode(name)[:238].decode(errors="ignore")
