"""What the engine is asked, and the events with which it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from jaxinfer.engine.adapters import Adapter
from jaxinfer.engine.encoder_inputs import TEXT, EncoderInputs
from jaxinfer.engine.shared_prefixes import SharedPrefix
from jaxinfer.errors import Error
from jaxinfer.results import Timings
from jaxinfer.sampling.metadata import Keepable, SamplerOutput, Stage, TopLogprobs
from jaxinfer.sampling.params import BeamParams, SamplingParams
from jaxinfer.sampling.sampler import Sampler

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """Submitted once only, as its sampler follows the reply."""

    prompt: Sequence[int]
    max_tokens: int  # 0 only reads the prompt
    sampler: Sampler = field(default_factory=lambda: Sampler(SamplingParams()))
    stop_token_ids: frozenset[int] = frozenset()
    beams: BeamParams | None = None
    ranks_reply: Stage | None = None
    scores_from: int | None = None  # the first position whose prediction is a Scored event
    keeps: Keepable | None = None  # in those events. The last position then has one too
    adapter: Adapter | None = None
    cache_salt: str = ""
    snapshots: Sequence[int] = ()  # sorted lengths at which its context is kept for others
    encoder_inputs: EncoderInputs = TEXT
    shared: tuple[SharedPrefix, ...] = ()  # with other requests of its call, shortest first

    @property
    def first_logits(self) -> int:
        """The first position whose logits it needs."""
        return len(self.prompt) - 1 if self.scores_from is None else self.scores_from

    @property
    def scope(self) -> bytes:
        """All besides its tokens that decides which contexts it may share."""
        adapter = (self.adapter.digest or self.adapter.identity) if self.adapter else bytes(16)
        return adapter + self.cache_salt.encode(errors="surrogatepass")


@dataclass(frozen=True)
class Started:
    """The request has left the queue."""

    cached_tokens: int = 0


@dataclass(frozen=True)
class Scored:
    """How the model rates the prompt's next token."""

    output: SamplerOutput


@dataclass(slots=True)
class Token:
    id: int
    ranking: TopLogprobs | None = None


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    timings: Timings
    logprob: float = 0.0  # of the reply, if that was ranked or searched for


@dataclass(frozen=True)
class Failed:
    error: Error


# Unless it is cancelled, a request's last event is Finished or Failed.
Event = Started | Scored | Token | Finished | Failed

# Called on the engine's thread, so it must never wait. Answering True to a Token ends the reply.
Listener = Callable[[Event], bool | None]
