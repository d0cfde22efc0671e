"""Tile sizes, and how work is split to fill the chip. The GPU check can sweep these."""

from dataclasses import dataclass

from jaxinfer.pallas_kernels.matmul import Tiling

_FEW_TOKENS = 32


@dataclass(frozen=True)
class Tuning:
    multiprocessors: int = 132
    blocks_each: int = 2  # that a multiprocessor should get at least, when decoding
    decode_stages: int = 4
    prefill_tokens: int = 256
    prefill_stages: int = 4
    attention_stages: int = 3

    def matmul(self, tokens: int, tiles: int, chunks: int) -> Tiling:
        """Few tokens wait for memory, and want many small blocks. Many share decoded weights."""
        if tokens <= _FEW_TOKENS:
            splits = min(chunks, -(-self.multiprocessors * self.blocks_each // tiles))
            return Tiling(tokens + -tokens % 8, 1, 1, self.decode_stages, splits)
        size = min(self.prefill_tokens, tokens + -tokens % 64)
        blocks = tiles // 2 * -(-tokens // size)
        splits = min(chunks, max(1, self.multiprocessors // blocks))
        return Tiling(size, 2, 4, self.prefill_stages, splits)

    def expert_tile(self, tokens_each: float) -> int:
        """With room for twice the mean, as each further tile reads its expert again."""
        return next((size for size in (8, 16, 32, 64) if size >= 2 * tokens_each), 128)

    def attention_splits(self, blocks: int, pages: int) -> int:
        return min(pages, -(-self.multiprocessors * self.blocks_each // blocks))
