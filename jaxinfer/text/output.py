"""From a reply's tokens to its reasoning, text and tool calls, up to any stop string."""

from collections.abc import Sequence
from dataclasses import replace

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
        self.reasoning_tokens = 0

    @property
    def stop_string(self) -> str | None:
        return self._reasoning_stops.found or self._stops.found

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

    @property
    def _is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.state == "reasoning"

    def _parse(self, text: str, *, is_last: bool) -> list[Delta]:
        reasoning, text = (
            self._splitter.add(text, is_last=is_last) if self._splitter else ("", text)
        )
        reasoning = self._scan(self._reasoning_stops, reasoning)
        if is_last or not self._is_reasoning:
            reasoning += self._reasoning_stops.flush()
        deltas = [Delta(reasoning=reasoning)]
        for piece in self._tools.feed(text, is_last=is_last) if self._tools else [text]:
            if self.stop_string:
                break
            if isinstance(piece, ToolCall):
                deltas.append(Delta(self._stops.flush(), tool_calls=[piece]))
            else:
                deltas.append(Delta(self._scan(self._stops, piece)))
        if is_last:
            deltas[-1] = replace(deltas[-1], text=deltas[-1].text + self._stops.flush())
        return [delta for delta in deltas if delta.text or delta.reasoning or delta.tool_calls]

    def _scan(self, scanner: StopScanner, text: str) -> str:
        return text if self._unstoppable > 0 else scanner.add(text)
