"""Parsing text that is still arriving. Each step is a generator that yields when it needs more."""

from collections.abc import Callable, Generator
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

    def pass_json(self, sink: Sink) -> Reading[None]:
        """Hands on one JSON value, whose end is found by counting brackets.

        Brackets that are still open at a tag or a code fence are closed, as small models forget.
        """
        yield from self.peek()
        closers: list[str] = []
        in_string = is_escaped = False
        while True:
            for at, letter in enumerate(self.text):
                if in_string:
                    in_string = is_escaped or letter != '"'
                    is_escaped = letter == "\\" and not is_escaped
                elif letter in "<`" or (letter in ",]}" and not closers):
                    return sink(self._take(at) + "".join(reversed(closers)))
                elif letter in "]}":
                    closers.pop()
                elif letter in "[{":
                    closers.append("]" if letter == "[" else "}")
                else:
                    in_string = letter == '"'
                if letter in '"]}' and not (closers or in_string):
                    return sink(self._take(at + 1))
            sink(self._take(len(self.text)))
            if self.has_ended:
                raise Malformed
            yield

    def json(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_json(pieces.append)
        return "".join(pieces)

    def _take(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        self.taken.add(piece)
        return piece
