"""Which blocks of the cache are free, which sequences use, and which are only kept for later."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from jaxinfer.layers.cache import KVCacheGroup
from jaxinfer.runtime.chunks import GONE, Copy

BlockTables = list[list[int]]  # of one sequence: for each cache group, the block of each page


class BlockPool:
    def __init__(self, blocks: int, groups: Sequence[KVCacheGroup]) -> None:
        self.size, self.groups = blocks, groups
        self.copies: list[Copy] = []  # to make in this order, before the next step
        self.reclaim: Callable[[], None] = lambda: None  # lets go of some kept blocks
        # A stack, so that the same few blocks are reused and the others never need real memory.
        self._free = list(reversed(range(blocks)))
        self._users: Counter[int] = Counter()
        self._keepers: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """Free, or to be had by forgetting what is kept."""
        return self.size - len(self._users)

    def is_used(self, block: int) -> bool:
        return block in self._users

    def empty_tables(self) -> BlockTables:
        return [[] for _ in self.groups]

    def prepare(self, tables: BlockTables, start: int, end: int) -> bool:
        """Gives the tables blocks of their own for those tokens, or else none if too few remain."""
        if not (lacking := self._lacking(tables, start, end)):
            return True
        needed = sum(page >= len(table) or self._users[table[page]] > 1 for table, page in lacking)
        if needed > self.available:
            return False
        for table, page in lacking:
            if page >= len(table):
                table.append(self.take())
            elif self._is_shared(shared := table[page]):  # still, as taking may have freed it
                self.release([shared])  # first, so that a full pool can give the same one back
                table[page] = self.take()
                if table[page] != shared:
                    self.copies.append(Copy(shared, table[page]))
        return True

    def take(self) -> int:
        while not self._free:
            self.reclaim()
        self._users[block := self._free.pop()] = 1
        return block

    def use(self, blocks: Iterable[int]) -> None:
        self._users.update(block for block in blocks if block != GONE)

    def keep(self, blocks: Iterable[int]) -> None:
        self._keepers.update(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        self._let_go(self._users, blocks)

    def forget(self, blocks: Sequence[int]) -> None:
        self._let_go(self._keepers, blocks)

    def _let_go(self, holders: Counter[int], blocks: Sequence[int]) -> None:
        for block in (block for block in reversed(blocks) if block != GONE):
            holders[block] -= 1
            if not holders[block]:
                del holders[block]
                if block not in self._users and block not in self._keepers:
                    self._free.append(block)

    def _is_shared(self, block: int) -> bool:
        return self._users[block] > 1 or block in self._keepers

    def _lacking(self, tables: BlockTables, start: int, end: int) -> list[tuple[list[int], int]]:
        """The pages that those tokens write, and for which a table has no block to itself."""
        lacking = []
        for index, (_, state_pages, size) in enumerate(self.groups):
            table = tables[index]
            for page in (
                range(state_pages) if state_pages else range(start // size, -(-end // size))
            ):
                if page >= len(table) or self._is_shared(table[page]):
                    lacking.append((table, page))
        return lacking
