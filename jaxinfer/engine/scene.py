"""Which of a prompt's tokens stand for frames, and the positions that all of them then have."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.runtime.work import Chunk, Frame, Shown


def mark_of(digest: bytes) -> int:
    """A number that is no token."""
    return 2**62 | int.from_bytes(digest[:8]) >> 2


class Scene:
    """That of plain text."""

    lead: Sequence[int] = ()  # tokens that go before the prompt, and only take up pages
    frames: Sequence[Frame] = ()

    def marked(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        """Those tokens, with a number for each that stands for a frame which only that one has."""
        return list(tokens[start:end])

    def reusable(self, cached: int) -> int:
        """How much of what the user sent those tokens in the cache stand for."""
        return cached

    def show(self, chunk: Chunk) -> Chunk:
        return chunk


class Framed(Scene):
    def __init__(
        self,
        frames: Sequence[Frame],
        owners: NDArray[Any],
        parts: NDArray[Any],
        positions: NDArray[Any],
    ) -> None:
        """For each token of the prompt: the number of its frame or -1, which of that frame's tokens
        it is, and its position on each axis, as [axes, tokens]."""
        self.frames, self._owners, self._parts, self._positions = frames, owners, parts, positions
        self._marks = np.array([mark_of(frame.key) for frame in frames])[owners] ^ positions[0]
        self._shift = int(positions.max()) + 1 - len(owners)

    def marked(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        marked = list(tokens[start:end])
        for at in np.flatnonzero(self._owners[start : start + len(marked)] >= 0):
            marked[at] = int(self._marks[start + at])
        return marked

    def show(self, chunk: Chunk) -> Chunk:
        span = slice(chunk.position, chunk.end)
        if not len(owners := self._owners[span]):
            return replace(chunk, shift=self._shift) if self._shift else chunk
        plain = np.arange(chunk.position, chunk.end, dtype=np.int32) + self._shift
        positions, shown = np.tile(plain, (len(self._positions), 1)), []
        positions[:, : len(owners)] = self._positions[:, span]
        for number in np.unique(owners[owners >= 0]):
            at = np.flatnonzero(owners == number).astype(np.int32)
            shown.append(Shown(self.frames[number], self._parts[span][at], at))
        return replace(chunk, positions=positions, shown=tuple(shown))


TEXT = Scene()
