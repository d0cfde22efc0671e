"""Products with packed weights, which are decoded in registers and never written out wide.

The weights are the left operand, which alone wgmma takes from registers. So a warpgroup computes
[rows, tokens], and turns that over on its way out. A further warpgroup only copies, and keeps a
ring of stages full for the others.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import layouts
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.codec import CHUNK_COLUMNS, TILE_ROWS, Codec
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.layouts import BY_COLUMN, BY_ROW, load, operand, spread

# "codes" [tiles, chunks, ...], "factors" [tiles, TILE_ROWS] for whole rows, and perhaps "scales"
# [tiles, chunks, TILE_ROWS]. The tiles are those of every expert in turn.
Weights = Mapping[str, Any]

_REGISTERS = 504  # that a thread of each of a block's three warpgroups have together


class Inputs(NamedTuple):
    """Padded to whole blocks of tokens and whole chunks of columns."""

    values: Any  # [tokens, columns], in float16 or, for weights that are too, in E4M3
    scales: Any  # [tokens] for E4M3, and otherwise None


class Tiles(NamedTuple):
    """The inputs' rows are tiles of equal height, of which only the start may be real."""

    sizes: Any  # [tiles] of that start
    tokens: Any = None  # [tiles * height] that each row is made from, if not its own
    experts: Any = None  # [tiles]

    def find(self, row: Array, rows: int) -> tuple[Array, Array]:
        """In a kernel, the tile of one of so many rows, and whether the row is real."""
        height = rows // len(self.sizes)
        tile = lax.div(row, height)
        return tile, lax.rem(row, height) < self.sizes[tile]


class Chunk(NamedTuple):
    """The columns of a tile that are copied at once, and what they are multiplied with."""

    columns: int
    bytes: int
    is_scaled: bool
    input_bytes: int  # of a number, as is the next
    result_bytes: int

    @staticmethod
    def of(weights: Weights, inputs: Any, results: Any) -> "Chunk":
        _, _, *shape = weights["codes"].shape
        columns = CHUNK_COLUMNS if len(shape) > 2 else shape[1]
        size = math.prod(shape) * weights["codes"].dtype.itemsize
        return Chunk(columns, size, "scales" in weights, inputs.itemsize, results.itemsize)


@dataclass(frozen=True)
class Tiling:
    tokens: int  # of a block
    tiles: int  # of weight rows in a block, each with its own warpgroup
    turns: int  # warpgroups that take a single tile's chunks in turn
    steps: int  # into which a chunk of columns is cut; a stage holds the inputs of one
    stages: int  # a multiple of `turns`, so that each stage keeps its warpgroup
    splits: int = 1  # of the columns, among blocks

    @property
    def workers(self) -> int:
        return self.tiles * self.turns

    @property
    def weight_stages(self) -> int:
        """Enough that a free stage of inputs implies a free stage of weights."""
        return pl.cdiv(self.stages + self.steps - 1, self.steps)

    @property
    def piece(self) -> int:
        """Tokens whose results leave together."""
        return math.gcd(self.tokens, 32)

    def shared_bytes(self, chunk: Chunk) -> int:
        inputs = self.stages * self.tokens * chunk.columns // self.steps * chunk.input_bytes
        results = (
            2 * self.tiles * self.piece * chunk.result_bytes + (self.turns - 1) * self.tokens * 4
        )
        return inputs + self.weight_stages * self.tiles * chunk.bytes + TILE_ROWS * results


