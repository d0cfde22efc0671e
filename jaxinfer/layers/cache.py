"""What layers keep between steps, and how that is laid out in KV caches of equal blocks.

Layers that declare the same KV form a group, with one block table for each sequence. A KV cache
serves one layer of every group. All recurrent states make up one more group, of a fixed number of
pages. Block `b` of all KV caches together is the unit of allocation: it holds a page of one group,
so all groups draw on a single pool. Layers with smaller pages than others share a KV cache's.

The indexer of a sparse layer has a small array to itself, its index cache. Its keys go by the block
table of the KV, and its ring by that of the states.

Each pipeline stage puts its own layers in its KV caches, by the same block tables.

A drafter has KV caches of its own, and uses the block tables of its target.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

from jax import ShapeDtypeStruct

from jaxinfer.config.schema import MAX_DRAFT_TOKENS
from jaxinfer.layers.ranks import SINGLE_RANK, Ranks
from jaxinfer.ops.backend import AttentionParams
from jaxinfer.quant.kv import PAGE_TOKENS, KVFormat, QuantizedKV
from jaxinfer.quant.tensor import total_bytes


@dataclass(frozen=True)
class PagedKV:
    """Keys and values for each token, of which attention may read just the last `window`."""

    layer: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    causal: bool = True
    sparse: bool = False  # whether an index chooses what each token reads
    latent: int = 0  # as in `AttentionParams`
    sees_pictures_whole: bool = False  # so that their tokens attend to later ones too

    def block(self, format: KVFormat) -> ShapeDtypeStruct:
        return format.block(self.kv_heads, self.head_dim)


@dataclass(frozen=True)
class RecurrentState:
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


class Ring(NamedTuple):
    """A row's latest inputs to an index."""

    layer: int
    entries: int


