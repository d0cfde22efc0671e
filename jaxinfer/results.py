"""What a request gives back: deltas while it runs, and a completion at the end."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from jaxinfer.errors import ParseError

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str  # JSON. In a delta, its next piece; a call's first delta has none


@dataclass(frozen=True)
class Logprob:
    token_id: int
    bytes: bytes
    logprob: float
    top: list["Logprob"] = field(default_factory=list)  # the likeliest tokens in its place

    @property
    def token(self) -> str:
        """One that is no whole characters is spelt as OpenAI does, as in `bytes:\\xc3`."""
        try:
            return self.bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes)


@dataclass(frozen=True)
class Delta:
    """Its reasoning comes before its text, and its text before its calls."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    index: int = 0  # which of `n` replies it belongs to
    text_logprobs: list[Logprob] = field(default_factory=list)  # its part of the completion's


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # among the completion's


@dataclass(frozen=True)
class Timings:
    """The first three are seconds, and follow one another from submission to the last token."""

    queue: float
    prefill: float
    decode: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those


class Expectation(NamedTuple):
    """What a request knew of its reply beforehand."""

    limit: str = "max_tokens"  # the name of what would cut it short
    parse: Callable[[str], Any] | None = None  # if it is to be JSON


_NOTHING = Expectation()


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the token that stopped it, if one did
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None  # one for each of `token_ids`
    prompt_logprobs: list[Logprob] | None = None  # for each token of the prompt but the first
    stop_string: str | None = None  # that ended it
    index: int = 0
    others: list["Completion"] = field(default_factory=list)  # the rest of `n` replies
    text_logprobs: list[Logprob] | None = None  # those whose bytes, joined, are `text`
    _expected: InitVar[Expectation] = _NOTHING  # no field, or `asdict` would hold classes

    def __post_init__(self, _expected: Expectation) -> None:
        vars(self)["_expected"] = _expected

    @cached_property
    def parsed(self) -> Any:
        """An instance of the type that was given as `json_schema`, or for a schema, plain JSON."""
        if (parse := vars(self)["_expected"].parse) is None:
            raise ParseError("parsed needs a request with json_schema")
        if reason := why_cut(self):
            raise ParseError(f"{reason}, so its JSON is incomplete")
        if self.tool_calls:
            raise ParseError("the reply has tool_calls in place of an answer")
        try:
            return parse(self.text)
        except ValueError as error:  # such as from a validator, of which no schema tells
            raise ParseError(f"the reply does not fit its type: {error}") from error

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of the conversation."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


def why_cut(reply: Completion) -> str | None:
    if reply.finish_reason != "length":
        return None
    usage, limit = reply.usage, vars(reply)["_expected"].limit
    reasoning = f", {usage.reasoning_tokens} of them reasoning" * bool(usage.reasoning_tokens)
    return f"the reply was cut short by {limit} after {usage.completion_tokens} tokens{reasoning}"


@dataclass(frozen=True)
class Score:
    """Of a continuation."""

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool  # each of its tokens is the likeliest
