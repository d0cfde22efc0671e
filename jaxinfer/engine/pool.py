"""Which blocks of the cache are free."""

from collections.abc import Callable

BlockTables = list[list[int]]  # of one sequence: for each cache group, the block of each page


class PagePool:
    def __init__(self, blocks: int, blocks_for: Callable[[int], list[int]]) -> None:
        """`blocks_for(tokens)` says how many blocks each group needs at that length."""
        self.size = blocks
        self._blocks_for = blocks_for
        # A stack, so that the same few blocks are reused and the others never need real memory.
        self._free = list(reversed(range(blocks)))

    @property
    def free(self) -> int:
        return len(self._free)

    def empty_tables(self) -> BlockTables:
        return [[] for _ in self._blocks_for(0)]

    def can_grow(self, tables: BlockTables, tokens: int) -> bool:
        return sum(self._blocks_for(tokens)) - sum(map(len, tables)) <= self.free

    def grow(self, tables: BlockTables, tokens: int) -> None:
        for table, needed in zip(tables, self._blocks_for(tokens), strict=True):
            table.extend(self._free.pop() for _ in range(needed - len(table)))

    def release(self, tables: BlockTables) -> None:
        for table in tables:
            self._free.extend(reversed(table))
            table.clear()
