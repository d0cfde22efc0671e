"""A checkpoint as a bundle, which gives no value that has not been checked."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint import layout
from jaxinfer.checkpoint.arrays import cause_of, open_tree
from jaxinfer.checkpoint.bundle import Bundle, Stamp, read_each
from jaxinfer.checkpoint.checksums import CheckedChunks, Checksums, Tally, crc_of
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.checkpoint.manifest import Manifest
from jaxinfer.checkpoint.mapped import Mapped
from jaxinfer.errors import ConfigError, ModelError, OutOfReach
from jaxinfer.platform.storage import cache_folder, cache_root, digest, exclusively, file_states
from jaxinfer.quant import Tensor
from jaxinfer.quant.pieces import Piece, take

log = logging.getLogger(__name__)

Refusal = Callable[[Path, str], ModelError]  # of a damaged checkpoint, for that cause

# These say nothing of what the files hold.
_HINDRANCES = errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN


class NewerFormat(ModelError):
    pass


class Replaced(ModelError):
    """Since it was opened."""


def _damaged(folder: Path, cause: str) -> ModelError:
    return ModelError(f"the checkpoint {folder} is damaged; copy or convert it again: {cause}")


def read_checkpoint(folder: Path, refusal: Refusal = _damaged) -> Bundle:
    """It reads no weights yet."""
    reader = _Reader(folder.absolute(), refusal)
    manifest, cutter = reader.manifest, reader.piece
    each = partial(read_each, manifest.tensors, cutter)
    identity = manifest.checksum, reader.stamp
    return Bundle(manifest.model, manifest.tensors, each, *reader.texts, cutter, *identity)


class _Reader:
    def __init__(self, folder: Path, refusal: Refusal) -> None:
        self._folder, self._refusal, self._written = folder, refusal, b""
        with self._reading():
            self._written = (folder / layout.MANIFEST).read_bytes()
            version = msgspec.json.decode(self._written, type=layout.Version).jaxinfer_format
            if version > layout.WITH_LATTICES:
                raise NewerFormat(f"{folder} has checkpoint format {version}: upgrade jaxinfer")
            self.manifest = manifest = msgspec.json.decode(self._written, type=Manifest)
            self._homes, states = dict[str, Path](), []
            for index, shard in enumerate(manifest.shards):
                files = file_states(home := layout.shard_folder(folder, index))
                states += [(status.st_size, status.st_mtime_ns) for status in files]
                if sum(status.st_size for status in files) < shard.bytes:
                    list(os.walk(home, onerror=_raise))  # it may only be out of our reach
                    raise ValueError(f"weights/{index} is missing or truncated")
                self._homes |= dict.fromkeys(shard.tensors, home)
            self.stamp = Stamp(folder, digest(self._written, states))
            self._tables = {
                f"{name}.{part}": Mapped(layout.table_file(folder, name, part), a.shape, a.dtype)
                for name, info in manifest.tensors.items()
                if name.startswith(TABLES)
                for part, a in info.format.parts(info.shape).items()
            }
            self.texts = _text(folder / layout.TOKENIZER), _text(folder / layout.TEMPLATE)

    def piece(self, name: str, piece: Piece) -> Tensor:
        """A whole table stays on disk, for its rows to be taken."""
        info = self.manifest.tensors[name]
        keys = {part: f"{name}.{part}" for part in info.format.parts(info.shape)}
        if name.startswith(TABLES):
            rows = {part: _Rows(self, key, self._tables[key].shape) for part, key in keys.items()}
            table = Tensor(info.format, info.shape, rows)
            return table if piece.rows is None and piece.columns is None else take(table, piece)
        with self._reading(), self._arrays(name) as arrays:
            parts = {p: CheckedChunks(keys[p], a, self._checksums) for p, a in arrays.items()}
            return take(Tensor(info.format, info.shape, parts), piece)

    def rows(self, key: str, rows: NDArray[Any] | slice) -> NDArray[Any]:
        with self._reading():
            table = self._tables[key]
            if isinstance(rows, slice):
                rows, values = np.arange(table.shape[0])[rows], table.read()[rows]
            else:
                values = table[rows]
            self._checksums.check_rows(key, rows, values)
            return values

    @contextmanager
    def _arrays(self, name: str) -> Iterator[dict[str, Any]]:
        """By part. The kernels trust their shapes."""
        info, arrays = self.manifest.tensors[name], {}
        with open_tree(self._homes[name]) as open_array:
            for part, like in info.format.parts(info.shape).items():
                arrays[part] = array = open_array(f"{name}.{part}")
                if (array.shape, array.dtype.name) != (like.shape, like.dtype.name):
                    raise ValueError(f"{name} does not match the manifest")
            yield arrays

    @cached_property
    def _checksums(self) -> Checksums:
        """Those of a checkpoint that lacks its own are worked out once, and kept in the cache."""
        own = Checksums.load(self._folder / layout.CHECKSUMS)
        if own and own.index.checksum == self.manifest.checksum:
            return own
        path = cache_root() / "checksums" / digest(self._written)
        with exclusively(f"checking {self._folder}"):  # or each rank would read all of it
            if self.manifest.checksum and (kept := Checksums.load(path)):
                return kept
            found = self._read_all()
            with suppress(OSError, ConfigError):  # the next start then reads it all again
                found.save(cache_folder("checksums") / path.name)
        return found

    def _read_all(self) -> Checksums:
        log.info("Reading all of %s once, as it has only one checksum", self._folder)
        tally = Tally()
        for name in self._homes:
            with self._arrays(name) as arrays:
                for part, array in arrays.items():
                    tally.add(f"{name}.{part}", np.asarray(array), array)
        for key, table in self._tables.items():
            tally.add(key, table.read())
        if self.manifest.checksum not in (None, (found := tally.result()).index.checksum):
            raise ValueError("its weights do not match its checksum")
        return found

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError) as error:
            folder, cause = self._folder, cause_of(error)
            for hindrance in map(os.strerror, _HINDRANCES):
                if hindrance in str(error):
                    raise OutOfReach(f"cannot read the checkpoint {folder}: {hindrance}") from None
            if self._is_replaced():
                raise Replaced(f"{folder} was removed or replaced while in use") from None
            raise self._refusal(folder, cause) from None

    def _is_replaced(self) -> bool:
        try:
            return (self._folder / layout.MANIFEST).read_bytes() != self._written
        except OSError:
            return bool(self._written)


class _Rows:
    """A part of a table, which is indexed like an array."""

    def __init__(self, reader: _Reader, key: str, shape: tuple[int, ...]) -> None:
        self._reader, self._key, self.shape, self.ndim = reader, key, shape, len(shape)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        rows, *columns = index if isinstance(index, tuple) else [index]
        return self._reader.rows(self._key, rows)[:, *columns]


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _text(path: Path) -> str | None:
    return path.read_bytes().decode("utf-8-sig") if os.path.lexists(path) else None


def checksum(bundle: Bundle) -> str:
    """Of its values. If the manifest lacks one, they are all read."""
    if bundle.checksum:
        return bundle.checksum
    parts = ((f"{n}.{p}", v) for n, t in bundle.read_tensors() for p, v in t.parts.items())
    return digest(sorted((key, crc_of(values)) for key, values in parts))
