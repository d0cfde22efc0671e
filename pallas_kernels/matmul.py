"""Products with packed weights, which are decoded in registers and never written out wide.

The weights are wgmma's left operand, the one that may come from registers, so a block computes
[rows, tokens]. One warpgroup only copies, and keeps a ring of stages full for the others.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.codec import CHUNK_COLUMNS, LANE_COLUMNS, TILE_ROWS, Codec
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.hopper import COMPILER_PARAMS, copy_words, load_word, operand


@dataclass(frozen=True)
class Tiling:
    tokens: int  # of a block
    tiles: int  # of weight rows in a block, each with its own warpgroup
    steps: int  # into which a chunk of columns is cut; a stage holds x for one
    stages: int
    splits: int = 1  # of the columns, among blocks

    @property
    def weight_stages(self) -> int:
        """Enough that a free stage of x implies a free stage of weights."""
        return pl.cdiv(self.stages + self.steps - 1, self.steps)


def packed_matmul(
    x: Array, weights: Sequence[Array], owners: Array, codec: Codec, tiling: Tiling, experts: int
) -> Array:
    """float16 x [tokens, columns] times the weights' rows, end to end, as float32 [tokens, rows].

    Each of the weights stacks a matrix for every expert. `owners` names the expert of each block of
    tokens, or has -1 for a block to skip.
    """
    tokens, chunks = len(x), weights[0].shape[1]
    x = jnp.pad(x, ((0, -tokens % tiling.tokens), (0, chunks * CHUNK_COLUMNS - x.shape[1])))
    x = x.reshape(len(x), chunks, LANES, LANE_COLUMNS).swapaxes(2, 3).reshape(x.shape)
    tiles, blocks = sum(map(len, weights)) // experts, len(x) // tiling.tokens
    shape = (tiling.splits, blocks, tiles * TILE_ROWS, tiling.tokens)
    partials = plgpu.kernel(
        _Block(codec, tiling, chunks, experts).run,
        out_type=ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=[
            operand((tiling.stages, tiling.tokens, CHUNK_COLUMNS // tiling.steps), jnp.float16),
            plgpu.SMEM((tiling.weight_stages, tiling.tiles, *weights[0].shape[2:]), jnp.uint16),
            plgpu.Barrier(num_arrivals=tiling.tiles, num_barriers=tiling.weight_stages),
            plgpu.Barrier(num_barriers=tiling.stages),
            plgpu.Barrier(num_arrivals=tiling.tiles, num_barriers=tiling.stages),
        ],
        grid=(tiling.splits, tiles // tiling.tiles, blocks),
        grid_names=("split", "rows", "tokens"),
        num_threads=tiling.tiles + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
        kernel_name="packed_matmul",
    )(owners, x, *weights)
    return partials.sum(axis=0).mT.reshape(len(x), -1)[:tokens]


@dataclass(frozen=True)
class _Block:
    codec: Codec
    tiling: Tiling
    chunks: int
    experts: int

    def run(self, owners: Any, x: Any, *refs: Any) -> None:
        *weights, out, x_stages, weight_stages, weights_ready, x_ready, free = refs
        t = self.tiling
        split, warpgroup = lax.axis_index("split"), lax.axis_index("warpgroup")
        tile = lax.axis_index("rows") * t.tiles
        tokens = pl.ds(lax.axis_index("tokens") * t.tokens, t.tokens)
        first = lax.div(split * self.chunks, t.splits)
        chunks = lax.div((split + 1) * self.chunks, t.splits) - first
        owner = owners[lax.axis_index("tokens")]
        width, is_real = CHUNK_COLUMNS // t.steps, owner >= 0

        def fetch_weights(chunk: Array) -> None:
            slot = lax.rem(chunk, t.weight_stages)
            sizes = [len(source) // self.experts for source in weights]
            for source, size, end in zip(weights, sizes, itertools.accumulate(sizes), strict=True):

                @pl.when((tile >= end - size) & (tile < end))
                def _(source: Any = source, size: int = size, end: int = end) -> None:
                    for i in range(t.tiles):
                        copy_words(
                            source.at[(owner + 1) * size - end + tile + i, first + chunk],
                            weight_stages.at[slot, i],
                            weights_ready.at[slot],
                        )

        @pl.when(is_real & (warpgroup == t.tiles))
        def copy() -> None:
            if t.tiles > 1:
                plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, chunks * t.steps)
            def _(step: Array) -> None:
                slot = lax.rem(step, t.stages)
                pl.when(step >= t.stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                pl.when(lax.rem(step, t.steps) == 0)(lambda: fetch_weights(lax.div(step, t.steps)))
                columns = pl.ds((first * t.steps + step) * width, width)
                plgpu.copy_gmem_to_smem(x.at[tokens, columns], x_stages.at[slot], x_ready.at[slot])

        def accumulate(sums: Any) -> Array:
            @pl.loop(0, chunks)
            def _(chunk: Array) -> None:
                weight_slot = lax.rem(chunk, t.weight_stages)
                plgpu.barrier_wait(weights_ready.at[weight_slot])
                tiles = weight_stages.at[weight_slot, warpgroup]
                words = [load_word(tiles.at[word]) for word in range(self.codec.words)]
                for part in range(t.steps):
                    step = chunk * t.steps + part
                    slot = lax.rem(step, t.stages)
                    columns = range(part * width // LANES, (part + 1) * width // LANES)
                    decoded = jnp.concatenate(self.codec.decode(words, columns), axis=1)
                    plgpu.barrier_wait(x_ready.at[slot])
                    plgpu.wgmma(sums, decoded, x_stages.at[slot].transpose((1, 0)))
                    plgpu.wgmma_wait(0)
                    if part == t.steps - 1:
                        plgpu.commit_smem()  # orders our reads of the words before the next copy

                    @pl.when(step + t.stages < chunks * t.steps)
                    def _(slot: Array = slot) -> None:
                        plgpu.barrier_arrive(free.at[slot])

            return sums[...]

        @pl.when(is_real & (warpgroup < t.tiles))
        def multiply() -> None:
            if t.tiles > 1:
                plgpu.set_max_registers(232, action="increase")
            rows = pl.ds((tile + warpgroup) * TILE_ROWS, TILE_ROWS)
            sums = pl.run_scoped(accumulate, plgpu.ACC((TILE_ROWS, t.tokens), jnp.float32))
            out[split, lax.axis_index("tokens"), rows] = sums
