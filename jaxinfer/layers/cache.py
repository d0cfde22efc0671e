"""What layers keep between steps, and how that is laid out in arenas of equal blocks.

Layers that declare the same KV form a group, with one block table for each sequence. An arena
serves one layer of every group. All recurrent states make up one more group, of a fixed number of
pages. Block `b` of all arenas together is the unit of allocation: it holds one page of one group,
so all groups draw on a single pool.

Each stage of the ranks puts its own layers in its arenas, by the same block tables.

A drafter is a guest: it has arenas of its own, and uses the block tables of its target.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from jax import ShapeDtypeStruct

from jaxinfer.layers.ranks import ALONE, Ranks
from jaxinfer.quant.kv import PAGE_TOKENS, KVFormat
from jaxinfer.quant.tensor import total_bytes


@dataclass(frozen=True)
class PagedKV:
    """Keys and values for each token, of which attention may read just the last `window`."""

    layer: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    causal: bool = True

    def block(self, format: KVFormat) -> ShapeDtypeStruct:
        return format.block(self.kv_heads, self.head_dim)


@dataclass(frozen=True)
class State:
    """A fixed number of floats, which stand for all tokens so far."""

    layer: int
    name: str
    floats: int
    piece: int = 1  # so many floats stay on one page, or else halves or quarters of them

    def page_floats(self, page: ShapeDtypeStruct) -> int:
        room, piece = total_bytes([page]) // 4, self.piece
        while piece > room:
            piece //= 2
        return room // piece * piece


Kept = PagedKV | State


class Group(NamedTuple):
    """All that the engine knows of a cache: which pages a sequence needs at each position."""

    window: int | None = None
    state_pages: int = 0
    page_tokens: int = PAGE_TOKENS

    def pages(self, start: int, end: int) -> range:
        """Those that running the tokens from `start` up to `end` reads or writes."""
        if self.state_pages:
            return range(self.state_pages)
        first = max(0, start + 1 - self.window) if self.window else 0
        return range(first // self.page_tokens, -(-end // self.page_tokens))

    def most_pages(self, tokens: int, step_tokens: int) -> int:
        """That a sequence holds at once, on its way to that length."""
        whole = len(self.pages(0, tokens))
        if not self.window:
            return whole
        return min(whole, 1 - (2 - self.window - step_tokens) // self.page_tokens)


class Place(NamedTuple):
    group: int
    arena: int
    first_page: int = 0  # of a state


@dataclass(frozen=True)
class CacheLayout:
    format: KVFormat
    page: ShapeDtypeStruct
    groups: tuple[Group, ...]
    places: dict[Kept, Place]
    step_tokens: int  # the most that one step adds to a sequence
    is_stacked: bool = False  # the arenas are one array, of [blocks, arenas, ...]
    guest: "CacheLayout | None" = None

    @staticmethod
    def of(
        caches: Sequence[Kept], format: KVFormat, step_tokens: int, ranks: Ranks = ALONE
    ) -> "CacheLayout":
        """The rarest kind of KV sets the size of a group, so that little of a block is idle."""
        stages = [[c for c in caches if ranks.stage_of(c.layer) == n] for n in range(ranks.pp)]
        paged = [[cache for cache in stage if isinstance(cache, PagedKV)] for stage in stages]
        (page,) = {kv.block(format) for stage in paged for kv in stage}
        size = min(reduce(or_, (Counter(kv.window for kv in stage) for stage in paged)).values())
        numbers: dict[tuple[int | None, int], int] = {}
        places: dict[Kept, Place] = {}
        for stage in paged:
            for index, kv in enumerate(stage):
                nth, arena = divmod(sum(other.window == kv.window for other in stage[:index]), size)
                places[kv] = Place(numbers.setdefault((kv.window, nth), len(numbers)), arena)

        groups, most = [Group(window) for window, _ in numbers], 0
        for states, pages in (_place_states(stage, page, size, len(groups)) for stage in stages):
            places, most = places | states, max(most, pages)
        groups += [Group(state_pages=most)] * bool(most)
        return CacheLayout(format, page, tuple(groups), places, step_tokens)

    def hosting(self, caches: Sequence[Kept]) -> "CacheLayout":
        """With these as its guest. Their KV goes in the group that keeps the most."""
        paged = [cache for cache in caches if isinstance(cache, PagedKV)]
        (page,) = {kv.block(self.format) for kv in paged}
        groups = [group for group in self.groups if not group.state_pages]
        widest = groups.index(max(groups, key=lambda group: group.window or 2**31))
        places, pages = _place_states(caches, page, len(paged), len(groups))
        places |= {kv: Place(widest, arena) for arena, kv in enumerate(paged)}
        pages = max(pages, self.state_blocks)
        host = replace(self, groups=(*groups, *[Group(state_pages=pages)] * bool(pages)))
        return replace(host, guest=replace(host, page=page, places=places))

    def stacked(self) -> "CacheLayout":
        return replace(self, is_stacked=True, guest=self.guest and self.guest.stacked())

    def arenas(self, blocks: int) -> list[ShapeDtypeStruct]:
        """Its own, and then its guest's."""
        page, count = self.page, 1 + max(place.arena for place in self.places.values())
        guests = self.guest.arenas(blocks) if self.guest else []
        if self.is_stacked:
            return [ShapeDtypeStruct((blocks, count, *page.shape), page.dtype), *guests]
        return [ShapeDtypeStruct((blocks, *page.shape), page.dtype)] * count + guests

    def window(self, kv: PagedKV) -> int | None:
        """A guest sees no further back than its host keeps pages."""
        windows = kv.window, self.groups[self.places[kv].group].window
        return min(filter(None, windows), default=None)

    @property
    def block_bytes(self) -> int:
        return total_bytes(self.arenas(1))

    @property
    def state_blocks(self) -> int:
        return sum(group.state_pages for group in self.groups)

    def blocks_for(self, tokens: int) -> int:
        """What a sequence needs to reach that length."""
        return sum(group.most_pages(tokens, self.step_tokens) for group in self.groups)

    def tokens_in(self, blocks: int) -> int:
        """How many fit beside one state, with every window kept whole."""
        paged = sum(not group.state_pages for group in self.groups)
        return max(0, blocks - self.state_blocks) // paged * PAGE_TOKENS


def _place_states(
    caches: Sequence[Kept], page: ShapeDtypeStruct, arenas: int, group: int
) -> tuple[dict[Kept, Place], int]:
    """Evenly over the arenas. Also gives the pages that they take."""
    places, filled = dict[Kept, Place](), [0] * arenas
    for state in sorted((c for c in caches if isinstance(c, State)), key=lambda s: -s.floats):
        arena = filled.index(min(filled))
        places[state] = Place(group, arena, filled[arena])
        filled[arena] += -(-state.floats // state.page_floats(page))
    return places, max(filled)
