"""The prefix cache: how much of a sequence has been computed before, and keeping it for the next.

KV can be cut back to any length, if a window's pages reach that far back. A recurrent state
cannot, so it serves only at the very length at which it was kept.
"""

from collections.abc import Container
from operator import itemgetter
from typing import NamedTuple

from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.costs import Costs
from jaxinfer.engine.kv_cache.disk import DiskTier
from jaxinfer.engine.kv_cache.tiers import CacheTiers, Key, Spot
from jaxinfer.engine.sequence import Sequence
from jaxinfer.layers.cache import KVCacheGroup
from jaxinfer.runtime.chunks import GONE


class Hit(NamedTuple):
    length: int = 0
    keys: tuple[Key, ...] = ()
    shared: int = 0  # the length that the KV alone would allow


class PrefixCache:
    def __init__(
        self, pool: BlockPool, host_blocks: int, costs: Costs, disk: DiskTier | None = None
    ) -> None:
        self._pool, self._costs, self.disk = pool, costs, disk
        self.tiers = CacheTiers(pool, host_blocks, costs)
        self.page_tokens = pool.groups[0].page_tokens
        self._paged: dict[KVCacheGroup, list[int]] = {}  # the groups of each kind
        for index, kind in enumerate(pool.groups):
            if not kind.state_pages:
                self._paged.setdefault(kind, []).append(index)
        self._windowed = [(kind, groups) for kind, groups in self._paged.items() if kind.window]
        self._state = pool.groups[-1] if pool.groups[-1].state_pages else None

    @property
    def is_recurrent(self) -> bool:
        return self._state is not None

    @property
    def is_restoring(self) -> bool:
        return bool(self.disk and self.disk.wanted)

    def find(self, sequence: Sequence) -> Hit:
        """The quickest way to its first wanted logits."""
        limit = min(sequence.next_logits, len(sequence.tokens))
        hits = [longest := self._longest(sequence, limit, self.tiers)]
        if any(key in self.tiers.host for key in longest.keys):
            hits.append(self._longest(sequence, limit, self.tiers.device))
        best = min([*hits, Hit()], key=lambda hit: self._cost(hit, limit))
        return best._replace(shared=longest.shared)

    def awaits_disk(self, sequence: Sequence, hit: Hit) -> bool:
        """Asks for what the disk has beyond that hit, if that is a page or more. It must fit."""
        limit, enough = min(sequence.next_logits, len(sequence.tokens)), self.page_tokens
        if self.disk and not (self.is_restoring or sequence.has_searched_disk):
            sequence.has_searched_disk = True
            if limit - hit.length < enough:
                return False
            longer = self._longest(sequence, limit, self.tiers, self.disk)
            for key in longer.keys if longer.length - hit.length >= enough else ():
                if key in self.tiers.device:
                    self.tiers.renew(key)
                elif key not in self.tiers:
                    self.disk.wanted.append(key)
        return self.is_restoring

    def in_use(self, hit: Hit) -> int:
        """How many of its blocks cost nothing, as other sequences hold them and it only reads."""
        read = (self.tiers.device.get(k, ()) for k in hit.keys if not self._is_copied(k, hit))
        return sum(self._pool.is_used(block) for blocks in read for block in blocks)

    def resume(self, sequence: Sequence, hit: Hit) -> None:
        sequence.num_computed_tokens, tables = hit.length, sequence.blocks
        sequence.has_searched_disk = False
        for group in (group for groups in self._paged.values() for group in groups):
            tables[group] += [GONE] * -(-hit.length // self.page_tokens)
        for key, blocks in zip(hit.keys, self.tiers.fetch(hit.keys), strict=True):
            if key.spot.kind.state_pages:
                tables[-1] += blocks
                continue
            for group, block in zip(self._paged[key.spot.kind], blocks, strict=True):
                tables[group][key.spot.page] = block

    def keep(self, sequence: Sequence) -> None:
        """All that it holds, so that its end is forgotten first. Its steps must be launched."""
        known = min(sequence.num_computed_tokens, len(sequence.tokens))
        last = (known - 1) // self.page_tokens
        kept: dict[Key, list[int]] = {}
        if self._state and 0 < known == sequence.num_computed_tokens:
            kept[self._key(sequence, self._state, last, known)] = list(sequence.blocks[-1])
        for page in range(last, -1, -1):
            for kind, groups in self._paged.items():
                if GONE not in (blocks := [sequence.blocks[group][page] for group in groups]):
                    kept[self._key(sequence, kind, page, known)] = blocks
        for key, blocks in kept.items():
            self.tiers.put(key, blocks)
        if self.disk and known >= self.page_tokens:
            self.disk.note(reversed(kept), most=2 * self._pool.size)

    def slide(self, sequence: Sequence, *, keeps: bool) -> None:
        """Gives back the pages that have fallen out of its windows."""
        for kind, groups in self._windowed:
            tables = [sequence.blocks[group] for group in groups]
            page = kind.pages(sequence.num_computed_tokens, sequence.num_computed_tokens).start - 1
            while 0 <= page < len(tables[0]) and tables[0][page] != GONE:
                blocks = [table[page] for table in tables]
                if keeps:
                    key = self._key(sequence, kind, page, len(sequence.tokens))
                    self.tiers.put(key, blocks, is_spare=True)
                self._pool.release(blocks)
                for table in tables:
                    table[page] = GONE
                page -= 1

    def _key(self, sequence: Sequence, kind: KVCacheGroup, page: int, length: int) -> Key:
        start = page * self.page_tokens
        tokens = tuple(sequence.content(start, min(length, start + self.page_tokens)))
        return Key(Spot(kind, page, sequence.history(page, self.page_tokens)), tokens)

    def _longest(
        self, sequence: Sequence, limit: int, memory: Container[Key], disk: DiskTier | None = None
    ) -> Hit:
        def has(key: Key) -> bool:
            return key in memory or bool(disk and key in disk)

        def has_any(spot: Spot) -> bool:
            return self.tiers.has_any(spot) or bool(disk and disk.has_any(spot))

        def nearest(key: Key) -> tuple[int, Key]:
            count, found = self.tiers.nearest(*key)
            if disk and count < len(key.tokens):
                return max((count, found), disk.nearest(*key), key=itemgetter(0))
            return count * (found in memory), found

        found: dict[tuple[KVCacheGroup, int], Key] = {}
        unbroken = dict.fromkeys(self._paged, 0)  # the page from which each kind has had all

        def is_covered(length: int) -> bool:
            return all(kind.pages(length, length).start >= at for kind, at in unbroken.items())

        length, shared, state = 0, 0, list[Key]()
        for page in range(-(-limit // self.page_tokens)):
            start, counts = page * self.page_tokens, {}
            for kind in self._paged:
                counts[kind], found[kind, page] = nearest(self._key(sequence, kind, page, limit))
            reach = start + min(counts.values())
            if reach > start and is_covered(reach):
                shared = reach
                if self._state is None:
                    length = reach
                elif has_any(self._key(sequence, self._state, page, reach).spot):
                    keys = (
                        self._key(sequence, self._state, page, n) for n in range(reach, start, -1)
                    )
                    if (key := next(filter(has, keys), None)) and is_covered(
                        start + len(key.tokens)
                    ):
                        length, state = start + len(key.tokens), [key]
            unbroken |= {kind: page + 1 for kind, n in counts.items() if n < self.page_tokens}
            if any(at and not kind.window for kind, at in unbroken.items()):
                break
        pages = [found[kind, page] for kind in self._paged for page in kind.pages(length, length)]
        return Hit(length, (*pages, *state), shared)

    def _is_copied(self, key: Key, hit: Hit) -> bool:
        return key.spot.kind == self._state or key.spot.page == hit.length // self.page_tokens

    def _cost(self, hit: Hit, limit: int) -> float:
        costs, device, host = self._costs, self.tiers.device, self.tiers.host
        away = sum(len(host.get(key, ())) for key in hit.keys)
        copied = sum(len(device.get(k) or host[k]) for k in hit.keys if self._is_copied(k, hit))
        moves = costs.moving(costs.transfers.h2d, away) + costs.moving(costs.transfers.d2d, copied)
        return moves + costs.computing(hit.length, limit)
