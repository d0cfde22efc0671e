"""The layout and the size of one rank's KV cache."""

from dataclasses import dataclass

from jax import ShapeDtypeStruct

from jaxinfer.layers.cache import CacheLayout

LEAST_CONTEXT = 8192  # a default one beyond this takes only the memory that is left


@dataclass(frozen=True, kw_only=True)
class KVCachePlan:
    layout: CacheLayout
    blocks: int
    room: int  # the most bytes that the pool could have
    spare_blocks: int = 0  # with several adp groups, one to copy while another adp group copies

    @property
    def arrays(self) -> list[ShapeDtypeStruct]:
        return self.layout.kv_caches(self.blocks + self.spare_blocks)

    @property
    def draft_caches(self) -> slice:
        count = len(self.layout.draft.kv_caches(1)) if self.layout.draft else 0
        return slice(len(self.arrays) - count, None)

    @property
    def bytes(self) -> int:
        return self.blocks * self.layout.block_bytes

    @property
    def tokens(self) -> int:
        return self.layout.tokens_in(self.blocks)

    @property
    def fitting_tokens(self) -> int:
        return self.layout.tokens_in(self.room // self.layout.block_bytes)
