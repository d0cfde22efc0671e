"""Where a prompt has frames, and so which position on each axis its tokens have."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxinfer.runtime.work import Chunk, Frame, Shown


class Placed(NamedTuple):
    frame: Frame
    start: int  # in the prompt
    origin: int  # the position of its top left token
    time: int  # how much later than that it is on the axis of time
    shift: int  # of the positions of the text after it

    @property
    def end(self) -> int:
        return self.start + self.frame.tokens


def mark_of(digest: bytes) -> int:
    """A number that is no token."""
    return 2**62 | int.from_bytes(digest[:8]) >> 2


class Scene:
    lead: Sequence[int] = ()  # tokens that go before the prompt, and only take up pages

    def __init__(self, placed: Sequence[Placed] = ()) -> None:
        self._placed, self._ends = placed, [each.end for each in placed]

    def marked(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        """Those tokens, with a number for each that stands for a frame which only that one has."""
        marked = list(tokens[start:end])
        for each, first, last in self._within(start, start + len(marked)):
            mark = mark_of(each.frame.key) ^ each.time
            marked[first - start : last - start] = [mark] * (last - first)
        return marked

    def reusable(self, cached: int) -> int:
        """How much of what the user sent those tokens in the cache stand for."""
        return cached

    def show(self, chunk: Chunk) -> Chunk:
        start, before = chunk.position, bisect_right(self._ends, chunk.position)
        shift = self._placed[before - 1].shift if before else 0
        if not (within := list(self._within(start, chunk.end))):
            return replace(chunk, shift=shift) if shift else chunk
        plain = np.arange(start, chunk.end, dtype=np.int32)
        positions, shown = np.tile(plain + shift, (3, 1)), []
        for each, first, last in within:
            row, column = np.divmod(np.arange(first, last) - each.start, each.frame.columns)
            own = np.array([each.time + 0 * row, row, column])
            positions[:, first - start : last - start] = each.origin + own
            positions[:, last - start :] = plain[last - start :] + each.shift
            shown.append(Shown(each.frame, first - each.start, first - start, last - first))
        return replace(chunk, positions=positions, shown=tuple(shown))

    def _within(self, start: int, end: int) -> Iterator[tuple[Placed, int, int]]:
        for index in range(bisect_right(self._ends, start), len(self._placed)):
            if (each := self._placed[index]).start >= end:
                break
            yield each, max(start, each.start), min(end, each.end)


TEXT = Scene()
