"""Arrays as plain files of their bytes, so that reading a row costs one page of the disk.

An Orbax chunk is far larger than that.
"""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def save_mapped(path: Path, array: NDArray[Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(np.ascontiguousarray(array).view(np.uint8).data)


class Mapped:
    """It takes up its file from `offset` on. Indexing it by rows gives a copy of them."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any, offset: int = 0) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._path, self._offset = path, offset
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._data.madvise(mmap.MADV_RANDOM)
        self._values = np.frombuffer(self._data, np.uint8)[offset:].view(dtype).reshape(shape)

    def __getitem__(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self._data.size() < len(self._data):  # touching what is gone would raise SIGBUS
            raise ValueError(f"{self._path.name} is truncated")
        return self._values[rows]

    def read(self) -> NDArray[Any]:
        """All of it, which the map would fetch a page at a time."""
        data = np.fromfile(self._path, np.uint8, offset=self._offset)
        return data.view(self.dtype).reshape(self.shape)
