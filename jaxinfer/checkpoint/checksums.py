"""A CRC-32 for each chunk of a weight and each row of a table, so a read checks only itself."""

import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.mapped import Mapped
from jaxinfer.platform.storage import digest, write_whole
from jaxinfer.quant.tensor import in_slabs

_CRC = np.dtype("<u4")
_PREAMBLE = struct.Struct("<QI")  # the size and the CRC of the index, which the rows' CRCs follow
_SLAB_BYTES = 8 * 2**20  # what is worth a thread


class _Index(msgspec.Struct):
    """Arrays go by `{tensor}.{part}`."""

    checksum: str  # of all values, as in the manifest
    chunks: dict[str, bytes]
    first_rows: dict[str, int]


@dataclass(frozen=True)
class Checksums:
    index: _Index
    rows: Mapped | NDArray[Any]  # of all tables

    @staticmethod
    def load(path: Path) -> "Checksums | None":
        """None if the file cannot be read, or is itself damaged."""
        try:
            with path.open("rb") as file:
                size, crc = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
                rest = path.stat().st_size - (offset := _PREAMBLE.size + size)
                if rest < 0 or zlib.crc32(index := file.read(size)) != crc:
                    return None
            rows = Mapped(path, (rest // _CRC.itemsize,), _CRC, offset)
            return Checksums(msgspec.msgpack.decode(index, type=_Index), rows)
        except (OSError, ValueError, struct.error):
            return None

    def save(self, path: Path) -> None:
        assert isinstance(self.rows, np.ndarray)
        index = msgspec.msgpack.encode(self.index)
        write_whole(path, _PREAMBLE.pack(len(index), zlib.crc32(index)), index, self.rows.data)

    def check_rows(self, key: str, rows: NDArray[Any], values: NDArray[Any]) -> None:
        _require(key, self.rows[self.index.first_rows[key] + rows], _of_rows(values))


@dataclass
class Tally:
    """Of all arrays of a checkpoint, one at a time."""

    _wholes: list[tuple[str, int]] = field(default_factory=list)
    _chunks: dict[str, bytes] = field(default_factory=dict)
    _first_rows: dict[str, int] = field(default_factory=dict)
    _rows: bytearray = field(default_factory=bytearray)

    def add(self, key: str, values: NDArray[Any], stored: Any = None) -> None:
        """With the Orbax array that holds those values, unless they are a table's."""
        values = np.ascontiguousarray(values)
        self._wholes.append((key, crc_of(values)))
        if stored is None:
            self._first_rows[key] = len(self._rows) // _CRC.itemsize
            self._rows += _of_rows(values).data
        else:
            self._chunks[key] = _of_chunks(values, *_chunk_shape(stored)).tobytes()

    def result(self) -> Checksums:
        index = _Index(digest(sorted(self._wholes)), self._chunks, self._first_rows)
        return Checksums(index, np.frombuffer(self._rows, _CRC))


class CheckedChunks:
    """An Orbax array. Indexing it by rows and a span of columns reads and checks their chunks."""

    def __init__(self, key: str, stored: Any, checksums: Checksums) -> None:
        self.shape, self.ndim = stored.shape, stored.ndim
        self._key, self._stored, self._sums = key, stored, checksums.index.chunks[key]

    def __getitem__(self, index: tuple[Any, ...]) -> NDArray[Any]:
        (height, width), (rows, columns) = _chunk_shape(self._stored), (*index, slice(None))[:2]
        count, length = (*self.shape, 1)[:2]
        start, stop, _ = columns.indices(length)
        first, last = start // width, -(-stop // width)
        if isinstance(rows, slice):
            top, bottom, _ = rows.indices(count)
            bands = np.arange(above := top // height, below := -(-bottom // height))
            covering: Any = slice(above * height, below * height)
            within: Any = slice(top - above * height, bottom - above * height)
        else:
            bands, places = np.unique(rows // height, return_inverse=True)
            covering = (bands[:, None] * height + np.arange(height)).ravel()
            within = places * height + rows % height
        left, ndim = first * width, self.ndim
        values = np.asarray(self._stored[(covering, slice(left, last * width))[:ndim]])
        expected = np.frombuffer(self._sums, _CRC).reshape(count // height, length // width)
        _require(self._key, expected[bands, first:last], _of_chunks(values, height, width))
        return values[(within, slice(start - left, stop - left))[:ndim]]


def crc_of(values: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data)


def _chunk_shape(stored: Any) -> tuple[int, int]:
    """Orbax cuts an array evenly. A vector counts as one column."""
    height, width = (*stored.chunk_layout.read_chunk.shape, 1)[:2]
    return height, width


def _of_chunks(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    matrix = values[:, None] if values.ndim == 1 else values
    bands, across = len(matrix) // height, matrix.shape[1] // width
    sums = np.empty((bands, across), _CRC)
    chunks = matrix.view(np.uint8).reshape(bands, height, across, width * values.itemsize)

    def fill(some: slice) -> None:
        for band, place in np.ndindex(some.stop - some.start, across):
            sums[some.start + band, place] = crc_of(chunks[some.start + band, :, place])

    if values.nbytes > _SLAB_BYTES:
        in_slabs(bands, max(1, bands * _SLAB_BYTES // values.nbytes), fill)
    else:
        fill(slice(0, bands))
    return sums


def _of_rows(values: NDArray[Any]) -> NDArray[Any]:
    rows: Any = (values[:, None] if values.ndim == 1 else values).view(np.uint8)
    return np.fromiter(map(zlib.crc32, rows), _CRC, len(values))


def _require(key: str, expected: NDArray[Any], found: NDArray[Any]) -> None:
    if not np.array_equal(expected, found):
        raise ValueError(f"{key} does not match its checksum")
