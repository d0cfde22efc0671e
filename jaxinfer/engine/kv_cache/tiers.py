"""Pages and states that are kept for later: on the device, then on the host, then not at all."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.costs import Costs
from jaxinfer.layers.cache import KVCacheGroup
from jaxinfer.runtime.chunks import Copy

Tokens = tuple[int, ...]


class Spot(NamedTuple):
    """One page of one kind of cache, after a given history."""

    kind: KVCacheGroup
    page: int
    history: bytes  # a digest of the pages before it, and of all else that their values depend on


class Key(NamedTuple):
    """Of the KV of these tokens in every group of that kind, or of the state after them."""

    spot: Spot
    tokens: Tokens


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


class CacheTiers:
    def __init__(self, pool: BlockPool, host_blocks: int, costs: Costs) -> None:
        self._pool, self._costs, self.host_size = pool, costs, host_blocks
        pool.reclaim = self._reclaim
        # Both from the least recently used.
        self.device: OrderedDict[Key, list[int]] = OrderedDict()
        self.host: OrderedDict[Key, list[int]] = OrderedDict()
        self._sorted: dict[Spot, list[Tokens]] = {}
        self._passed: set[Key] = set()  # those that fell out of a window
        self._spare_places: list[int] = []
        self.host_used = self.restored = 0  # blocks

    def __contains__(self, key: object) -> bool:
        return key in self.device or key in self.host

    def has_any(self, spot: Spot) -> bool:
        return spot in self._sorted

    def nearest(self, spot: Spot, tokens: Tokens) -> tuple[int, Key]:
        """The key that begins with most of these tokens, and how many that is."""
        if (key := Key(spot, tokens)) in self.device:
            return len(tokens), key
        known = self._sorted.get(spot, [])
        at = bisect_left(known, tokens)
        neighbours = ((common_length(t, tokens), t) for t in known[max(0, at - 1) : at + 1])
        count, found = max(neighbours, default=(0, ()))
        return count, Key(spot, found)

    def put(self, key: Key, blocks: list[int], *, is_spare: bool = False) -> None:
        """Keeps the blocks, unless their like are here already. Spare ones are the first to go."""
        count, other = self.nearest(*key)
        is_paged = not key.spot.kind.state_pages
        if other == key or (is_paged and count == len(key.tokens)):
            if other in self.device:
                return None if is_spare else self.renew(other)
            if other != key:
                return None
            self._drop(other)
        elif is_paged and count == len(other.tokens) > 0:
            self._drop(other)
        self._pool.keep(blocks)
        self.device[key] = blocks
        if is_spare:
            self.device.move_to_end(key, last=False)
            self._passed.add(key)
        insort(self._sorted.setdefault(key.spot, []), key.tokens)

    def fetch(self, keys: Sequence[Key]) -> list[list[int]]:
        """Their blocks, on the device and now in use."""
        away = {key: self.host.pop(key) for key in keys if key in self.host}
        for key in (key for key in keys if key not in away):
            self._pool.use(self.device[key])
        for key, places in away.items():
            blocks = []
            for place in places:
                blocks.append(self._pool.take())
                self._pool.copies.append(Copy(place, blocks[-1]))
                self._vacate([place])
            self._pool.keep(blocks)
            self.device[key] = blocks
            self.restored += len(blocks)
        for key in reversed(keys):
            self.renew(key)
        return [self.device[key] for key in keys]

    def clear(self) -> None:
        """Once no sequence is left."""
        for key in [*self.device, *self.host]:
            self._drop(key)
        self._pool.copies.clear()

    def renew(self, key: Key) -> None:
        """One on the device becomes the last to go."""
        self.device.move_to_end(key)
        self._passed.discard(key)

    def _reclaim(self) -> None:
        while all(map(self._pool.is_used, self.device[key := next(iter(self.device))])):
            self.device.move_to_end(key)
        blocks = self.device[key]
        if not self._is_worth_saving(key, len(blocks)):
            return self._drop(key)
        while self.host and self.host_used + len(blocks) > self.host_size:
            self._drop(next(iter(self.host)))
        if self.host_used + len(blocks) > self.host_size:
            return self._drop(key)
        self.host[key] = [self._occupy() for _ in blocks]
        self._pool.copies += map(Copy, blocks, self.host[key])
        self._pool.forget(self.device.pop(key))

    def _is_worth_saving(self, key: Key, blocks: int) -> bool:
        costs, (kind, page, _) = self._costs, key.spot
        there, back = (costs.moving(w, blocks) for w in (costs.transfers.d2h, costs.transfers.h2d))
        needs_all = kind.state_pages or (kind.window and key not in self._passed)
        start = 0 if needs_all else page * kind.page_tokens
        again = costs.computing(start, (page + 1) * kind.page_tokens)
        return blocks <= self.host_size and there + back < again

    def _drop(self, key: Key) -> None:
        if key in self.device:
            self._pool.forget(self.device.pop(key))
        else:
            self._vacate(self.host.pop(key))
        self._passed.discard(key)
        known = self._sorted[key.spot]
        del known[bisect_left(known, key.tokens)]
        if not known:
            del self._sorted[key.spot]

    def _occupy(self) -> int:
        self.host_used += 1
        spare = self._spare_places
        return spare.pop() if spare else self._pool.size + self.host_used - 1

    def _vacate(self, places: list[int]) -> None:
        self.host_used -= len(places)
        self._spare_places += places
