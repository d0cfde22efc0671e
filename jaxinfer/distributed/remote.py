"""A replica in other processes, as the engine sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxinfer.distributed.messages import Choose, Chosen, Commit, Drafted, Forward, WriteAdapter
from jaxinfer.distributed.worker_group import Crew
from jaxinfer.layers.low_rank import LowRank
from jaxinfer.ops.draws import Draw
from jaxinfer.runtime.chunks import Chunk, Copy
from jaxinfer.sampling.metadata import EDIT, Pick, Picked

_LIMIT = 600, "has not ended a step in ten minutes"  # as when ranks can no longer reach each other


class Remote:
    """It provides `DraftingSteps`. Results come in order, so it is also each `Launched`."""

    def __init__(self, crew: Crew, ranks: range) -> None:
        self._crew, self._ranks = crew, ranks
        self._chunks: Sequence[Chunk] = ()  # of the latest pass

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> None:
        self._crew.tell(self._ranks, Forward(list(chunks), list(copies)))
        self._chunks = chunks

    def drafts(self) -> list[list[int]]:
        """The step before must have been read."""
        if not has_unknown_drafts(self._chunks):
            return [list(chunk.drafted) for chunk in self._chunks]
        return self._crew.expect(self._ranks[0], Drafted, *_LIMIT).drafts

    def choose(self, picks: Sequence[Pick]) -> "Remote":
        self._crew.tell(self._ranks, Choose(list(map(_plain, picks))))
        return self

    @property
    def is_done(self) -> bool:
        return self._crew.has_mail(self._ranks[0])

    def results(self) -> list[Picked]:
        chosen = self._crew.expect(self._ranks[0], Chosen, *_LIMIT)
        return [Picked(*picked) for picked in chosen.picked]

    def commit(self, counts: Sequence[int]) -> None:
        self._crew.tell(self._ranks, Commit(list(counts)))

    def write_adapter(self, slot: int, adapter: Mapping[str, LowRank]) -> None:
        self._crew.tell(self._ranks, WriteAdapter(slot, dict(adapter)))


def has_unknown_drafts(chunks: Sequence[Chunk]) -> bool:
    return any(token < 0 for chunk in chunks for token in chunk.drafted)


def _plain(pick: Pick) -> Any:
    edits = None if pick.edits is None else pick.edits.view(np.int32)
    return pick.draw, edits, pick.mask, pick.ranked, pick.keeps, pick.edits_logprobs


def picks_in(message: Choose) -> list[Pick]:
    return [
        Pick(Draw(*draw), None if edits is None else edits.view(EDIT), mask, ranked, keeps, after)
        for draw, edits, mask, ranked, keeps, after in message.picks
    ]
