"""The disk tier: a copy of the pages and states that the prefix cache keeps, for later processes.

No sequence runs on what is on disk. That is first checked and put among the device's kept blocks,
a few in each round of the loop, and the sequence then starts from whatever has arrived.

A file holds one key's blocks: its count of tokens, the tokens, and then the blocks' bytes. It is
named for its spot and its tokens, so that a page is found without an index.
"""

import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from jaxinfer.config.schema import ContextCache
from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.tiers import CacheTiers, Key, Spot, Tokens, common_length
from jaxinfer.platform.buffers import as_bytes
from jaxinfer.platform.file_store import FileStore, lasting_secret
from jaxinfer.platform.storage import contexts_folder, digest

_ROUND_BYTES = 32 * 2**20  # that are read between two steps, and that may wait to be written
_MOST_SIBLINGS = 32  # are compared where many prompts part. Passing one over costs under a page
_PAGE_NS = 1000  # by which each page is older than the one before it, so that ends go first


def disk_folder(settings: ContextCache) -> Path | None:
    return contexts_folder(settings.disk_path) if settings.disk_capacity else None


def media_secret(settings: ContextCache) -> bytes:
    """For the keys of pictures and sounds, which a later process must arrive at too."""
    return lasting_secret(folder) if (folder := disk_folder(settings)) else b""


class DiskTier:
    def __init__(self, store: FileStore, identity: str, block_bytes: int) -> None:
        """The identity is all besides the weights and a sequence that decides a block's bytes."""
        self._store, self._identity, self._block_bytes = store, identity, block_bytes
        self.weights = ""  # their digest
        self.wanted = deque[Key]()  # on the device
        self.restored = 0  # blocks
        self._unsaved = OrderedDict[Key, int]()  # and when each was used
        self._writing: dict[str, int] = {}  # bytes by name, which the store's thread takes out

    @property
    def has_work(self) -> bool:
        return bool(self.wanted or (self._unsaved and self._has_room))

    def __contains__(self, key: Key) -> bool:
        return self._store.has(self._name(key))

    def has_any(self, spot: Spot) -> bool:
        return bool(self._store.family(self._family(spot)))

    def nearest(self, spot: Spot, tokens: Tokens) -> tuple[int, Key]:
        """As in `CacheTiers`."""
        if (key := Key(spot, tokens)) in self:
            return len(tokens), key
        siblings = self._siblings(self._family(spot), spot.kind.page_tokens).values()
        count, found = max(((common_length(t, tokens), t) for t in siblings), default=(0, ()))
        return count, Key(spot, found)

    def note(self, keys: Iterable[Key], most: int) -> None:
        """Those of one context, from its start. They are saved if they last until their turn."""
        now = time.time_ns()
        for key in keys:
            page = key.spot.page + bool(key.spot.kind.state_pages)
            self._unsaved[key] = now - page * _PAGE_NS
        while len(self._unsaved) > most:
            self._unsaved.popitem(last=False)

    def restore(
        self, tiers: CacheTiers, pool: BlockPool, write: Callable[[int, memoryview], None]
    ) -> None:
        """It goes on past a damaged file, to find the others that need writing again."""
        size, room = self._block_bytes, _ROUND_BYTES
        while self.wanted and room > 0:
            key = self.wanted.popleft()
            if (data := self._store.read(self._name(key))) is None:
                continue
            data = data[len(_header(key.tokens)) :]
            room -= len(data)
            if len(starts := range(0, len(data), size)) > pool.available:
                return self.wanted.clear()
            blocks = [pool.take() for _ in starts]
            for block, start in zip(blocks, starts, strict=True):
                write(block, data[start : start + size])
            tiers.put(key, blocks)
            pool.release(blocks)
            self.restored += len(blocks)

    def save(
        self, tiers: CacheTiers, read: Callable[[int], list[Any]], wake: Callable[[], None]
    ) -> None:
        """As many as may wait to be written. `wake` is called when there is room for more."""
        while self._unsaved and self._has_room:
            key, used = self._unsaved.popitem(last=False)
            if stored := _covering(key, self):
                self._store.touch(self._name(stored), used)
            elif (kept := _covering(key, tiers)) and kept in tiers.device:
                name, blocks = self._name(kept), tiers.device[kept]
                if name not in self._writing:
                    arrays = [its for block in blocks for its in read(block)]
                    self._writing[name] = len(blocks) * self._block_bytes
                    self._store.later(partial(self._write, name, kept, arrays, used, wake))

    def flush(self, save: Callable[[], None]) -> None:
        """Once no sequence is left."""
        self.wanted.clear()
        while self._unsaved or self._writing:
            save()
            self._store.wait()

    @property
    def _has_room(self) -> bool:
        return sum(self._writing.copy().values()) < _ROUND_BYTES

    def _write(
        self, name: str, key: Key, arrays: list[Any], used: int, wake: Callable[[], None]
    ) -> None:
        """On the store's thread. A page takes the place of its own shorter forms."""
        try:
            pieces, kind = [_header(key.tokens), *map(as_bytes, arrays)], key.spot.kind
            if self._store.write(name, pieces, used) and not kind.state_pages:
                siblings = self._siblings(name.partition("-")[0], kind.page_tokens)
                for other, tokens in siblings.items():
                    if tokens == key.tokens[:-1][: len(tokens)]:
                        self._store.remove(other)
        finally:
            del self._writing[name]
            if self._unsaved:
                wake()

    def _siblings(self, family: str, page_tokens: int) -> dict[str, Tokens]:
        """By name. The name shows whether a file's tokens are intact."""
        size, found = len(_header((0,) * page_tokens)), {}
        for name in self._store.family(family)[:_MOST_SIBLINGS]:
            numbers = array("q", self._store.peek(name, size).ljust(size, b"\0"))
            if name.endswith(digest(tokens := tuple(numbers[1 : 1 + numbers[0]]))):
                found[name] = tokens
        return found

    def _family(self, spot: Spot) -> str:
        return digest(self._identity, self.weights, spot)

    def _name(self, key: Key) -> str:
        return f"{self._family(key.spot)}-{digest(tuple(map(int, key.tokens)))}"


def _header(tokens: Tokens) -> bytes:
    return array("q", [len(tokens), *tokens]).tobytes()


def _covering(key: Key, tier: CacheTiers | DiskTier) -> Key | None:
    """The key there that has all that this one does. KV can be cut back, and a state cannot."""
    count, other = tier.nearest(*key)
    is_cut = count == len(key.tokens) and not key.spot.kind.state_pages
    return other if is_cut or other == key else None
