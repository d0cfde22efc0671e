"""A request while it runs: the engine's events become each reply's deltas and completion."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from jaxinfer.config import Options
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.request import Event, Failed, Finished, Request, Scored, Started, Token
from jaxinfer.errors import Error
from jaxinfer.results import Completion, Delta, Expectation, Logprob, ToolCall, Usage
from jaxinfer.sampling.metadata import TopLogprobs
from jaxinfer.text.output import OutputParser

Update = Started | Delta | Completion | Error  # a reply's last is a Completion or an Error
Sink = Callable[[Update], object]  # is called on the engine's thread, so it must never wait


class Reply:
    def __init__(
        self,
        index: int,
        prompt_tokens: int,
        ends: Collection[int],
        forced_end: int | None,  # follows the last token, if no other ends it
        expected: Expectation,
        options: Options,
        parser: OutputParser | None,
        bytes_of: Callable[[int], bytes],
        prompt_logprobs: list[Logprob],  # which all of a prompt's replies share, and fill
    ) -> None:
        self._index, self._usage, self._ends = index, Usage(prompt_tokens, 0, 0, 0), ends
        self._options, self._parser, self._bytes_of = options, parser, bytes_of
        self._forced_end, self._expected, self._tokens = forced_end, expected, list[int]()
        # Not the deltas themselves, which the garbage collector would walk again and again.
        self._text, self._reasoning = list[str](), list[str]()
        self._call_pieces, self._logprobs = list[ToolCall](), list[Logprob]()
        self._text_logprobs: list[Logprob] = []
        self.prompt_logprobs = prompt_logprobs  # whole before the first delta
        self._scored = 0

    def feed(self, sink: Sink, event: Event) -> bool:
        """True once the text says that the reply should end."""
        match event:
            case Token():
                self._tokens.append(token := event.id)
                logprob = None
                if event.ranking:
                    logprob = self._logprob(token, event.ranking, self._options.alternatives or 0)
                parser = None if token in self._ends else self._parser
                deltas = parser.add(token, logprob) if parser else []
                if logprob:
                    self._logprobs.append(logprob)
                    deltas[:1] = [replace(next(iter(deltas), Delta()), logprobs=[logprob])]
                self._emit(sink, deltas)
            case Started(cached):
                self._usage = replace(self._usage, cached_tokens=cached)
                sink(event)
            case Scored(output) if output.ranking:
                if (at := self._scored) == len(self.prompt_logprobs):
                    alternatives = self._options.prompt_logprobs or 0
                    scored = self._logprob(output.token, output.ranking, alternatives)
                    self.prompt_logprobs[at : at + 1] = [scored]  # another replica may be as far
                self._scored += 1
            case Finished():
                if event.reason == "length" and (end := self._forced_end) is not None:
                    certain = TopLogprobs(0.0, [(end, 0.0)])
                    is_ranked = self._options.alternatives is not None
                    self.feed(sink, Token(end, certain if is_ranked else None))
                if self._parser:
                    self._emit(sink, self._parser.finish(is_cut=event.reason == "length"))
                sink(self._completion(event))
            case Failed(error):
                sink(error)
        return self._parser is not None and self._parser.is_over

    def _emit(self, sink: Sink, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._text.append(delta.text)
            self._reasoning.append(delta.reasoning)
            self._call_pieces += delta.tool_calls
            self._text_logprobs += delta.text_logprobs
            sink(replace(delta, index=self._index) if self._index else delta)

    def _logprob(self, token: int, ranking: TopLogprobs, alternatives: int) -> Logprob:
        possible = ((id, p) for id, p in ranking.likeliest[:alternatives] if p > -math.inf)
        top = [Logprob(id, self._bytes_of(id), p) for id, p in possible]
        return Logprob(token, self._bytes_of(token), ranking.chosen, top)

    def _completion(self, finished: Finished) -> Completion:
        parser, calls = self._parser, self._calls()
        stop_string = parser.stop_string if parser else None
        reason = "stop" if stop_string else finished.reason
        if parser and parser.is_cut and not stop_string:
            reason = "length"
        return Completion(
            text="".join(self._text),
            token_ids=self._tokens,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            usage=replace(
                self._usage,
                completion_tokens=len(self._tokens),
                reasoning_tokens=parser.reasoning_tokens if parser else 0,
            ),
            timings=finished.timings,
            reasoning="".join(self._reasoning),
            tool_calls=calls,
            logprobs=None if self._options.alternatives is None else self._logprobs,
            prompt_logprobs=None
            if self._options.prompt_logprobs is None
            else [*self.prompt_logprobs],
            stop_string=stop_string,
            index=self._index,
            text_logprobs=None if self._options.alternatives is None else self._text_logprobs,
            _expected=self._expected,
        )

    def _calls(self) -> list[ToolCall]:
        pieces: dict[int, list[ToolCall]] = {}
        for piece in self._call_pieces:
            pieces.setdefault(piece.index, []).append(piece)
        return [replace(p[0], arguments="".join(x.arguments for x in p)) for p in pieces.values()]


@dataclass(frozen=True)
class RequestState:
    """One prompt and its replies, checked and ready to start."""

    options: Options
    prompt: list[int]
    requests: list[Request]  # one for each reply, or one beam search for them all
    replies: list[Reply]

    def start(self, engine: Engine, sink: Sink) -> Callable[[], None]:
        """Returns a function that cancels whatever still runs."""
        listeners = [partial(reply.feed, sink) for reply in self.replies]
        groups = [listeners] if self.requests[0].beams else [[listener] for listener in listeners]
        with ExitStack() as cancellations, engine.admitting:
            for request, group in zip(self.requests, groups, strict=True):
                cancellations.callback(engine.submit(request, *group))
            return cancellations.pop_all().close
