"""What a conversion in the cache was made from, and whether those files still hold the same."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from jaxinfer.checkpoint.layout import TEXT_FILES
from jaxinfer.checkpoint.origin import Origin
from jaxinfer.converters.watching import State, Watch, state_of
from jaxinfer.errors import OutOfReach
from jaxinfer.platform.machine import usable_cores
from jaxinfer.platform.storage import digest, write_whole

_NAME = "provenance.json"
_BLOCK_BYTES = 4 * 2**20


class Source(NamedTuple):
    state: State | None = None
    content: str | None = None  # a digest, unless the file was missing or unreadable


class Provenance(msgspec.Struct, frozen=True):
    origin: Origin
    sources: dict[str, Source]  # by path
    texts: dict[str, int]  # a CRC of each of the conversion's own files but the weights
    downloads: list[str] = []  # the paths of those of the hub, which may since have been deleted

    @staticmethod
    def of(folder: Path, origin: Origin, watch: Watch) -> "Provenance":
        sources = {str(p): Source(state, _content(p, state)) for p, state in watch.states.items()}
        return Provenance(origin, sources, _texts(folder), sorted(map(str, watch.downloads)))

    @staticmethod
    def load(folder: Path) -> "Provenance | None":
        try:
            return msgspec.convert(json.loads((folder / _NAME).read_bytes()), Provenance)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def save(self, folder: Path) -> None:
        """msgspec would refuse a path that is not UTF-8."""
        write_whole(folder / _NAME, json.dumps(msgspec.to_builtins(self)).encode())

    def has_its_texts(self, folder: Path) -> bool:
        return _texts(folder) == self.texts

    def touched(self, others: Iterable[Path]) -> dict[Path, State | None]:
        """Of its sources and those files, the present state of each that may have changed."""
        states = {path: state_of(path) for path in [*map(Path, self.sources), *others]}
        return {path: now for path, now in states.items() if now != self._source(path).state}

    def renewed(self, touched: Mapping[Path, State | None]) -> "Provenance | None":
        """If they hold what they did, as after a chmod, a copy or a remount. That takes a read."""
        before = {path: self._source(path) for path in touched}
        for path, now in touched.items():
            if not (now and (was := before[path].state) and now.size == was.size):
                return None
        for path, now in touched.items():
            content = _content(path, now)
            if content is None and before[path].content:
                raise OutOfReach(f"cannot read {path}, which may have changed")
            if content != before[path].content:
                return None
        renewed = {str(path): before[path]._replace(state=now) for path, now in touched.items()}
        return msgspec.structs.replace(self, sources=self.sources | renewed)

    def _source(self, path: Path) -> Source:
        return self.sources.get(str(path), Source())


def _texts(folder: Path) -> dict[str, int]:
    paths = (folder / name for name in TEXT_FILES)
    return {path.name: zlib.crc32(path.read_bytes()) for path in paths if path.exists()}


def _content(path: Path, state: State | None) -> str | None:
    try:
        return _digest_of(path, state) if state and path.is_file() else None
    except PermissionError:
        return None


@lru_cache(maxsize=1024)  # several conversions may be of one source
def _digest_of(path: Path, state: State) -> str:
    with path.open("rb") as file, ThreadPoolExecutor(min(usable_cores(), 16)) as threads:

        def crc_from(start: int) -> int:
            return zlib.crc32(os.pread(file.fileno(), _BLOCK_BYTES, start))

        return digest(*threads.map(crc_from, range(0, state.size, _BLOCK_BYTES)))
