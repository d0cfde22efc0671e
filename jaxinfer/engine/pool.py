"""Which blocks of the cache are free, and which are shared."""

from collections import Counter
from collections.abc import Callable

BlockTables = list[list[int]]  # of one sequence: for each cache group, the block of each page


class PagePool:
    def __init__(self, blocks: int, blocks_for: Callable[[int], list[int]]) -> None:
        """`blocks_for(tokens)` says how many blocks each group needs at that length."""
        self.size = blocks
        self._blocks_for = blocks_for
        # A stack, so that the same few blocks are reused and the others never need real memory.
        self._free = list(reversed(range(blocks)))
        self._holders: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return len(self._free)

    def empty_tables(self) -> BlockTables:
        return [[] for _ in self._blocks_for(0)]

    def can_write(self, tables: BlockTables, start: int, end: int) -> bool:
        added = sum(self._blocks_for(end)) - sum(map(len, tables))
        return added + len(self._shared_at(tables, start)) <= self.free

    def prepare(self, tables: BlockTables, start: int, end: int) -> list[tuple[int, int]]:
        """Gives the tables blocks of their own for those tokens. Says what to copy, and where."""
        copies = []
        for table in self._shared_at(tables, start):
            self._holders[table[-1]] -= 1
            copies.append((table[-1], self._take()))
            table[-1] = copies[-1][1]
        for table, needed in zip(tables, self._blocks_for(end), strict=True):
            table.extend(self._take() for _ in range(needed - len(table)))
        return copies

    def share(self, tables: BlockTables) -> BlockTables:
        self._holders.update(block for table in tables for block in table)
        return [list(table) for table in tables]

    def release(self, tables: BlockTables) -> None:
        for table in tables:
            while table:
                self._holders[block := table.pop()] -= 1
                if not self._holders[block]:
                    self._free.append(block)

    def _shared_at(self, tables: BlockTables, position: int) -> BlockTables:
        """The tables in which that position falls in a last block that others hold too."""
        return [
            table
            for table, needed in zip(tables, self._blocks_for(position + 1), strict=True)
            if len(table) == needed and self._holders[table[-1]] > 1
        ]

    def _take(self) -> int:
        self._holders[block := self._free.pop()] = 1
        return block