@dataclass(frozen=True)
class Matmul:
    gpu: Architecture
    codec: Codec | None  # without one, the codes are E4M3 bytes
    tiling: Tiling
    experts: int
    gain: float
    dtype: Any

    def __call__(self, x: Inputs, weights: Sequence[Weights], given: Tiles, tokens: int) -> Array:
        """[splits, tokens, rows], with the rows of all the weights end to end."""
        t, codes = self.tiling, weights[0]["codes"]
        tiles = sum(len(its["codes"]) for its in weights) // self.experts
        width = x.values.shape[1] // codes.shape[1] // t.steps
        # `cp.async` needs a swizzled tile for each warp.
        is_small = not self.gpu.has_tma and t.tokens * width * x.values.dtype.itemsize % 4096
        scratch = _Scratch(
            operand((t.stages, t.tokens, width), x.values.dtype, 64 if is_small else 128),
            (plgpu.SMEM if self.codec else operand)(
                (t.weight_stages, t.tiles, *codes.shape[2:]), codes.dtype
            ),
            (operand if self.gpu.has_tma else plgpu.SMEM)(
                (t.tiles, 2, t.piece, TILE_ROWS), self.dtype
            ),
            plgpu.SMEM((t.turns - 1, TILE_ROWS, t.tokens), jnp.float32) if t.turns > 1 else None,
            plgpu.Barrier(num_barriers=t.stages),
            self.gpu.barriers(t.weight_stages, copies=t.tiles),
            plgpu.Barrier(num_arrivals=t.tiles, num_barriers=t.stages),
            plgpu.Barrier(num_arrivals=t.turns - 1) if t.turns > 1 else None,
        )
        shape = t.splits, layouts.tiled_rows(tokens), tiles * TILE_ROWS
        results = plgpu.kernel(
            lambda *refs: _Block(self, *refs).run(),
            out_type=ShapeDtypeStruct(shape, self.dtype),
            scratch_types=[scratch],
            grid=(t.splits, tiles // t.tiles, len(x.values) // t.tokens),
            grid_names=("split", "rows", "tokens"),
            num_threads=t.workers + 1,
            thread_name="warpgroup",
            compiler_params=layouts.COMPILER_PARAMS,
            kernel_name="packed_matmul",
        )(x, list(weights), given._replace(tokens=None))
        return results[:, :tokens]


class _Scratch(NamedTuple):
    inputs: Any
    weights: Any
    results: Any
    handed: Any  # the sums of each turn but the first
    inputs_ready: Any
    weights_ready: Any
    free: Any
    all_handed: Any


class _Block:
    def __init__(
        self, how: Matmul, x: Inputs, weights: list[Weights], given: Tiles, out: Any, held: _Scratch
    ) -> None:
        self.how, self.x, self.weights, self.out, self.held = how, x, weights, out, held
        self.t, self.gpu = (t := how.tiling), how.gpu
        self.split, self.warpgroup = lax.axis_index("split"), lax.axis_index("warpgroup")
        self.tile = lax.axis_index("rows") * t.tiles
        self.token = lax.axis_index("tokens") * t.tokens
        own, self.is_real = given.find(self.token, len(x.values))
        self.expert = 0 if given.experts is None else given.experts[own]
        chunks = weights[0]["codes"].shape[1]
        self.first = lax.div(self.split * chunks, t.splits)
        self.chunks = lax.div((self.split + 1) * chunks, t.splits) - self.first

    def run(self) -> None:
        is_real, workers = self.is_real, self.t.workers
        pl.when(is_real & (self.warpgroup == workers))(self._copy)
        pl.when(is_real & (self.warpgroup < workers))(self._multiply)

    def _on_weights(self, work: Callable[[Weights, Array], Any]) -> Any:
        """`work(weights, tile)`, for the weights that have this block's first tile."""
        sizes = [len(its["codes"]) // self.how.experts for its in self.weights]
        ends = list(itertools.accumulate(sizes))
        branches = [
            partial(work, its, (self.expert + 1) * size - end + self.tile)
            for its, size, end in zip(self.weights, sizes, ends, strict=True)
        ]
        return lax.switch(sum(jnp.int32(self.tile >= end) for end in ends), branches)

    def _copy(self) -> None:
        t, gpu, held, width = self.t, self.gpu, self.held, self.held.inputs.shape[2]
        steps, lag = self.chunks * t.steps, t.stages // 2
        if t.tiles > 1 and gpu.moves_registers:
            plgpu.set_max_registers(gpu.copier_registers, action="decrease")

        def fetch(chunk: Array, weights: Weights, tile: Array) -> None:
            slot = lax.rem(chunk, t.weight_stages)
            for i in range(t.tiles):
                source = weights["codes"].at[tile + i, self.first + chunk]
                gpu.fetch(source, held.weights.at[slot, i], held.weights_ready, slot)

        def announce(step: Array) -> None:
            plgpu.barrier_arrive(held.inputs_ready.at[lax.rem(step, t.stages)])

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            slot, chunk = lax.rem(step, t.stages), lax.div(step, t.steps)
            pl.when(step >= t.stages)(lambda: plgpu.barrier_wait(held.free.at[slot]))
            pl.when(step == chunk * t.steps)(lambda: self._on_weights(partial(fetch, chunk)))
            columns = pl.ds((self.first * t.steps + step) * width, width)
            source = self.x.values.at[pl.ds(self.token, t.tokens), columns]
            gpu.fetch(source, held.inputs.at[slot], held.inputs_ready, slot)
            if not gpu.has_tma:  # `cp.async` tells no barrier, so this does, some steps behind
                gpu.await_all_but(lag + lag // t.steps * t.tiles)
                pl.when(step >= lag)(lambda: announce(step - lag))

        if not gpu.has_tma:
            gpu.await_all_but(0)
            pl.loop(jnp.maximum(steps - lag, 0), steps)(announce)

    def _multiply(self) -> None:
        t, held, shape = self.t, self.held, (TILE_ROWS, self.t.tokens)
        own, turn = (self.warpgroup, 0) if t.turns == 1 else (0, self.warpgroup)
        if t.tiles > 1 and self.gpu.moves_registers:
            plgpu.set_max_registers(
                (_REGISTERS - self.gpu.copier_registers) // 2, action="increase"
            )

        def by_row(name: str, *chunk: Array) -> Array:
            return self._on_weights(lambda its, at: load(its[name].at[at + own, *chunk], BY_ROW))

        def products(first: Any, count: Any) -> Array:
            """Of so many of its chunks. Those of wgmma stay in an accumulator throughout."""

            def add(sums: Any, n: Any) -> Any:
                return self._add_chunk(sums, own, turn + (first + n) * t.turns)

            def accumulate(sums: Any) -> Array:
                @pl.loop(0, count)
                def _(n: Array) -> None:
                    add(sums, n)

                return sums[...]

            if self.gpu.has_wgmma:
                return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))
            return lax.fori_loop(0, count, lambda n, sums: add(sums, n), layouts.zeros(shape))

        def add_scaled(n: Array, sums: Array) -> Array:
            scales = by_row("scales", self.first + turn + n * t.turns)
            return sums + products(n, 1) * spread(scales, sums)

        factors, count = by_row("factors"), lax.div(self.chunks - turn + t.turns - 1, t.turns)
        if "scales" in self.weights[0]:
            sums = lax.fori_loop(0, count, add_scaled, layouts.zeros(shape))
        else:
            sums = products(0, count)
        if t.turns == 1:
            return self._write(sums, factors, own)

        @pl.when(turn > 0)
        def hand_over() -> None:
            layouts.store(held.handed.at[turn - 1], sums)
            plgpu.barrier_arrive(held.all_handed)

        @pl.when(turn == 0)
        def gather() -> None:
            plgpu.barrier_wait(held.all_handed)
            others = (load(held.handed.at[n]) for n in range(t.turns - 1))
            self._write(sum(others, sums), factors, own)

    def _add_chunk(self, sums: Any, own: Any, chunk: Array) -> Any:
        t, gpu, held = self.t, self.gpu, self.held
        weight_slot = lax.rem(chunk, t.weight_stages)
        for part in range(t.steps):
            step = chunk * t.steps + part
            slot = lax.rem(step, t.stages)
            arrived = partial(plgpu.barrier_wait, held.inputs_ready.at[slot])
            if not gpu.has_tma:  # a chunk's weights come with its first inputs
                arrived()
            elif not part:
                plgpu.barrier_wait(held.weights_ready.at[weight_slot])
            left = self._left(held.weights.at[weight_slot, own], part)
            if gpu.has_tma:
                arrived()
            if gpu.has_wgmma:
                plgpu.wgmma(sums, left, held.inputs.at[slot].transpose((1, 0)))
                plgpu.wgmma_wait(0)  # until then it reads both the stage and the registers
                if part == t.steps - 1:
                    gpu.commit()  # orders our reads of the weights before the next copy
            else:
                sums = gpu.add_product(sums, left, held.inputs.at[slot], transposed=True)
            is_reused = step + t.stages < self.chunks * t.steps
            pl.when(is_reused)(partial(plgpu.barrier_arrive, held.free.at[slot]))
        return sums

    def _left(self, stage: Any, part: int) -> Any:
        """A step's weights, in the type of its inputs."""
        width, dtype = self.held.inputs.shape[2], self.held.inputs.dtype
        if codec := self.how.codec:
            columns = range(part * width // LANES, (part + 1) * width // LANES)
            words = {w: layouts.Word(load(stage.at[w])) for w in codec.words_of(columns)}
            return jnp.concatenate(codec.decode(words, columns), axis=1)
        if stage.dtype == dtype:
            return stage
        return self.gpu.widen(load(stage)[:, part * width : (part + 1) * width])

    def _write(self, sums: Array, factors: Array, own: Any) -> None:
        """In pieces, each of which leaves while the next is turned over."""
        rows, size = pl.ds((self.tile + own) * TILE_ROWS, TILE_ROWS), self.t.piece
        factors *= self.how.gain
        for n, start in enumerate(range(0, self.t.tokens, size)):
            tokens, stage = pl.ds(self.token + start, size), self.held.results.at[own, n % 2]
            piece = sums[:, start : start + size]
            piece *= spread(factors, piece)
            if self.x.scales is not None:
                piece *= spread(load(self.x.scales.at[tokens], BY_COLUMN), piece, 1)
            if n > 1:
                self.gpu.await_sent(1)
            turned = plgpu.layout_cast(piece.astype(stage.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            layouts.store(stage.transpose((1, 0)), turned)
            self.gpu.commit()
            left = self.out.shape[1] - self.token - start
            self.gpu.send(stage, self.out.at[self.split, tokens, rows], left)
        self.gpu.await_sent()
