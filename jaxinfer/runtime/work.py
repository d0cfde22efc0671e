"""What the scheduler asks of one step, and the fixed shapes that a step is padded to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

SCORED_TOKENS = 64  # a step computes logits for one token a row, and at most this many more
GONE = -1  # in a block table, a page that has fallen out of the window


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]  # the last may be `sampled_token(n)`
    position: int  # of the first token
    blocks: Sequence[Sequence[int]]  # the sequence's block table for each cache group
    picks: int = 0  # how many of its last tokens need logits
    adapter: int = -1  # its slot

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Copy(NamedTuple):
    """Of a block, before a step. Numbers past the pool's last block are places on the host."""

    source: int
    target: int


def sampled_token(index: int) -> int:
    """Stands for a token that the previous step sampled, and that is still on the device."""
    return -1 - index


class Bucket(NamedTuple):
    tokens: int
    rows: int  # sequences
    picks: int  # tokens whose logits are computed

    def __str__(self) -> str:
        if self.picks > self.rows:
            return "score"
        return f"decode x{self.rows}" if self.tokens == self.rows else f"prefill {self.tokens}"


@dataclass(frozen=True)
class Buckets:
    """Sizes grow fourfold. Kernels skip padding, so few buckets cost little and compile quickly."""

    max_tokens: int
    max_rows: int

    def generating(self) -> list[Bucket]:
        """Smallest first."""
        rows = sorted({min(4**power, self.max_rows) for power in range(7)})
        tokens = sorted({self.max_tokens // 4**power for power in range(3)})
        return [Bucket(n, n, n) for n in rows] + [
            Bucket(n, self.max_rows, self.max_rows) for n in tokens if n > self.max_rows
        ]

    def every(self) -> list[Bucket]:
        scoring = Bucket(self.max_tokens, self.max_rows, self.max_rows + SCORED_TOKENS)
        return [*self.generating(), scoring]

    def choose(self, chunks: Sequence[Chunk]) -> Bucket:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        picks = sum(chunk.picks for chunk in chunks)
        return next(b for b in _every(self) if b.tokens >= tokens and b.picks >= picks)


_every = cache(Buckets.every)
