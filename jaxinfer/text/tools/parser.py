"""Dividing an answer into its text and its tool calls, while it arrives."""

import uuid
from collections.abc import Sequence

from jaxinfer.results import ToolCall
from jaxinfer.text.stops import Held
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading
from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.tools.values import JsonWriter

_MOST_REREAD = 16  # of the openers that a broken call has swallowed, the last ones


class _Enough(Exception):
    pass


class ToolParser:
    """A call counts once its name has been read. Anything that fails sooner stays text."""

    def __init__(self, style: Style, tools: Sequence[Tool], *, only_one: bool) -> None:
        self.style, self._only_one = style, only_one
        self._tools = {tool.name: tool for tool in tools}
        self._reader, self._parsing = Reader(), self._parse()
        self._found: list[str | ToolCall] = []
        self._call: ToolCall | None = None
        self._space = Held()  # as it is dropped if it borders a call
        self._may_be_text = False  # a call has opened, but has no name yet
        self._arguments: JsonWriter | None = None  # of a call that is open
        self._is_after_call = self._is_cut = self.has_enough = self.has_broken_call = False

    def fresh(self) -> "ToolParser":
        return ToolParser(self.style, list(self._tools.values()), only_one=False)

    def feed(
        self, text: str, *, is_last: bool = False, is_cut: bool = False
    ) -> list[str | ToolCall]:
        """The pieces of text and of calls that are now certain, in order.

        Arguments end as valid JSON, unless the reply `is_cut` at its length limit.
        """
        self._reader.text += text
        self._reader.has_ended, self._is_cut = is_last, is_cut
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
            return bool(str(self._reader.taken).strip()) or not self.style.may_lead
        return self._arguments is not None

    @property
    def held(self) -> int:
        """How many of the last characters may yet turn out to be text."""
        taken = self._reader.taken if self._may_be_text else ()
        return len(self._space) + len(taken) + len(self._reader.text)

    def find(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def begin(self, name: str) -> JsonWriter:
        if not name or any(letter.isspace() for letter in name):
            raise Malformed
        index, id = self._call.index + 1 if self._call else 0, f"call_{uuid.uuid4().hex[:24]}"
        self._found.append(call := ToolCall(index, id, name, ""))
        self._call, self._space = call, Held()
        self._may_be_text, self._is_after_call = False, True
        self._arguments = JsonWriter(self._add)
        return self._arguments

    def end(self) -> None:
        if self._arguments:
            self._arguments.finish()
        self._arguments = None
        if self._only_one:
            raise _Enough

    def _add(self, arguments: str) -> None:
        if not (arguments and (call := self._call)):
            return
        if self._found and isinstance(last := self._found[-1], ToolCall) and last.arguments:
            arguments = last.arguments + arguments
            self._found.pop()
        self._found.append(ToolCall(call.index, call.id, call.name, arguments))

    def _parse(self) -> Reading[None]:
        reader, opener = self._reader, self.style.opener
        if self.style.may_lead:
            yield from self._read_calls("")
        while (yield from reader.pass_until(self._text, *filter(None, [opener]))):
            yield from self._read_calls(opener)

    def _read_calls(self, opener: str) -> Reading[None]:
        before, self._may_be_text, self._reader.taken = self._call, True, Held(opener)
        try:
            yield from self.style.read(self._reader, self)
        except Malformed:
            if self._call is before:  # it is read again as text, as it may hold a real call
                taken = self._reader.taken.take()
                at = len(opener)
                if opener and taken.count(opener) > _MOST_REREAD:
                    at = len(taken.rsplit(opener, _MOST_REREAD)[0])
                self._text(taken[:at])
                self._reader.text = taken[at:] + self._reader.text
            else:  # the rest of it is lost
                self.has_broken_call = True
                if not (self._is_cut and self._reader.has_ended):
                    self.end()
                yield from self._reader.pass_until(lambda _: None, self.style.end)
        self._may_be_text = False

    def _text(self, text: str) -> None:
        text = text.lstrip() if self._is_after_call else text
        if certain := text.rstrip():
            self._found.append(self._space.take() + certain)
            self._is_after_call = False
        self._space.add(text[len(certain) :])
