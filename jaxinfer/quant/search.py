"""Choosing each group's scale and min: of some candidates, those that lose the least.

A candidate is judged as it would be stored, so the rounding of the levels is part of the search.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.quant.affine import Affine
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.grids import Encodable, Parts, Values, divide, nearest_units
from jaxinfer.quant.minifloats import E2M1_MAX, E4M3_MAX, from_e4m3, to_e4m3
from jaxinfer.quant.nvfp4 import NVFP4

_OVERSHOOTS = 0, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1  # of a group's extreme, past the last code
_E4M3_STEPS = 0, -1, 1, 2, 3, 4, 5  # the last ones put a group's extreme on 4 rather than 6
_FACTOR_STEPS = 0, -1, 1
_REACHES = {2: 0.75, 3: 0.92}  # so few codes do better if they stop short of a group's extremes
_LARGEST_E4M3, _LARGEST_FACTOR = 0x7E, 15


class _Candidate(NamedTuple):
    """For each group."""

    stored: Any
    scale: Values
    min: Values | None = None


class _Groups:
    """As [group, rows, groups], since NumPy is slow to reduce a short last axis."""

    def __init__(self, values: Values, format: Affine | NVFP4, importance: Values | None) -> None:
        def by_group(matrix: Values) -> Values:
            return matrix.reshape(len(matrix), -1, format.group).transpose(2, 0, 1).copy()

        self.xp, self.format, self.values = numpy_for(values), format, by_group(values)
        self.importance = None if importance is None else by_group(importance[None])
        self.lowest, self.highest = self.values.min(axis=0), self.values.max(axis=0)

    def total(self, terms: Values) -> Values:
        return (terms if self.importance is None else terms * self.importance).sum(axis=0)

    def loss(self, candidate: _Candidate) -> Values:
        raised = self.values if candidate.min is None else self.values + candidate.min
        errors = nearest_units(self.format, divide(raised, candidate.scale))
        errors *= candidate.scale
        errors -= raised
        errors *= errors
        return self.total(errors)

    def best(self, candidates: Iterable[_Candidate]) -> tuple[Any, Values]:
        """What to store for each group, and its loss. The first wins a tie."""
        (stored, least), *others = ((its.stored, self.loss(its)) for its in candidates)
        for other, loss in others:
            stored, least = self.xp.where(loss < least, other, stored), self.xp.minimum(loss, least)
        return stored, least


def search_levels(
    values: Values, format: Encodable, importance: Values | None, largest: Any
) -> Parts:
    """All parts but the codes. `importance` weighs each column's squared errors.

    `largest` is the greatest magnitude in the whole matrix, which only NVFP4 needs.
    """
    if isinstance(format, NVFP4):
        return _nvfp4(_Groups(values, format, importance), largest)
    if isinstance(format, Affine):
        groups = _Groups(values, format, importance)
        return _two_levels(groups, format) if format.has_min else _symmetric(groups, format)
    return {"row_scales": abs(values).max(axis=1, keepdims=True) / np.float32(E4M3_MAX)}


def _symmetric(groups: _Groups, format: Affine) -> Parts:
    """The lowest code has no positive twin, so a group's extreme takes it, by the scale's sign."""

    def candidate(scales: Values) -> _Candidate:
        return _Candidate(halves := scales.astype(np.float16), halves.astype(np.float32))

    xp = groups.xp
    extremes = xp.where(groups.highest > -groups.lowest, groups.highest, groups.lowest)
    found, least = groups.best(candidate(extremes / -(format.zero + by)) for by in _OVERSHOOTS)
    units = nearest_units(format, divide(groups.values, found.astype(np.float32)))
    fitted = candidate(divide(groups.total(units * groups.values), groups.total(units * units)))
    return {"scales": xp.where(groups.loss(fitted) < least, fitted.stored, found)}


def _two_levels(groups: _Groups, format: Affine) -> Parts:
    """A block's levels reach its widest group. Each group then tries the factors near its own."""
    xp, steps = groups.xp, 2**format.bits - 1

    def of_blocks(wanted: Values) -> tuple[Any, Values]:
        blocks = wanted.reshape(len(wanted), -1, format.groups_per_block).max(axis=2)
        halves = (blocks / _LARGEST_FACTOR).astype(np.float16)
        return halves, halves.astype(np.float32).repeat(format.groups_per_block, axis=1)

    def factor(wanted: Values, level: Values, step: int) -> Values:
        return (xp.rint(divide(wanted, level)) + step).clip(0, _LARGEST_FACTOR)

    def candidate(reach: float, min_step: int, scale_step: int) -> _Candidate:
        high = factor(reach * depth, min_level, min_step)
        low = factor((reach * groups.highest + high * min_level) / steps, scale_level, scale_step)
        return _Candidate(16 * high + low, low * scale_level, high * min_level)

    depth = xp.maximum(-groups.lowest, 0)
    mins, min_level = of_blocks(depth)
    scales, scale_level = of_blocks((groups.highest + depth) / steps)
    near = product([_REACHES.get(format.bits, 1)], _FACTOR_STEPS, _FACTOR_STEPS)
    factors, _ = groups.best(candidate(*its) for its in dict.fromkeys([(1, 0, 0), *near]))
    return {"scales": scales, "mins": mins, "factors": factors.astype(np.uint8)}


def _nvfp4(groups: _Groups, largest: Any) -> Parts:
    xp, overall = groups.xp, largest / np.float32(E2M1_MAX * E4M3_MAX)
    row_scales = xp.full((len(groups.lowest), 1), overall, np.float32)
    extremes = xp.maximum(abs(groups.highest), abs(groups.lowest))
    usual = to_e4m3(divide(extremes / np.float32(E2M1_MAX), row_scales)).astype(np.int32)
    near = ((usual + step).clip(0, _LARGEST_E4M3).astype(np.uint8) for step in _E4M3_STEPS)
    scales, _ = groups.best(_Candidate(codes, from_e4m3(codes) * row_scales) for codes in near)
    return {"row_scales": row_scales, "scales": scales}
