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
    minimum,
    routine,
    target,
    vector_groups,
    vectors,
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
def row_dots(c: Ref, a: Ref, b: Ref) -> None:
    """c = a @ b.T"""
    for first, size in even_tiles(a.shape[0], 3):
        for height in cases(size, range(1, 4)):
            for start in loop(0, b.shape[0], 4):
                columns = [minimum(start + n, b.shape[0] - 1) for n in range(4)]
                sums = [[Var(full(0.0)) for _ in range(height)] for _ in columns]
                for part in vectors(a.shape[1]):
                    lefts = [a[first + row, part] for row in range(height)]
                    for column, own in zip(columns, sums, strict=True):
                        right = b[column, part].astype(np.float32)
                        b.at(column + 4, part.start).prefetch()
                        for row, left in enumerate(lefts):
                            own[row] += left * right
                for column, own in zip(columns, sums, strict=True):
                    for row, total in enumerate(own):
                        c[first + row, column] = total.sum()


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
