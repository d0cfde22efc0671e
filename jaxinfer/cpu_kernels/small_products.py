"""Products of small row-major matrices, which fit a core's cache."""

from typing import Any

import numpy as np

from jaxinfer.cpu_kernels.language import (
    Lanes,
    Ref,
    Value,
    Var,
    cases,
    even_tiles,
    full,
    lanes,
    loop,
    routine,
    target,
    vector_groups,
)

_TILE_ROWS = 6
_PREFETCH_BYTES = 2048


def dot(a: Ref, b: Ref) -> Value:
    sums = [Var(full(0.0)) for _ in range(2)]
    for parts in vector_groups(a.shape[0], 2):
        for n, part in enumerate(parts):
            sums[n] += a[part] * b[part]
    return (sums[0] + sums[1]).sum()


@routine
def add_product(c: Ref, kept: Any, a: Ref, b: Ref) -> None:
    """c = kept * c + a @ b. `kept` is a number, or a `Ref` with one for each row.

    If it is Python's 0, c is not read. The sizes are a's, and the width of b.
    """
    for first, size in even_tiles(a.shape[0], _TILE_ROWS):
        for height in cases(size, range(1, _TILE_ROWS + 1)):
            for parts in vector_groups(b.shape[1], target().registers // 8):
                rows = [first + n for n in range(height)]
                sums = [[Var(_start(c, kept, row, part)) for part in parts] for row in rows]
                lefts, size = [a[row] for row in rows], len(parts) * lanes() * b.dtype.itemsize
                for k in loop(a.shape[1]):
                    b.at(k, parts[0].start).prefetch(_PREFETCH_BYTES, size)
                    rights = [b[k, part].astype(np.float32) for part in parts]
                    for left, own in zip(lefts, sums, strict=True):
                        factor = full(left[k])
                        for n, right in enumerate(rights):
                            own[n] += factor * right
                for row, own in zip(rows, sums, strict=True):
                    for part, total in zip(parts, own, strict=True):
                        c[row, part] = total


def _start(c: Ref, kept: Any, row: Value, part: Lanes) -> Value:
    if not isinstance(kept, Ref | Value) and not kept:
        return full(0.0)
    return c[row, part] * (kept[row] if isinstance(kept, Ref) else kept)
