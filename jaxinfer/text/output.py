"""From a reply's tokens to its reasoning, text and tool calls, up to any stop string."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxinfer.results import Delta, Logprob, ToolCall
from jaxinfer.text.alignment import TextAligner
from jaxinfer.text.reasoning import ReasoningSplitter
from jaxinfer.text.stops import StopScanner
from jaxinfer.text.tokenizer import Detokenizer
from jaxinfer.text.tools.parser import ToolParser

_SURROGATES = range(0xD800, 0xE000)  # which no decoded text has


class OutputParser:
    def __init__(
        self,
        detokenizer: Detokenizer,
        splitter: ReasoningSplitter | None = None,
        tools: ToolParser | None = None,
        stops: Sequence[str] = (),
        reasoning_stops: Sequence[str] = (),
        min_tokens: int = 0,
        silent: Mapping[int, str] | None = None,
    ) -> None:
        """`silent` has the spellings of the tokens that give no text, but are in a stop string."""
        self._detokenizer, self._splitter, self._tools = detokenizer, splitter, tools
        silent = silent or {}
        self._stand_ins = dict(zip(silent, map(chr, _SURROGATES), strict=False))
        by_spelling = {silent[token]: letter for token, letter in self._stand_ins.items()}
        self._stops = StopScanner(stops, by_spelling)
        self._reasoning_stops = StopScanner(reasoning_stops, by_spelling)
        self._aligner: TextAligner | None = None
        self._unstoppable = min_tokens  # how many more tokens no string stops
        self._is_reasoning = splitter is not None and splitter.state == "reasoning"
        self.reasoning_tokens = 0
        self.stop_string: str | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.stop_string or (self._tools and self._tools.has_enough))

    def add(self, token: int, logprob: Logprob | None = None) -> list[Delta]:
        was_reasoning, text = self._is_reasoning, self._detokenizer.add(token)
        stand_in = self._stand_ins.get(token, "") if self._unstoppable <= 0 else ""
        if stand_in and self._tools and self._tools.is_in_call:
            stand_in = ""
        deltas = self._parse(text + stand_in, is_last=False)
        self.reasoning_tokens += was_reasoning or self._is_reasoning
        self._unstoppable -= 1
        return self._aligned(deltas, logprob, text, is_last=self.is_over) if logprob else deltas

    def finish(self) -> list[Delta]:
        if self.is_over:
            return []
        deltas = self._parse(text := self._detokenizer.flush(), is_last=True)
        return self._aligned(deltas, None, text, is_last=True) if self._aligner else deltas

    def _aligned(
        self, deltas: list[Delta], logprob: Logprob | None, text: str, *, is_last: bool
    ) -> list[Delta]:
        """Each with the logprobs of the tokens that its text completes."""
        aligner = self._aligner = self._aligner or TextAligner()
        aligner.add(logprob, text)
        deltas = [
            replace(delta, text_logprobs=aligner.show(delta.text, is_cut=bool(delta.tool_calls)))
            for delta in deltas
        ]
        held = len(self._stops.held) + sum(p.held for p in (self._splitter, self._tools) if p)
        rest = aligner.drop(but=0 if is_last else held)
        return [*deltas, Delta(text_logprobs=rest)] if rest else deltas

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
