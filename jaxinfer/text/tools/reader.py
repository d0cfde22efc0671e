"""Parsing text that is still arriving. Each step is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from jaxinfer.text.stops import Held, first_marker, undecided_from

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


class Malformed(Exception):
    """The text is not what was expected, or has ended too soon."""


class Reader:
    def __init__(self) -> None:
        self.text, self.has_ended = "", False
        self.taken = Held()  # since someone last cleared it

    def peek(self) -> Reading[str]:
        """Skips space, and gives the next character, or "" at the end."""
        while True:
            self._take(len(self.text) - len(self.text.lstrip()))
            if self.text or self.has_ended:
                return self.text[:1]
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        """Takes the option that comes next after any space, if one does."""
        yield from self.peek()
        return (yield from self.accept_at_once(*options))

    def accept_at_once(self, *options: str) -> Reading[str | None]:
        while not (found := next(filter(self.text.startswith, options), None)):
            if self.has_ended or not any(option.startswith(self.text) for option in options):
                return None
            yield
        return self._take(len(found))

    def expect(self, *options: str) -> Reading[str]:
        if (found := (yield from self.accept(*options))) is None:
            raise Malformed
        return found

    def pass_until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Hands on the text before the next marker, and takes that too. None if there is none."""
        while not (match := first_marker(self.text, markers)):
            sink(
                self._take(len(self.text) if self.has_ended else undecided_from(self.text, markers))
            )
            if self.has_ended:
                return None
            yield
        sink(self._take(match[0]))
        return self._take(len(match[1]))

    def until(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text before the next marker, and that marker."""
        pieces: list[str] = []
        if (marker := (yield from self.pass_until(pieces.append, *markers))) is None:
            raise Malformed
        return "".join(pieces), marker

    def pass_closed(self, sink: Sink, closers: Mapping[str, Sequence[str]]) -> Reading[str]:
        """Hands on a value's text. A closer ends it only if one of its followers comes next."""
        while closer := (yield from self.pass_until(sink, *closers)):
            if (space := (yield from self.unless_before(closers[closer]))) is None:
                return closer
            sink(closer + space)
        raise Malformed

    def unless_before(self, followers: Sequence[str]) -> Reading[str | None]:
        """None if one of them, or the end, comes after any space. Otherwise the space it took."""
        space = Held()
        while True:
            rest = self.text.lstrip()
            space.add(self._take(max(0, len(self.text) - len(rest) - 1)))  # a closer may have one
            may_come = any(follower.startswith(rest) for follower in followers)
            if rest.startswith(tuple(followers)) or (may_come and self.has_ended):
                return None
            if not may_come:
                return space.take()
            yield

    def match(self, pattern: re.Pattern[str], most: int) -> Reading[str]:
        """Takes what it matches, if anything, in so many next characters."""
        while len(self.text) < most and not self.has_ended:
            yield
        return self._take(found.end() if (found := pattern.match(self.text, 0, most)) else 0)

    def word(self, ends: re.Pattern[str]) -> Reading[str]:
        """The text before the next character that `ends` matches, or before the end."""
        word = Held()
        while not (found := ends.search(self.text)) and not self.has_ended:
            word.add(self._take(len(self.text)))
            yield
        return (word.take() + self._take(found.start() if found else len(self.text))).strip()

    def _take(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        self.taken.add(piece)
        return piece
