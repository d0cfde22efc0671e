"""Ending a code completion at a line, as llama.cpp's server does for editors."""

import time


class LineLimits:
    def __init__(self, min_indent: int, seconds: float) -> None:
        """Either is off if 0. The time counts from the first token."""
        self._min_indent, self._seconds, self._began = min_indent, seconds, 0.0
        self._indent: int | None = None  # of a line that has nothing else yet, but the first
        self.is_reached = False

    def add(self, text: str) -> str:
        """What comes before the end."""
        self._began = self._began or time.monotonic()
        for at, letter in enumerate(text):
            if self._indent is not None and letter in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                self.is_reached = True
                return text[:at]
            else:
                self._indent = 0 if letter == "\n" else None
        self.is_reached = "\n" in text and 0 < self._seconds < time.monotonic() - self._began
        return text
