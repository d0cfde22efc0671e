"""Guessing what comes next from where the latest tokens stood before."""

import sys
from collections.abc import Sequence

SHORTEST, LONGEST = 3, 12  # tokens that must match, and past which a match is no better


class Context:
    """A character for each token, so that `str.rfind` does the searching."""

    def __init__(self) -> None:
        self._text = ""

    def update(self, tokens: Sequence[int]) -> None:
        """They may only have grown."""
        self._text += "".join(chr(min(t, sys.maxunicode)) for t in tokens[len(self._text) :])

    @property
    def is_promising(self) -> bool:
        """Whether some next token would complete a match."""
        return self._after(SHORTEST - 1, len(self._text) - 1) is not None

    def continuation(self, count: int) -> list[int]:
        """What followed the longest match, and of those the latest. Nothing if there is none."""
        found, before = None, len(self._text) - 1
        for length in range(SHORTEST, LONGEST + 1):
            if (after := self._after(length, before)) is None:
                break
            found = before = after
        if found is None:
            return []
        return list(map(ord, (self._text[found : found + count] * count)[:count]))

    def _after(self, length: int, before: int) -> int | None:
        at = self._text.rfind(self._text[-length:], 0, before)
        return None if at < 0 else at + length
