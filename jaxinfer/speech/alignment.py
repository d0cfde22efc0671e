"""When each token was spoken, from where Whisper's alignment heads looked."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def first_frames(attention: NDArray[Any], smoothing: int) -> list[int]:
    """From weights [tokens, heads, frames], the frame at which each token takes over."""
    likeness = sum(_smoothed(attention[:, head], smoothing) for head in range(attention.shape[1]))
    return _warp(-np.asarray(likeness, np.float64))


def _smoothed(weights: NDArray[Any], width: int) -> NDArray[Any]:
    scores = (weights - weights.mean(axis=0)) / np.maximum(weights.std(axis=0), 1e-30)
    half = width // 2
    padded = np.pad(scores, [(0, 0), (half, half)], "reflect")
    return np.partition(sliding_window_view(padded, width, axis=1), half)[..., half]


def _warp(costs: NDArray[Any]) -> list[int]:
    """Dynamic time warping. A row's steps to the right are a running minimum."""
    rows, columns = costs.shape
    totals, entries = np.r_[0, np.full(columns, np.inf)], []
    for row in costs:
        sums = np.cumsum(row)
        entering = np.minimum(totals[:-1], totals[1:]) - (sums - row)
        best = np.minimum.accumulate(entering)
        is_entry = entering < np.r_[np.inf, best[:-1]]
        entries.append((np.flatnonzero(is_entry), totals[:-1] < totals[1:]))
        totals = np.r_[np.inf, best + sums]
    frames, column = [0] * rows, columns - 1
    for number, (places, is_diagonal) in reversed(list(enumerate(entries))):
        frames[number] = int(places[np.searchsorted(places, column, "right") - 1])
        column = frames[number] - is_diagonal[frames[number]]
    return frames
