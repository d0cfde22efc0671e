"""Arrays as plain bytes on the host, to write or to compare."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash


def as_bytes(array: Any) -> memoryview:
    """It waits for one that is still on a device."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def content_digest(arrays: Iterable[Any], key: object = None) -> bytes:
    """Of their shapes and values, and of the key's `repr`. It is fast, and not cryptographic."""
    state = xxhash.xxh3_128(repr(key).encode())
    for array in arrays:
        state.update(repr((array.shape, array.dtype.name)).encode())
        state.update(as_bytes(array))
    return state.digest()
