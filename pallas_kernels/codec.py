"""The layout of packed weights on a GPU.

A matrix is [tiles, chunks, words, TILE_ROWS, LANES] of uint16. A chunk covers 256 columns, and each
lane holds 32 neighbouring columns of a row with their scales. So scales apply element by element,
and a thread finds all that it needs in its own registers.
"""

from dataclasses import dataclass, field
from typing import Any

from jaxinfer.pallas_kernels.fields import LANES, Numbers

TILE_ROWS = 64
LANE_COLUMNS = 32
CHUNK_COLUMNS = LANES * LANE_COLUMNS


@dataclass(frozen=True)
class Codec:
    """A lane's weights are `(code - zero) * scale - min`. Each level serves an equal run."""

    codes: Numbers
    scales: Numbers = field(default_factory=Numbers)
    mins: Numbers = field(default_factory=Numbers)
    zeros: Numbers = field(default_factory=Numbers)

    @property
    def levels(self) -> tuple[Numbers, Numbers, Numbers]:
        return self.scales, self.mins, self.zeros

    @property
    def words(self) -> int:
        return max(numbers.end for numbers in (self.codes, *self.levels))

    def words_of(self, columns: range) -> list[int]:
        """Those that `decode` reads."""
        levels = {word for level in self.levels for word in level.words_of(range(len(level)))}
        return sorted({*self.codes.words_of(columns), *levels})

    def decode(self, words: Any, columns: range) -> list[Any]:
        """The float16 weights at those columns of every lane."""
        scales, mins, zeros = ([n.read(words, i) for i in range(len(n))] for n in self.levels)
        weights = []
        for column in columns:
            weight = self.codes.read(words, column)
            if zeros:
                weight = weight - zeros[column * len(zeros) // LANE_COLUMNS]
            if scales:
                weight = weight * scales[column * len(scales) // LANE_COLUMNS]
            if mins:
                weight = weight - mins[column * len(mins) // LANE_COLUMNS]
            weights.append(weight)
        return weights


@dataclass(frozen=True)
class HeadCodec:
    """One head of a token is `code * scale`, with each scale serving an equal run.

    A code is a run of LANES neighbouring numbers, and its words are planes. A scale's word is one
    lane of a plane, counted through all planes.
    """

    codes: Numbers
    scales: Numbers
