"""Where drafts come from, and how many are worth verifying."""

from typing import Protocol
from weakref import WeakKeyDictionary

from jaxinfer.runtime.chunks import sampled_token
from jaxinfer.spec_decode.ngram import Context

_PRIOR_HITS, _PRIOR_MISSES = 1.5, 0.5
_KEPT_BY_ROUND, _KEPT_BY_REST = 0.9, 0.995  # of the record. As it fades, drafts get another try


class Text(Protocol):
    tokens: list[int]


class Proposer(Protocol):
    least_chance: float  # of a draft's acceptance, that pays for making it
    is_on_host: bool  # and so can give way to the tokens that a constraint forces

    def is_promising(self, sequence: Text) -> bool:
        """Whether it may have drafts once the sequence's next token is known."""

    def drafts(self, sequence: Text, count: int, earlier: int) -> list[int]:
        """`earlier` are those that the step has already."""


class NgramProposer:
    least_chance, is_on_host = 0.2, True

    def __init__(self) -> None:
        self._contexts = WeakKeyDictionary[Text, Context]()

    def is_promising(self, sequence: Text) -> bool:
        return self._context(sequence).is_promising

    def drafts(self, sequence: Text, count: int, earlier: int) -> list[int]:
        return self._context(sequence).continuation(count)

    def _context(self, sequence: Text) -> Context:
        context = self._contexts.setdefault(sequence, Context())
        context.update(sequence.tokens)
        return context


class DrafterProposer:
    """A network drafts on the device. The host only gives each draft a place there."""

    least_chance, is_on_host = 0.3, False

    def __init__(self, first_place: int) -> None:
        self._first_place = first_place

    def is_promising(self, sequence: Text) -> bool:
        return True

    def drafts(self, sequence: Text, count: int, earlier: int) -> list[int]:
        return [sampled_token(self._first_place + earlier + n) for n in range(count)]


class Acceptance:
    """A fading record of how one sequence's drafts have fared."""

    def __init__(self) -> None:
        self._hits = self._misses = 0.0

    def count(self, most: int, least_chance: float) -> int:
        """A draft is accepted only if all before it are."""
        hits = self._hits + _PRIOR_HITS
        chance = hits / (hits + self._misses + _PRIOR_MISSES)
        return sum(chance**n > least_chance for n in range(1, most + 1))

    def add(self, drafted: int, accepted: int) -> None:
        kept = _KEPT_BY_ROUND if drafted else _KEPT_BY_REST
        self._hits = kept * self._hits + accepted
        self._misses = kept * self._misses + (accepted < drafted)
