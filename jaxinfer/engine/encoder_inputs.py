"""What a prompt has for an encoder, and how each of its chunks brings that along."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.multimodal.inputs import Frame, MultiModalInputs
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.chunks import Chunk, PlaceholderRange, Source


def _mark_of(digest: bytes) -> int:
    """A number that is no token."""
    return 2**62 | int.from_bytes(digest[:8]) >> 2


class EncoderInputs:
    """That of plain text."""

    lead: Sequence[int] = ()  # tokens that go before the prompt, and only take up pages
    frames: Sequence[Frame] = ()

    def marked(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        """Those tokens, with a number for each that stands for a frame which only that one has."""
        return list(tokens[start:end])

    def reusable(self, cached: int) -> int:
        """How much of what the user sent those tokens in the cache stand for."""
        return cached

    def cuts_around(self, end: int) -> tuple[int, int]:
        """The nearest places at which a chunk may end, up to that one and from it on."""
        return end, end

    def show(self, chunk: Chunk) -> Chunk:
        return chunk


class FrameInputs(EncoderInputs):
    def __init__(self, inputs: MultiModalInputs) -> None:
        frames, owners, parts, positions = inputs
        self.frames, self._owners, self._parts, self._positions = frames, owners, parts, positions
        self._marks = np.array([_mark_of(frame.key) for frame in frames])[owners] ^ positions[0]
        self._wholes = [np.flatnonzero(owners == n) for n, its in enumerate(frames) if its.is_whole]
        self._shift = int(positions.max()) + 1 - len(owners)

    def marked(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        marked = list(tokens[start:end])
        for at in np.flatnonzero(self._owners[start : start + len(marked)] >= 0):
            marked[at] = int(self._marks[start + at])
        return marked

    def cuts_around(self, end: int) -> tuple[int, int]:
        around = ((int(at[0]), int(at[-1]) + 1) for at in self._wholes if at[0] < end <= at[-1])
        return next(around, (end, end))

    def show(self, chunk: Chunk) -> Chunk:
        span = slice(chunk.position, chunk.end)
        if not len(owners := self._owners[span]):
            return replace(chunk, shift=self._shift) if self._shift else chunk
        plain = np.arange(chunk.position, chunk.end, dtype=np.int32) + self._shift
        positions, placeholders = np.tile(plain, (len(self._positions), 1)), []
        positions[:, : len(owners)] = self._positions[:, span]
        for number in np.unique(owners[owners >= 0]):
            at = np.flatnonzero(owners == number).astype(np.int32)
            placeholders.append(PlaceholderRange(self.frames[number], self._parts[span][at], at))
        return replace(chunk, positions=positions, placeholders=tuple(placeholders))


class SourceInputs(EncoderInputs):
    """An encoder-decoder's source, as the first pages of its sequence.

    They hold the keys and values for cross-attention. So beams share them, the prefix cache keeps
    them, and a preempted request gets them back, all as with any other pages.
    """

    def __init__(
        self, values: NDArray[Any], ids: Sequence[int], *, keeps_attention: bool = False
    ) -> None:
        """The encoder takes `values`, and gives an output for each of `ids`."""
        self._source = Source(len(ids), values, keeps_attention)
        self._mark = _mark_of(hashlib.sha256(values.tobytes()).digest())
        self.lead = [*ids, *[0] * (-len(ids) % PAGE_TOKENS)]

    def marked(self, tokens: Sequence[int], start: int, end: int) -> list[int]:
        """Every page depends on the whole source, so two part at their very first token."""
        return [self._mark, *tokens[1:end]] if start == 0 < end else list(tokens[start:end])

    def reusable(self, cached: int) -> int:
        return self._source.length * (cached >= len(self.lead))

    def show(self, chunk: Chunk) -> Chunk:
        """As the decoder sees it. Any pages of the source that it shares are written again."""
        lead, (table,) = len(self.lead), chunk.blocks
        skipped, pages = max(0, lead - chunk.position), lead // PAGE_TOKENS
        return replace(
            chunk,
            tokens=chunk.tokens[skipped:],
            position=chunk.position + skipped - lead,
            blocks=[table[pages:], table[:pages]],
            source=self._source if skipped else self._source._replace(values=None),
        )


TEXT = EncoderInputs()
