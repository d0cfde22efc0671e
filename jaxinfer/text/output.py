"""From a reply's tokens to its reasoning, text and tool calls, up to any stop string."""

from collections.abc import Sequence

from jaxinfer.results import Delta, ToolCall
from jaxinfer.text.reasoning import ReasoningSplitter
from jaxinfer.text.stops import StopScanner
from jaxinfer.text.tokenizer import Detokenizer
from jaxinfer.text.tools.parser import ToolParser


class OutputParser:
    def __init__(
        self,
        detokenizer: Detokenizer,
        splitter: ReasoningSplitter | None = None,
        tools: ToolParser | None = None,
        stops: Sequence[str] = (),
        reasoning_stops: Sequence[str] = (),
        min_tokens: int = 0,
    ) -> None:
        self._detokenizer, self._splitter, self._tools = detokenizer, splitter, tools
        self._stops, self._reasoning_stops = StopScanner(stops), StopScanner(reasoning_stops)
        self._unstoppable = min_tokens  # how many more tokens no string stops
        self._is_reasoning = splitter is not None and splitter.state == "reasoning"
        self.reasoning_tokens = 0
        self.stop_string: str | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.stop_string or (self._tools and self._tools.has_enough))

    def add(self, token: int) -> list[Delta]:
        was_reasoning = self._is_reasoning
        deltas = self._parse(self._detokenizer.add(token), is_last=False)
        self.reasoning_tokens += was_reasoning or self._is_reasoning
        self._unstoppable -= 1
        return deltas

    def finish(self) -> list[Delta]:
        return [] if self.is_over else self._parse(self._detokenizer.flush(), is_last=True)

    def _parse(self, text: str, *, is_last: bool) -> list[Delta]:
        deltas = []
        if self._splitter:
            reasoning, text = self._splitter.add(text, is_last=is_last)
            was_reasoning, self._is_reasoning = (
                self._is_reasoning,
                self._splitter.state == "reasoning",
            )
            if reasoning or was_reasoning:
                reasoning = self._scan(self._reasoning_stops, reasoning)
                if is_last or not self._is_reasoning:
                    reasoning += self._reasoning_stops.flush()
            if reasoning:
                deltas.append(Delta(reasoning=reasoning))
        for piece in self._tools.feed(text, is_last=is_last) if self._tools else (text,):
            if self.stop_string:
                break
            if isinstance(piece, ToolCall):
                deltas.append(Delta(self._stops.flush(), tool_calls=[piece]))
            elif piece := self._scan(self._stops, piece):
                deltas.append(Delta(piece))
        if is_last and (held := self._stops.flush()):
            deltas.append(Delta(held))
        return deltas

    def _scan(self, scanner: StopScanner, text: str) -> str:
        if self._unstoppable <= 0:
            text = scanner.add(text)
            self.stop_string = self.stop_string or scanner.found
        return text
