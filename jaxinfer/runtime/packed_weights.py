"""One rank's weights in the layout of its kernels, as a file that a warm start maps.

The arrays lie end to end, and after them a hash of each of their chunks. Every start checks those.
"""

import errno
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import xxhash
from jax import Array
from numpy.typing import NDArray

from jaxinfer.checkpoint import packed_folders
from jaxinfer.checkpoint.bundle import Stamp
from jaxinfer.errors import ConfigError
from jaxinfer.ops.store import Packed, Store
from jaxinfer.platform import huge_pages
from jaxinfer.platform.fingerprint import source_digest
from jaxinfer.platform.machine import usable_cores
from jaxinfer.platform.storage import digest, discard, note_growth, note_use, writing_whole
from jaxinfer.quant.tensor import total_bytes

log = logging.getLogger(__name__)

_ALIGNMENT, _CHUNK_BYTES, _HASH_BYTES = 64, 32 * 2**20, 8
_SPARE_BYTES = 2**30  # that it leaves free on its disk


class _Damaged(Exception):
    pass


class PackedWeights:
    def __init__(self, store: Store, stamp: Stamp, sharding_key: object, rank: int) -> None:
        self._store, self._checkpoint = store, stamp.folder
        self._layout = digest(stamp.digest, source_digest(), store.layout_key, sharding_key)
        self._path = packed_folders.folder_for(stamp.folder) / f"{self._layout}-{rank}"
        self._seed = xxhash.xxh3_64_intdigest(self._path.name.encode())  # so no other passes for it
        self._sizes = sizes = [total_bytes([like]) for like in store.arrays]
        self._starts = list(accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0))
        hashes = (-(-size // _CHUNK_BYTES) * _HASH_BYTES for size in sizes)
        self._hash_starts = list(accumulate(hashes, initial=self._starts[-1]))

    def load(self, pack: Callable[[], Packed], device: Any) -> list[Array]:
        """From the file, or else from `pack`, and then into the file."""
        with ThreadPoolExecutor(usable_cores(), "hashing") as self._threads:
            try:
                with self._path.open("rb") as file:
                    return self._store.place(self._read(file, device.platform == "cpu"), device)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except (OSError, _Damaged) as error:
                log.warning("Packing the weights again, as %s cannot serve: %s", self._path, error)
            return self._store.place(self._saving(pack()), device)

    def _read(self, file: BinaryIO, is_used_in_place: bool) -> Packed:
        if os.fstat(file.fileno()).st_size != self._hash_starts[-1]:
            raise _Damaged("it is truncated")
        note_use(self._path)
        whole = huge_pages.map_file(file)
        indices: Iterable[int] = (self._check(whole, n) for n in range(len(self._sizes)))
        if is_used_in_place:
            indices = list(indices)  # which reads all of it, and so shows what pages it gets
            if not huge_pages.is_as_fast_as_a_copy(whole):
                log.debug("Copying the weights, as their file lies on slower pages")
                mapped, whole = whole, huge_pages.allocate(whole.size)
                list(self._threads.map(np.copyto, _chunks(whole), _chunks(mapped)))
        for index in indices:
            like = self._store.arrays[index]
            yield index, self._bytes_of(whole, index).view(like.dtype).reshape(like.shape)

    def _bytes_of(self, whole: NDArray[np.uint8], index: int) -> NDArray[np.uint8]:
        return whole[self._starts[index] :][: self._sizes[index]]

    def _check(self, whole: NDArray[np.uint8], index: int) -> int:
        expected = whole[self._hash_starts[index] : self._hash_starts[index + 1]]
        if self._hashes(self._bytes_of(whole, index)) != expected.tobytes():
            raise _Damaged("it does not match its checksums")
        return index

    def _saving(self, packed: Packed) -> Packed:
        """Passes them on, even if they cannot be written."""
        unpassed: list[tuple[int, NDArray[Any]]] = []
        is_packing = False  # an error of the source is not ours to pass over
        try:
            with self._create() as file:
                is_packing = True
                for index, values in packed:
                    is_packing, unpassed = False, [(index, values)]
                    self._write(file, index, values)
                    is_packing = True
                    yield unpassed.pop()
                is_packing = False
            note_growth(self._hash_starts[-1])
        except (OSError, ConfigError) as error:
            if is_packing:
                raise
            log.warning("The next start will pack the weights again: %s", error)
        yield from unpassed
        yield from packed

    def _create(self) -> AbstractContextManager[BinaryIO]:
        """A checkpoint keeps only its latest layout, so that it takes no more than its own size."""
        packed_folders.make_folder_for(self._checkpoint)
        for other in packed_folders.packed_files(folder := self._path.parent):
            if not other.name.startswith(self._layout):
                discard(other)
        if shutil.disk_usage(folder).free < self._hash_starts[-1] + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
        return writing_whole(self._path, 0o400)

    def _write(self, file: BinaryIO, index: int, values: NDArray[Any]) -> None:
        like = self._store.arrays[index]
        data = np.ascontiguousarray(values, like.dtype).reshape(-1).view(np.uint8)
        file.seek(self._starts[index])
        file.write(data.data)
        file.seek(self._hash_starts[index])
        file.write(self._hashes(data))

    def _hashes(self, data: NDArray[np.uint8]) -> bytes:
        each = self._threads.map if data.size > _CHUNK_BYTES else map
        return b"".join(each(lambda chunk: xxhash.xxh3_64_digest(chunk, self._seed), _chunks(data)))


def _chunks(data: NDArray[np.uint8]) -> Iterator[Any]:
    return (data[start : start + _CHUNK_BYTES] for start in range(0, data.size, _CHUNK_BYTES))
