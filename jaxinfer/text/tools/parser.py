"""Dividing an answer into its text and its tool calls, while it arrives."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from jaxinfer.results import ToolCall
from jaxinfer.text.stops import Held
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading
from jaxinfer.text.tools.styles import Style

_MOST_REREAD = 16  # of the openers that a broken call has swallowed, the last ones


class _Enough(Exception):
    pass


class ToolParser:
    """A call counts once its name has been read. Anything that fails sooner stays text."""

    def __init__(self, style: Style, tools: Sequence[Tool], *, only_one: bool) -> None:
        self._style, self._only_one = style, only_one
        self._tools = {tool.name: tool for tool in tools}
        self._reader, self._parsing = Reader(), self._parse()
        self._found: list[str | ToolCall] = []
        self._call: ToolCall | None = None
        self._space = Held()  # as it is dropped if it borders a call
        self._may_be_text = False  # a call has opened, but has no name yet
        self._is_after_call = self._is_open = self._has_arguments = self.has_enough = False

    def feed(self, text: str, *, is_last: bool = False) -> list[str | ToolCall]:
        """The pieces of text and of calls that are now certain, in order."""
        self._reader.text += text
        self._reader.has_ended = is_last
        try:
            next(self._parsing, None)
        except _Enough:
            self.has_enough = True
        if is_last and self._space and not self._is_after_call:
            self._found.append(self._space.take())
        found, self._found = self._found, []
        return found

    @property
    def is_in_call(self) -> bool:
        if self._may_be_text:
            return bool(self._style.opener or str(self._reader.taken).strip())
        return self._is_open

    @property
    def held(self) -> int:
        """How many of the last characters may yet turn out to be text."""
        taken = self._reader.taken if self._may_be_text else ()
        return len(self._space) + len(taken) + len(self._reader.text)

    def find(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def begin(self, name: str) -> None:
        if not name or any(letter.isspace() for letter in name):
            raise Malformed
        index = self._call.index + 1 if self._call else 0
        self._call = ToolCall(index, f"call_{uuid.uuid4().hex[:24]}", name, "")
        self._found.append(self._call)
        self._may_be_text = False
        self._space, self._is_after_call, self._is_open, self._has_arguments = (
            Held(),
            True,
            True,
            False,
        )

    def add(self, arguments: str) -> None:
        if arguments and self._call:
            self._found.append(replace(self._call, arguments=arguments))
            self._has_arguments = True

    def end(self) -> None:
        self._is_open = False
        if self._only_one:
            raise _Enough

    def _parse(self) -> Reading[None]:
        reader, opener = self._reader, self._style.opener
        if not opener:
            yield from self._read_calls()
        while (yield from reader.pass_until(self._text, *filter(None, [opener]))):
            yield from self._read_calls()

    def _read_calls(self) -> Reading[None]:
        before, self._may_be_text = self._call, True
        self._reader.taken = Held(opener := self._style.opener)
        try:
            yield from self._style.read(self._reader, self)
        except Malformed:
            if self._call is before:  # it is read again as text, as it may hold a real call
                taken = self._reader.taken.take()
                at = len(opener)
                if opener and taken.count(opener) > _MOST_REREAD:
                    at = len(taken.rsplit(opener, _MOST_REREAD)[0])
                self._text(taken[:at])
                self._reader.text = taken[at:] + self._reader.text
            elif self._is_open:  # the rest of it is lost
                yield from self._reader.pass_until(lambda _: None, self._style.end)
                self.add("" if self._has_arguments else "{}")
        self._may_be_text = False

    def _text(self, text: str) -> None:
        text = text.lstrip() if self._is_after_call else text
        if certain := text.rstrip():
            self._found.append(self._space.take() + certain)
            self._is_after_call = False
        self._space.add(text[len(certain) :])
