"""An encoder-decoder's source, as the first pages of its sequence.

They hold the keys and values for cross-attention. So beams share them, the context cache keeps
them, and a paused request gets them back, all as with any other pages.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from jaxinfer.engine.scene import Scene, mark_of
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.work import Chunk, Source


class Sourced(Scene):
    def __init__(self, values: NDArray[Any], ids: Sequence[int], *, watched: bool = False) -> None:
        """The encoder takes `values`, and gives an output for each of `ids`."""
        self._source = Source(len(ids), values, watched)
        self._mark = mark_of(hashlib.sha256(values.tobytes()).digest())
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
