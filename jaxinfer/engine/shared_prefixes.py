"""Prefixes that several requests of one call have in common, so that only one computes each.

The first to start leads. The others wait until it has passed the prefix, and then find that in the
prefix cache. Any scores of its tokens they take from the leader.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

from jaxinfer.sampling.metadata import SamplerOutput


@dataclass(eq=False)
class SharedPrefix:
    length: int
    scores: list[SamplerOutput] | None  # those that its requests want of it, once they are known


class Sharing(Protocol):
    shared: tuple[SharedPrefix, ...]  # shortest first
    num_computed_tokens: int


class Leaders:
    """Of one scheduler."""

    def __init__(self) -> None:
        self._leaders: dict[SharedPrefix, Sharing] = {}
        self._passed = WeakSet[SharedPrefix]()  # nobody waits for one twice, even if it is evicted

    def holds_up(self, sequence: Sharing) -> bool:
        return not self._leaders.keys().isdisjoint(sequence.shared)

    def lead(self, sequence: Sharing) -> None:
        for prefix in sequence.shared:
            if prefix not in self._passed:
                self._leaders.setdefault(prefix, sequence)
        self.update([sequence])

    def update(self, sequences: Iterable[Sharing] | None = None) -> None:
        """When all that those, or else all leaders, have computed is in the prefix cache."""
        for sequence in list(self._leaders.values()) if sequences is None else sequences:
            for prefix in sequence.shared:
                if prefix.length <= sequence.num_computed_tokens and prefix.scores is not None:
                    self._leaders.pop(prefix, None)
                    self._passed.add(prefix)

    def resign(self, sequence: Sharing) -> None:
        self.update([sequence])
        for prefix in sequence.shared:
            if self._leaders.get(prefix) is sequence:
                del self._leaders[prefix]
