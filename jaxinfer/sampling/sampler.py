"""All that the host knows about how one sequence's next token is chosen."""

import hashlib
import struct
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from itertools import takewhile
from typing import Protocol

from jaxinfer.errors import Error, RequestError
from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.sampling.metadata import Mask, SamplingMetadata
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.penalties import Penalties

_HASH = hashlib.blake2b(digest_size=8)
_COUNTER, _WORDS = struct.Struct("<QQ"), struct.Struct("<II")


class NotReady(Exception):
    """A logits processor would keep the engine waiting. After `wait` it will not."""

    def __init__(self, wait: Callable[[], object]) -> None:
        self.wait = wait


class LogitsProcessor(Protocol):
    """Steers a reply, as a grammar or a thinking budget does."""

    def allowed(self) -> int | Mask | None:
        """The one token that must come next, or those that may, or None for any.

        It raises `NotReady` rather than take long, but never for a reply's first token.
        """

    @property
    def forces(self) -> bool:
        """Whether it may have `forced_tokens` after the next token."""

    def forced_tokens(self) -> Sequence[int]:
        """Some that it will leave no choice about, from the next on. It may raise `NotReady`."""

    def accept(self, token: int) -> None: ...

    def fork(self) -> "LogitsProcessor": ...


def uniforms(seed: int, position: int) -> tuple[float, float]:
    """Two numbers in [0, 1) that depend on nothing else, and so not on the batch."""
    noise = _HASH.copy()  # which is quicker than making one
    noise.update(_COUNTER.pack(seed, position))
    first, second = _WORDS.unpack(noise.digest())
    return (first >> 8) / 2**24, (second >> 8) / 2**24


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int] = (),
        ends: Collection[int] = (),
        logits_processor: LogitsProcessor | None = None,
    ) -> None:
        self._params, self._logits_processor = params, logits_processor
        self._penalties = Penalties(params, prompt, ends) if params.edits_logits else None
        self._position, self._seed = len(prompt), params.seed
        self._is_borrowed = False  # its penalties, which are then copied at their first use

    def for_reply(self, seed: int, logits_processor: LogitsProcessor | None) -> "Sampler":
        """Another for the same prompt, which takes no memory until it runs. This one must not."""
        twin = copy(self)
        twin._seed, twin._logits_processor, twin._is_borrowed = seed, logits_processor, True
        return twin

    def close(self) -> None:
        """Frees its memory, once the reply has ended."""
        self._penalties = self._logits_processor = None

    @property
    def is_blind(self) -> bool:
        """Whether its `metadata` is the same whatever tokens it has accepted."""
        return not (self._penalties or self._logits_processor)

    def metadata(self, ahead: int = 0) -> SamplingMetadata:
        """For the next token, or if it is blind, for that so many tokens `ahead`."""
        allowed = self._logits_processor.allowed() if self._logits_processor else None
        params = self._params
        if isinstance(allowed, int):
            return SamplingMetadata(SamplingRow(forced=allowed))
        noise = uniforms(self._seed, self._position + ahead) if params.temperature else ()
        draw = SamplingRow(params.temperature, params.top_k, params.top_p, params.min_p, *noise)
        return SamplingMetadata(
            draw, self._own_penalties().edits() if self._penalties else None, allowed
        )

    @property
    def forces(self) -> bool:
        return bool(self._logits_processor and self._logits_processor.forces)

    def forced_tokens(self) -> Sequence[int]:
        with suppress(Error, NotReady):  # `metadata` raises it again
            return self._logits_processor.forced_tokens() if self._logits_processor else ()
        return ()

    def accept(self, token: int) -> None:
        self._position += 1
        if self._penalties:
            self._own_penalties().accept(token)
        if self._logits_processor:
            self._logits_processor.accept(token)

    def fork(self) -> "Sampler":
        twin = copy(self)
        twin._penalties = self._penalties and self._penalties.fork()
        twin._logits_processor = self._logits_processor and self._logits_processor.fork()
        return twin

    def metadata_along(self, drafts: Sequence[int]) -> list[SamplingMetadata]:
        """For the next token, and then after each draft for as long as they could be chosen.

        Each is just what would be made without drafts, so speculation changes no token.
        """
        metadata, twin = [self.metadata()], self.fork()
        with suppress(RequestError, NotReady):  # raised again if the reply gets there
            for draft in takewhile(lambda token: metadata[-1].allows(token), drafts):
                twin.accept(draft)
                metadata.append(twin.metadata())
        return metadata

    def _own_penalties(self) -> Penalties:
        assert self._penalties
        if self._is_borrowed:
            self._penalties, self._is_borrowed = self._penalties.fork(), False
        return self._penalties
