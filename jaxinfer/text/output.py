"""From a reply's tokens to its reasoning, text and tool calls, up to any stop string."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxinfer.results import Delta, Logprob, ToolCall
from jaxinfer.text.alignment import TextAligner
from jaxinfer.text.lines import LineLimits
from jaxinfer.text.reasoning import ReasoningSplitter
from jaxinfer.text.stops import StopScanner
from jaxinfer.text.tokenizer import Detokenizer
from jaxinfer.text.tools.in_reasoning import TrailingCalls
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
        lines: LineLimits | None = None,
    ) -> None:
        """`silent` has the spellings of the tokens that give no text, but are in a stop string."""
        self._detokenizer, self._splitter, self._tools = detokenizer, splitter, tools
        self._lines, silent = lines, silent or {}
        self._trailing = TrailingCalls(tools) if splitter and tools and tools.style.opener else None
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
        return bool(self.stop_string or (self._tools and self._tools.has_enough) or self.is_cut)

    @property
    def is_cut(self) -> bool:
        """By a limit on its lines."""
        return bool(self._lines and self._lines.is_reached)

    def add(self, token: int, logprob: Logprob | None = None) -> list[Delta]:
        was_reasoning, text = self._is_reasoning, self._detokenizer.add(token)
        stand_in = self._stand_ins.get(token, "") if self._unstoppable <= 0 else ""
        if stand_in and self._tools and self._tools.is_in_call:
            stand_in = ""
        deltas = self._parse(text + stand_in, is_last=False)
        self.reasoning_tokens += was_reasoning or self._is_reasoning
        self._unstoppable -= 1
        return self._aligned(deltas, logprob, text, is_last=self.is_over) if logprob else deltas

    def finish(self, *, is_cut: bool = False) -> list[Delta]:
        """It `is_cut` at its length limit, or else the model has ended its turn."""
        if self.is_over:
            return []
        deltas = self._parse(text := self._detokenizer.flush(), is_last=True, is_cut=is_cut)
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

    def _parse(self, text: str, *, is_last: bool, is_cut: bool = False) -> list[Delta]:
        deltas = []
        if self._splitter:
            reasoning, text = self._split(self._splitter, text, is_last, is_cut)
            if reasoning:
                deltas.append(Delta(reasoning=reasoning))
        if self._lines:
            text = self._lines.add(text)
            is_last, is_cut = is_last or self.is_cut, is_cut or self.is_cut
        tools = self._tools
        for piece in tools.feed(text, is_last=is_last, is_cut=is_cut) if tools else (text,):
            if self.stop_string:
                break
            if isinstance(piece, ToolCall):
                deltas.append(Delta(self._stops.flush(), tool_calls=[piece]))
            elif piece := self._scan(self._stops, piece):
                deltas.append(Delta(piece))
        if is_last and (held := self._stops.flush()):
            deltas.append(Delta(held))
        return deltas

    def _split(
        self, splitter: ReasoningSplitter, text: str, is_last: bool, is_cut: bool
    ) -> tuple[str, str]:
        reasoning, text = splitter.add(text, is_last=is_last)
        was_reasoning, self._is_reasoning = self._is_reasoning, splitter.state == "reasoning"
        if not (reasoning or was_reasoning):
            return "", text
        has_ended = is_last or not self._is_reasoning
        if trailing := self._trailing:
            reasoning = trailing.add(reasoning)
            if is_last and self._is_reasoning and not is_cut:
                text = trailing.take_calls()
            reasoning += trailing.release() if has_ended else ""
        reasoning = self._scan(self._reasoning_stops, reasoning)
        return reasoning + (self._reasoning_stops.flush() if has_ended else ""), text

    def _scan(self, scanner: StopScanner, text: str) -> str:
        if self._unstoppable <= 0:
            text = scanner.add(text)
            self.stop_string = self.stop_string or scanner.found
        return text
