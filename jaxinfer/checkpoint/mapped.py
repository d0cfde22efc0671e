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


def open_mapped(path: Path, like: Any) -> NDArray[Any]:
    """`like` has the shape and type."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(data, np.uint8).view(like.dtype).reshape(like.shape)
