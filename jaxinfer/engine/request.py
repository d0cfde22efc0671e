"""What the engine is asked, and the events with which it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxinfer.decoding.params import SamplingParams
from jaxinfer.errors import Error

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int  # 0 asks for the prompt's logits instead
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Timings:
    """In seconds. The three follow one another, from submission to the last token."""

    queue: float
    prefill: float
    decode: float


@dataclass(frozen=True)
class Token:
    id: int


@dataclass(frozen=True)
class Logits:
    rows: Any  # float32 [tokens, vocabulary], for the next few tokens of the prompt


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    timings: Timings


@dataclass(frozen=True)
class Failed:
    error: Error


# Unless it is cancelled, a request's last event is Finished or Failed.
Event = Token | Logits | Finished | Failed

# Called on the engine's thread, so it must only hand the event on.
Listener = Callable[[Event], None]
