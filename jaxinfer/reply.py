"""The engine's events as text: deltas while they come, and a completion at the end."""

from dataclasses import dataclass, field
from typing import Any

from jaxinfer.engine.request import Event, Failed, Finished, FinishReason, Request, Timings, Token
from jaxinfer.text.reasoning import ReasoningSplitter
from jaxinfer.text.tokenizer import Detokenizer


@dataclass(frozen=True)
class Delta:
    text: str
    reasoning: str = ""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the token that stopped it, if one did
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    reasoning: str = ""
    tool_calls: list[Any] = field(default_factory=list)
    logprobs: list[Any] | None = None


class Reply:
    """Takes one request's events, on whichever thread consumes them."""

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer | None,
        splitter: ReasoningSplitter | None = None,
    ) -> None:
        self.request = request
        self._detokenizer, self._splitter = detokenizer, splitter
        self._tokens: list[int] = []
        self._deltas: list[Delta] = []
        self._finished: Finished | None = None

    @property
    def is_done(self) -> bool:
        return self._finished is not None

    def feed(self, event: Event) -> Delta | None:
        """The text that this event completes, if any. Raises the error of a failed request."""
        text = ""
        match event:
            case Failed(error):
                raise error
            case Token(token):
                self._tokens.append(token)
                if self._detokenizer and token not in self.request.stop_token_ids:
                    text = self._detokenizer.add(token)
            case Finished():
                self._finished = event
                text = self._detokenizer.flush() if self._detokenizer else ""
        reasoning = ""
        if self._splitter:
            reasoning, text = self._splitter.add(text, is_last=self.is_done)
        self._deltas.append(Delta(text, reasoning))
        return self._deltas[-1] if text or reasoning else None

    def completion(self) -> Completion:
        assert self._finished, "the request is still running"
        usage = Usage(len(self.request.prompt), 0, len(self._tokens))
        text, finished = "".join(delta.text for delta in self._deltas), self._finished
        reasoning = "".join(delta.reasoning for delta in self._deltas)
        return Completion(text, self._tokens, finished.reason, usage, finished.timings, reasoning)
