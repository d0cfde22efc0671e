"""Which sequences get drafts in the next step, and how many."""

from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary

from jaxinfer.decoding.lookup import Context
from jaxinfer.engine.sequence import Sequence
from jaxinfer.runtime.work import STEP_DRAFTS, sampled_token


class Source(Protocol):
    least_chance: float  # of a draft's acceptance, that pays for making it

    def is_promising(self, sequence: Sequence) -> bool:
        """Whether it may have drafts once the sequence's next token is known."""

    def drafts(self, sequence: Sequence, count: int, earlier: int) -> list[int]:
        """`earlier` are those that the step has already."""


class Lookup:
    least_chance = 0.2

    def __init__(self) -> None:
        self._contexts = WeakKeyDictionary[Sequence, Context]()

    def is_promising(self, sequence: Sequence) -> bool:
        return self._context(sequence).is_promising

    def drafts(self, sequence: Sequence, count: int, earlier: int) -> list[int]:
        return self._context(sequence).continuation(count)

    def _context(self, sequence: Sequence) -> Context:
        context = self._contexts.setdefault(sequence, Context())
        context.update(sequence.tokens)
        return context


class Drafted:
    """By a network, on the device. The host only gives each draft a place there."""

    least_chance = 0.3

    def __init__(self, first_place: int) -> None:
        self._first_place = first_place

    def is_promising(self, sequence: Sequence) -> bool:
        return True

    def drafts(self, sequence: Sequence, count: int, earlier: int) -> list[int]:
        return [sampled_token(self._first_place + earlier + n) for n in range(count)]


class Proposer:
    def __init__(self, source: Source, most: int, token_cost: float) -> None:
        """One more token makes a step longer by `token_cost`, as a share of a step of one."""
        self._source, self._most, self._token_cost = source, most, token_cost

    def is_eager(self, replying: Iterable[Sequence]) -> bool:
        """Whether to wait for the running step, since drafts need its tokens."""
        return any(self._source.is_promising(sequence) for sequence, _ in self._counts(replying))

    def propose(self, replying: Iterable[Sequence]) -> dict[Sequence, list[int]]:
        proposed, earlier = {}, 0
        for sequence, count in self._counts(replying):
            if not sequence.unread and (drafts := self._source.drafts(sequence, count, earlier)):
                proposed[sequence], earlier = drafts, earlier + len(drafts)
        return proposed

    def _counts(self, replying: Iterable[Sequence]) -> list[tuple[Sequence, int]]:
        """A draft must yield more for its time than the batch does without it."""
        replying = list(replying) if self._most else []
        if not (rows := len(replying)) or not (most := min(self._most, STEP_DRAFTS // rows)):
            return []
        cost = self._token_cost
        least = max(self._source.least_chance, cost * rows / (1 + cost * (rows - 1)))
        return [(s, count) for s in replying if (count := s.pace.count(most, least))]
