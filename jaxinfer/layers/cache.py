"""What layers keep between steps, and how that is laid out in arenas of equal blocks.

Layers that declare the same cache form a group, with one block table for each sequence. An arena
serves one layer of every group. Block `b` of all arenas together is the unit of allocation: it
holds one page of one group, so all groups draw on a single pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import ShapeDtypeStruct

from jaxinfer.quant.kv import PAGE_TOKENS, KVFormat
from jaxinfer.quant.tensor import total_bytes


@dataclass(frozen=True)
class PagedKV:
    """Keys and values for each token, of which attention may read just the last `window`."""

    kv_heads: int
    head_dim: int
    window: int | None = None

    def block(self, format: KVFormat) -> ShapeDtypeStruct:
        return format.block(self.kv_heads, self.head_dim)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class CacheLayout:
    format: KVFormat
    groups: tuple[PagedKV, ...]
    places: tuple[tuple[int, int], ...]  # each layer's group and arena
    is_stacked: bool = False  # the arenas are one array, of [blocks, arenas, ...]

    @staticmethod
    def of(layers: Sequence[PagedKV], format: KVFormat) -> "CacheLayout":
        """The rarest kind of layer sets the size of a group, so that little of a block is idle."""
        size = min(map(layers.count, layers))
        groups: dict[tuple[PagedKV, int], int] = {}
        places = []
        for index, kind in enumerate(layers):
            nth, arena = divmod(layers[:index].count(kind), size)
            places.append((groups.setdefault((kind, nth), len(groups)), arena))
        return CacheLayout(format, tuple(kind for kind, _ in groups), tuple(places))

    def arenas(self, blocks: int) -> list[ShapeDtypeStruct]:
        (block,) = {group.block(self.format) for group in self.groups}
        count = 1 + max(arena for _, arena in self.places)
        if self.is_stacked:
            return [ShapeDtypeStruct((blocks, count, *block.shape), block.dtype)]
        return [ShapeDtypeStruct((blocks, *block.shape), block.dtype)] * count

    @property
    def block_bytes(self) -> int:
        return total_bytes(self.arenas(1))

    def blocks_for(self, tokens: int) -> list[int]:
        """What a sequence of that length needs, for each group."""
        return [group.blocks_for(tokens) for group in self.groups]

    def tokens_in(self, blocks: int) -> int:
        return blocks // len(self.groups) * PAGE_TOKENS
