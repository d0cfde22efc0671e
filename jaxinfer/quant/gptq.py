"""Rounding a matrix column by column, with each one's errors made up for by the columns to come.

This is GPTQ in activation order with static groups. It is worked out as LDLQ, which gives the same
codes from one Cholesky factorization, with no inverse. It runs on the host.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from jaxinfer.quant.grids import Encodable, Parts, codes_of, nearest_units, scales_and_mins
from jaxinfer.quant.quantize import CACHED_WEIGHTS, largest_in
from jaxinfer.quant.search import search_levels
from jaxinfer.quant.tensor import Tensor, in_slabs

Matrix = NDArray[np.float32]

_WEIGHTS_AT_ONCE = 2**24
_LEAF_COLUMNS = 16


def damped(powers: Matrix, tokens: int, prior: Matrix | float = 1) -> Matrix:
    """The Hessian's diagonal. GPTQ's usual hundredth would fit the text at the cost of all others.

    So correlations are trusted only in part, and a column that the text leaves idle still counts.
    Both hold the more, the fewer tokens there are for each column. `prior` is how much each
    counts without a text, over the usual one.
    """
    scarcity, usual = len(powers) / max(tokens, 1), np.median(powers) or powers.mean() or 1
    return powers * (1.15 + 0.3 * scarcity) + usual * prior * (0.5 + scarcity)


class Feedback(NamedTuple):
    """The factors of the Hessian `inputs.T @ inputs`, which all matrices of one input share."""

    order: NDArray[np.intp]  # the columns, from the strongest input to the weakest
    shares: Matrix  # [i, j] of the error of the jth of those, which the ith takes over, for j < i
    importance: Matrix  # of each column's error, once later columns have made up for it

    @staticmethod
    def of(inputs: Matrix, prior: Matrix | float = 1) -> "Feedback":
        """From [tokens, columns]."""
        powers = damped(np.einsum("tc,tc->c", inputs, inputs), len(inputs), prior)
        rising = np.argsort(powers, kind="stable")
        scaled = inputs.take(rising, axis=1)
        scaled /= (sizes := np.sqrt(powers[rising]))
        correlations = scaled.T @ scaled
        np.fill_diagonal(correlations, 1)
        upper = linalg.cholesky(correlations.T, overwrite_a=True, check_finite=False)
        upper *= sizes
        pivots, importance = upper.diagonal().copy(), np.empty_like(powers)
        upper /= pivots[:, None]
        importance[rising] = np.square(pivots / pivots.max())
        return Feedback(rising[::-1], upper[::-1, ::-1].copy(order="K"), importance)


def quantize_with(feedback: Feedback, matrix: Tensor, format: Encodable) -> Tensor:
    largest = largest_in(matrix, format)

    def encode(rows: slice) -> Parts:
        values = matrix.take_rows(rows).decode()
        levels = _searched(values, format, feedback.importance, largest)
        return levels | {"codes": codes_of(format, _units(values, format, levels, feedback))}

    height = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
    slabs = (slice(at, at + height) for at in range(0, matrix.shape[0], height))
    return Tensor(format, matrix.shape, stacked([encode(rows) for rows in slabs]))


def stacked(slabs: list[Parts]) -> Parts:
    return {name: np.vstack([slab[name] for slab in slabs]) for name in slabs[0]}


def _searched(values: Matrix, format: Encodable, importance: Matrix, largest: float) -> Parts:
    found = dict[int, Parts]()

    def search(rows: slice) -> None:
        found[rows.start] = search_levels(values[rows], format, importance, largest)

    in_slabs(len(values), max(1, CACHED_WEIGHTS // values.shape[1]), search)
    return stacked([found[start] for start in sorted(found)])


def _transposed(matrix: Matrix) -> Matrix:
    """In strips, as NumPy's own copy would miss the cache for each number."""
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    for at in range(0, len(matrix), 16):
        out[:, at : at + 16] = matrix[at : at + 16].T
    return out


def _units(values: Matrix, format: Encodable, levels: Parts, feedback: Feedback) -> Matrix:
    """Halving the columns again and again leaves nearly all of the work to large products."""
    (order, shares, _), (scales, mins) = feedback, scales_and_mins(format, levels)
    groups = order // (values.shape[1] // scales.shape[1])
    errors = _transposed(values)[order]  # of each column that is done, and until then its values
    if mins is not None:
        errors += _transposed(mins)[groups]
    targets, units, scales = errors.copy(), np.empty_like(errors), _transposed(scales)
    divisors = np.where(scales == 0, np.float32(1), scales)

    def round_columns(start: int, end: int) -> None:
        if end - start > _LEAF_COLUMNS:
            round_columns(start, middle := (start + end) // 2)
            targets[middle:end] += shares[middle:end, start:middle] @ errors[start:middle]
            return round_columns(middle, end)
        for n in range(start, end):
            target = targets[n] + shares[n, start:n] @ errors[start:n]
            units[order[n]] = found = nearest_units(format, target / divisors[groups[n]])
            errors[n] -= found * scales[groups[n]]

    round_columns(0, len(order))
    return _transposed(units)
