"""Tile sizes, and how work is split to fill the chip. The GPU check can sweep these."""

from dataclasses import dataclass, field, replace

from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.matmul import Chunk, Tiling
from jaxinfer.platform.device import Device

FEW_TOKENS = 32  # up to here a step waits for memory, and not for arithmetic

_BLOCK_OVERHEAD = 64  # what a block's weights cost it, in tokens


@dataclass(frozen=True)
class Tuning:
    multiprocessors: int = 132
    gpu: Architecture = field(default_factory=Architecture)
    blocks_each: int = 2  # of attention, that a multiprocessor should get at least
    decode_turns: int = 3
    decode_stages: int = 4  # for each warpgroup
    block_columns: int = 6144  # splitting fewer among blocks would not repay the launch that sums
    prefill_tokens: int = 256
    prefill_stages: int = 6
    attention_stages: int = 3
    split_pages: int = 2  # the fewest that a context is split into

    @staticmethod
    def of(device: Device) -> "Tuning":
        return Tuning(device.multiprocessors, Architecture(device.capability))

    def matmul(self, tokens: int, tiles: int, columns: int, chunk: Chunk) -> Tiling:
        """For few tokens, a block takes one tile of rows. For many, two share their inputs."""
        if tokens <= FEW_TOKENS:
            turns = range(self.decode_turns if tiles < self.multiprocessors else 1, 0, -1)
            size, depths = tokens + -tokens % 8, range(self.decode_stages, 1, -1)
            wanted = [Tiling(size, 1, n, 1, n * depth) for n in turns for depth in depths]
            wanted.append(Tiling(size, 1, 1, 2, 2))  # for floats, in little shared memory
        else:
            size, steps = (
                self._block_tokens(tokens, tiles, chunk),
                chunk.input_bytes * chunk.columns // 128,
            )
            depths = range(self.prefill_stages, 1, -1)
            wanted = [Tiling(size, n, 1, steps, depth) for n in (2, 1) for depth in depths]
            wanted.append(Tiling(32, 1, 1, steps, 4))
        tiling = next(its for its in wanted if its.shared_bytes(chunk) <= self.gpu.shared_bytes)
        blocks = tiles // tiling.tiles * -(-tokens // tiling.tokens)
        splits = min(-(-columns // self.block_columns), max(1, self.multiprocessors // blocks))
        return replace(tiling, splits=splits)

    def _block_tokens(self, tokens: int, tiles: int, chunk: Chunk) -> int:
        """The size whose waves of blocks end soonest, among those that add little padding."""

        def time(size: int) -> int:
            waves = -(-(tiles // 2) * -(-tokens // size) // self.multiprocessors)
            return waves * (size + _BLOCK_OVERHEAD)

        fitting = 256 if self.gpu.has_wgmma else 128  # in registers
        most = min(self.prefill_tokens, fitting // 2 if chunk.is_scaled else fitting)  # two sums
        sizes = (size for size in range(most, 0, -32) if -tokens % size < max(32, tokens // 32))
        return min(sizes, key=time)

    def expert_tile(self, tokens_each: float) -> int:
        """With room for twice the mean, as each further tile reads its expert again."""
        return next((size for size in (8, 16, 32, 64) if size >= 2 * tokens_each), 128)

    def attention_splits(self, head_groups: int) -> int:
        """Into which all of a step's contexts together are cut, so that they fill the chip."""
        return -(-self.multiprocessors * self.blocks_each // head_groups)