@dataclass(frozen=True)
class BlockIndex:
    """A key for each `size` tokens, which is made of `width` floats from each of them."""

    layer: int
    size: int
    dim: int
    width: int

    @property
    def ring(self) -> Ring:
        """For an unfinished block, and the drafts after it."""
        return Ring(self.layer, self.size + MAX_DRAFT_TOKENS)

    def block(self, format: KVFormat) -> ShapeDtypeStruct:
        storage = "uint32" if format.name == "float32" else "uint16"
        return ShapeDtypeStruct((PAGE_TOKENS // self.size, self.dim), storage)

    def page_floats(self, format: KVFormat) -> int:
        return total_bytes([self.block(format)]) // 4


CacheSpec = PagedKV | RecurrentState | BlockIndex | Ring


class KVCacheGroup(NamedTuple):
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
    kv_cache: int  # or index cache, for an index and its ring
    first_page: int = 0  # of a state
    view: tuple[int, ...] = ()  # the shape of its pages, if the KV cache's have another
    part: int = 0  # which of those in one of the KV cache's


@dataclass(frozen=True)
class CacheLayout:
    format: KVFormat
    page: ShapeDtypeStruct
    groups: tuple[KVCacheGroup, ...]
    places: dict[CacheSpec, Place]
    step_tokens: int  # the most that one step adds to a sequence
    is_stacked: bool = False  # the KV caches are one array, of [blocks, KV caches, ...]
    draft: "CacheLayout | None" = None

    @staticmethod
    def of(
        caches: Sequence[CacheSpec], format: KVFormat, step_tokens: int, ranks: Ranks = SINGLE_RANK
    ) -> "CacheLayout":
        """The rarest kind of KV sets the size of a group, so that little of a block is idle."""
        stages = [[c for c in caches if ranks.stage_of(c.layer) == n] for n in range(ranks.pp)]
        page, views = _common_page(caches, format)
        parts = {kv: page.size // math.prod(view or page.shape) for kv, view in views.items()}
        paged = [[cache for cache in stage if isinstance(cache, PagedKV)] for stage in stages]
        counts = (Counter((kv.window, parts[kv]) for kv in stage) for stage in paged)
        size = min(-(-count // each) for (_, each), count in reduce(or_, counts).items())
        numbers: dict[tuple[int | None, int, int], int] = {}
        places: dict[CacheSpec, Place] = {}
        for its in paged:
            seen = Counter[tuple[int | None, int]]()
            for kv in its:
                kind = kv.window, parts[kv]
                (nth, kv_cache), part = (
                    divmod(seen[kind] // parts[kv], size),
                    seen[kind] % parts[kv],
                )
                group = numbers.setdefault((*kind, nth), len(numbers))
                places[kv], seen[kind] = Place(group, kv_cache, 0, views[kv], part), seen[kind] + 1

        groups, most = [KVCacheGroup(window) for window, *_ in numbers], 0
        for stage in stages:
            others, pages = _place_others(stage, format, page, size, groups)
            places, most = places | others, max(most, pages)
        groups += [KVCacheGroup(state_pages=most)] * bool(most)
        return CacheLayout(format, page, tuple(groups), places, step_tokens)

    def with_draft(self, caches: Sequence[CacheSpec]) -> "CacheLayout":
        """With these as its drafter's. Their KV goes in the group that keeps the most."""
        page, views = _common_page(caches, self.format)
        groups = [group for group in self.groups if not group.state_pages]
        places, pages = _place_others(caches, self.format, page, len(views), groups)
        for kv_cache, (kv, view) in enumerate(views.items()):
            places[kv] = Place(_widest(groups), kv_cache, view=view)
        pages = max(pages, self.state_blocks)
        target = replace(self, groups=(*groups, *[KVCacheGroup(state_pages=pages)] * bool(pages)))
        return replace(target, draft=replace(target, page=page, places=places))

    def stacked(self) -> "CacheLayout":
        return replace(self, is_stacked=True, draft=self.draft and self.draft.stacked())

    def kv_caches(self, blocks: int) -> list[ShapeDtypeStruct]:
        """Its own, its index caches, and then its drafter's."""
        page, count = self.page, self._count
        pages = [ShapeDtypeStruct((count, *page.shape), page.dtype)]
        pages = pages if self.is_stacked else [page] * count
        indexes = {p.kv_cache: c for c, p in self.places.items() if isinstance(c, BlockIndex)}
        pages += [indexes[index_cache].block(self.format) for index_cache in sorted(indexes)]
        own = [ShapeDtypeStruct((blocks, *page.shape), page.dtype) for page in pages]
        return own + (self.draft.kv_caches(blocks) if self.draft else [])

    @cached_property
    def _count(self) -> int:
        return 1 + max(
            p.kv_cache for c, p in self.places.items() if isinstance(c, PagedKV | RecurrentState)
        )

    def locate(self, spec: CacheSpec) -> tuple[int, int]:
        """Which of `kv_caches` it is in, and its slot there if they are stacked."""
        kv_cache = self.places[spec].kv_cache
        if isinstance(spec, BlockIndex | Ring):
            return (1 if self.is_stacked else self._count) + kv_cache, 0
        return (0, kv_cache) if self.is_stacked else (kv_cache, 0)

    def window(self, kv: PagedKV) -> int | None:
        """A drafter sees no further back than its target keeps pages."""
        windows = kv.window, self.groups[self.places[kv].group].window
        return min(filter(None, windows), default=None)

    def attention(self, kv: PagedKV, scale: float) -> AttentionParams:
        return AttentionParams(
            self.format,
            scale,
            self.window(kv),
            causal=kv.causal,
            sparse=kv.sparse,
            latent=kv.latent,
        )

    @property
    def block_bytes(self) -> int:
        return total_bytes(self.kv_caches(1))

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


def _common_page(
    caches: Sequence[CacheSpec], format: KVFormat
) -> tuple[ShapeDtypeStruct, dict[PagedKV, tuple[int, ...]]]:
    """The smallest that each layer's pages fill, and the shape of those where it differs."""
    paged = [cache for cache in caches if isinstance(cache, PagedKV)]
    narrowest = min(kv.head_dim for kv in paged)
    shapes = {kv: kv.block(format).shape for kv in paged}
    if isinstance(format, QuantizedKV):  # with spare planes, so that sizes go by the heads'
        _, planes, *plane = format.block(1, narrowest).shape
        shapes = {kv: (kv.kv_heads, planes * kv.head_dim // narrowest, *plane) for kv in paged}
    _, *head = max(shapes.values(), key=math.prod)
    shape = math.lcm(*map(math.prod, shapes.values())) // math.prod(head), *head
    views = {kv: () if its == shape else its for kv, its in shapes.items()}
    return ShapeDtypeStruct(shape, paged[0].block(format).dtype), views


def _widest(groups: list[KVCacheGroup]) -> int:
    return groups.index(max(groups, key=lambda group: group.window or 2**31))


def _place_others(
    caches: Sequence[CacheSpec],
    format: KVFormat,
    page: ShapeDtypeStruct,
    kv_caches: int,
    paged: list[KVCacheGroup],
) -> tuple[dict[CacheSpec, Place], int]:
    """States go evenly over the arrays. Also gives the pages of their group, which comes last."""
    places, filled, group = dict[CacheSpec, Place](), [0] * kv_caches, len(paged)
    for state in sorted(
        (c for c in caches if isinstance(c, RecurrentState)), key=lambda s: -s.floats
    ):
        kv_cache = filled.index(min(filled))
        places[state] = Place(group, kv_cache, filled[kv_cache])
        filled[kv_cache] += -(-state.floats // state.page_floats(page))
    for index_cache, index in enumerate(c for c in caches if isinstance(c, BlockIndex)):
        places |= {index: Place(_widest(paged), index_cache), index.ring: Place(group, index_cache)}
        filled.append(-(-index.ring.entries * index.width // index.page_floats(format)))
    return places, max(filled)
