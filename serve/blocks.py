"""The state machine that divides a stream into blocks, for Responses and Messages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal

from jaxinfer.results import Delta, Logprob, ToolCall
from jaxinfer.serve.bodies import Fields

Kind = Literal["reasoning", "text", "tool_call"]
Events = Iterator[Fields]  # each must be sent before the next is made, as they may share parts


class BlockStream(ABC):
    """One block is open at a time. A change of kind closes it, and so does each new tool call.

    A protocol gives the events with which a block opens, grows and closes.
    """

    def __init__(self) -> None:
        self.index = -1  # of the last block
        self._open_kind: Kind | None = None

    def add(self, delta: Delta) -> Events:
        if delta.reasoning:
            yield from self._append("reasoning", delta.reasoning)
        if delta.text or (delta.text_logprobs and self._open_kind == "text"):
            yield from self._append("text", delta.text, delta.text_logprobs)
        for call in delta.tool_calls:
            if call.arguments:
                yield from self.on_delta("tool_call", call.arguments, ())
            else:
                yield from self.open("tool_call", call)

    def open(self, kind: Kind, call: ToolCall | None = None) -> Events:
        yield from self.close()
        self.index, self._open_kind = self.index + 1, kind
        yield from self.on_open(kind, call)

    def close(self) -> Events:
        if kind := self._open_kind:
            self._open_kind = None
            yield from self.on_close(kind)

    def _append(self, kind: Kind, text: str, logprobs: Sequence[Logprob] = ()) -> Events:
        if kind != self._open_kind:
            yield from self.open(kind)
        yield from self.on_delta(kind, text, logprobs)

    @abstractmethod
    def on_open(self, kind: Kind, call: ToolCall | None) -> Events: ...

    @abstractmethod
    def on_delta(self, kind: Kind, text: str, logprobs: Sequence[Logprob]) -> Events: ...

    @abstractmethod
    def on_close(self, kind: Kind) -> Events: ...
