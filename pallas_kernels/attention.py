"""Attention over a paged cache, for decode and prefill alike.

A block takes one tile of up to 64 queries that share a KV head, and one split of their context.
Hopper has no gathering copy, so each page is a copy of its own, some stages ahead of its use.
Decoding fills few of wgmma's 64 rows, but it waits for memory rather than for arithmetic.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.codec import HeadCodec
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.hopper import COMPILER_PARAMS, copy_words, load_word, operand

PAGE = HEIGHT = 64
HEAD_DIMS = (64, 128, 256)
_LOG2_E = math.log2(math.e)
_UNSEEN = -1e30  # a finite stand-in for the peak of no scores


@dataclass(frozen=True)
class PagedAttention:
    group: int  # query heads to a KV head
    scale: float
    window: int | None
    soft_cap: float | None
    codecs: tuple[HeadCodec, HeadCodec] | None  # of keys and values, unless they are bfloat16
    splits: int
    stages: int
    causal: bool = True

    def __call__(
        self, queries: Array, row: Array, first: Array, seen: Array, table: Array, arena: Array
    ) -> Array:
        """Gives float32 in the shape of queries [tiles, kv_heads, height, dim].

        Tile t belongs to `row[t]` of the table and reads `seen[t]` keys. Its query at height h is
        at position `(first[t] + h) // group`. The arena is [blocks, kv_heads, planes, PAGE, width].
        """
        tiles, kv_heads, height, dim = queries.shape
        dtype = jnp.float16 if self.codecs else jnp.bfloat16
        if self.codecs:
            arena = arena.reshape(-1, *arena.shape[2:])
            stages = plgpu.SMEM((self.stages, *arena.shape[1:]), jnp.uint16)
            pages = [stages, operand((PAGE, dim), dtype)]
        else:
            arena = arena.reshape(-1, 2 * PAGE, dim).view(dtype)
            pages = [operand((self.stages, 2 * PAGE, dim), dtype)]
        blocks = (tiles, kv_heads, self.splits)
        mixed, log_totals = plgpu.kernel(
            self._run_block,
            out_type=[
                ShapeDtypeStruct((*blocks, height, dim), dtype),
                ShapeDtypeStruct((*blocks, HEIGHT), jnp.float32),
            ],
            scratch_types=[
                operand((HEIGHT, dim), dtype),
                plgpu.Barrier(),
                plgpu.Barrier(num_barriers=self.stages),
                *pages,
            ],
            grid=blocks,
            grid_names=("tile", "head", "split"),
            compiler_params=COMPILER_PARAMS,
            kernel_name="paged_attention",
        )(queries.astype(dtype), jnp.stack([row, first, seen]), table, arena)
        if self.splits == 1:
            return mixed[:, :, 0].astype(jnp.float32)
        log_totals = log_totals[..., :height, None]
        shares = jnp.exp2(log_totals - log_totals.max(axis=2, keepdims=True))
        return jnp.where(shares == 0, 0, shares * mixed).sum(axis=2) / shares.sum(axis=2)

    def _run_block(self, *refs: Any) -> None:
        queries, tiles, table, arena, mixed, log_totals, q, q_ready, ready, stages, *wide = refs
        tile, head, split = map(lax.axis_index, ("tile", "head", "split"))
        row, first, seen = (tiles[i, tile] for i in range(3))
        page, count = self._pages_of(split, first, seen)
        real_rows = q.at[: queries.shape[2]]  # the others hold anything, and affect only themselves

        def fetch(n: Any) -> None:
            slot, source = (
                lax.rem(n, self.stages),
                arena.at[table[row, page + n] * queries.shape[1] + head],
            )
            copy = copy_words if self.codecs else plgpu.copy_gmem_to_smem
            copy(source, stages.at[slot], ready.at[slot])

        def add_page(n: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, sums = state
            slot, start = lax.rem(n, self.stages), (page + n) * PAGE
            plgpu.barrier_wait(ready.at[slot])
            keys = self._operand(stages.at[slot], 0, *wide)
            scores = self._scores(q, keys, first - start * self.group, seen - start)
            raised = jnp.maximum(peak, scores.max(axis=1))
            weights, shrink = jnp.exp2(scores - _across(raised, scores)), jnp.exp2(peak - raised)
            total = total * shrink + weights.sum(axis=1)

            values = self._operand(stages.at[slot], 1, *wide)
            pl.when(seen - start < PAGE)(lambda: _zero_from(values, seen - start))
            weights, shrunk = weights.astype(q.dtype), plgpu.ACC.init(sums * _across(shrink, sums))
            sums = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))(shrunk)
            pl.when(n + self.stages < count)(lambda: fetch(n + self.stages))
            return raised, total, sums

        @pl.when(count <= 0)
        def skip() -> None:
            log_totals[tile, head, split] = _per_query(-jnp.inf)

        @pl.when(count > 0)
        def attend() -> None:
            plgpu.copy_gmem_to_smem(queries.at[tile, head], real_rows, q_ready)
            pl.loop(0, jnp.minimum(count, self.stages))(fetch)
            plgpu.barrier_wait(q_ready)
            zeros = plgpu.layout_cast(jnp.zeros(q.shape, jnp.float32), plgpu.Layout.WGMMA)
            state = (_per_query(_UNSEEN), _per_query(0), zeros)
            peak, total, sums = lax.fori_loop(0, count, add_page, state)
            q[...] = (sums * _across(1 / total, sums)).astype(q.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(real_rows, mixed.at[tile, head, split])
            log_totals[tile, head, split] = peak + jnp.log2(total)
            plgpu.wait_smem_to_gmem(0)

    def _pages_of(self, split: Array, first: Array, seen: Array) -> tuple[Array, Array]:
        """A split's first page, and how many it has."""
        begin, end = jnp.int32(0), lax.div(seen + PAGE - 1, PAGE)
        if self.window:
            begin = lax.div(jnp.maximum(lax.div(first, self.group) + 1 - self.window, 0), PAGE)
        each = lax.div(jnp.maximum(end - begin, 0) + self.splits - 1, self.splits)
        return begin + split * each, jnp.minimum(each, end - begin - split * each)

    def _operand(self, stage: Any, which: int, wide: Any = None) -> Any:
        """A page's keys (0) or values (1) for wgmma. Quantized ones are decoded into `wide`."""
        if not self.codecs:
            return stage.at[which * PAGE : (which + 1) * PAGE]
        codes, scales = self.codecs[which].codes, self.codecs[which].scales
        for column in range(0, wide.shape[1], 64):  # in pieces, to spare registers
            runs = range(column // LANES, (column + 64) // LANES)
            groups = [run * len(scales) // len(codes) for run in runs]
            planes = {w: load_word(stage.at[w]) for w in codes.words_of(runs)}
            words = {w: _lane(stage, w) for w in scales.words_of(groups)}
            values = [codes.read(planes, run) for run in runs]
            wide[:, column : column + 64] = jnp.concatenate(
                [
                    x * _across(scales.read(words, n), x)
                    for x, n in zip(values, groups, strict=True)
                ],
                1,
            )
        plgpu.commit_smem()
        return wide

    def _scores(self, q: Any, keys: Any, first: Array, seen: Array) -> Array:
        """In powers of two, and masked. `first` and `seen` count from the page's start."""

        def multiply(acc: Any) -> Array:
            plgpu.wgmma(acc, q, keys.transpose((1, 0)))
            return acc[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((HEIGHT, PAGE), jnp.float32))
        if self.soft_cap:
            # tanh, from exp2: the hardware's own has only eleven good bits.
            grown = jnp.exp2(scores * (2 * _LOG2_E * self.scale / self.soft_cap))
            scores = (1 - 2 / (grown + 1)) * (self.soft_cap * _LOG2_E)
        else:
            scores = scores * (self.scale * _LOG2_E)
        ahead = _iota(scores, 1) * self.group - _iota(scores, 0)  # spares dividing by the group
        visible = ahead <= first if self.causal else _iota(scores, 1) < seen
        if self.window:
            visible &= ahead > first - self.window * self.group
        return jnp.where(visible, scores, -jnp.inf)


def _zero_from(values: Any, token: Array) -> None:
    """Unwritten slots have a weight of zero, but zero times NaN would be NaN."""
    for column in range(0, values.shape[1], 64):
        part = values.at[:, column : column + 64]
        part[...] = jnp.where(_iota(part, 0) < token, part[...], 0)
    plgpu.commit_smem()


def _lane(stage: Any, word: int) -> Array:
    """One word of each token. Mosaic has no strided load, so the others are masked and summed."""
    plane = load_word(stage.at[word // LANES]).astype(jnp.int32)
    return jnp.where(_iota(plane, 1) == word % LANES, plane, 0).sum(axis=1).astype(jnp.uint16)


def _per_query(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((HEIGHT,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def _across(column: Array, like: Any) -> Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def _iota(like: Any, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=plgpu.Layout.WGMMA)
