"""Attention over a paged cache, for decode and prefill alike.

A block takes one tile of up to 64 queries that share a KV head, and one split of their context.
Each page is a copy of its own, some stages ahead of its use.
Decoding fills few of a tile's 64 rows, but it waits for memory rather than for arithmetic.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import hadamard, layouts
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.codec import HeadCodec
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.hadamard import SIDE
from jaxinfer.pallas_kernels.layouts import by_strips, iota, load, operand, slices, spread

PAGE = HEIGHT = 64
HEAD_DIMS = (32, 64, 128, 256)
_LOG2_E = math.log2(math.e)
UNSEEN = -1e30  # a finite stand-in for the peak of no scores


class Split(NamedTuple):
    """The work of a block. The kernel takes these as the rows of one int32 array."""

    row: Any  # of the table of pages
    token: Any  # the first of its tile
    tokens: Any
    position: Any  # of that token
    seen: Any  # the keys that its last query sees
    page: Any  # its first
    pages: Any  # 0 for padding


class Added(NamedTuple):
    """To the scores, in powers of two, and to what a query sees."""

    # [heads, distances, PAGE + HEIGHT, PAGE], by the distance in pages from the start of a tile's
    # first page to its keys. The middle one is 0.
    bias: Any = None
    sinks: Any = None  # [head groups, HEIGHT]
    ahead: Any = None  # for each query, and HEIGHT more: how many later keys it sees


@dataclass(frozen=True)
class PagedAttention:
    gpu: Architecture
    group: int  # query heads in a tile, which has them token by token
    scale: float
    window: int | None
    codecs: tuple[HeadCodec, HeadCodec] | None  # of keys and values, unless they are bfloat16
    rotated_values: bool
    stages: int  # the most, if shared memory has room
    causal: bool
    ahead: int | None  # how many of the keys after it a query sees, if not all or none

    def __call__(
        self, queries: Array, splits: Array, table: Array, kv_cache: Array, added: Added
    ) -> tuple[Array, Array]:
        """Each split's result [splits, head groups, HEIGHT, dim], and its softmax's total in
        powers of two [splits, head groups, HEIGHT].

        The queries are [head groups, tokens * group, dim], and HEIGHT more that may be anything.
        The KV cache is [blocks, kv_heads, planes, PAGE, width].
        """
        (groups, _, dim), dtype = queries.shape, queries.dtype
        matrices = partial(operand, dtype=dtype, swizzle=self.gpu.swizzle)
        tiles = 1 + bool(self.codecs)  # of queries, and of decoded keys or values
        room = self.gpu.shared_bytes - 2 * (tiles * PAGE * dim + self.rotated_values * SIDE**2)
        depth = min(self.stages, room // (2 * math.prod(kv_cache.shape[2:])))
        assert depth, "a page of every KV type fits the smallest shared memory"
        if self.codecs:
            stages = plgpu.SMEM((depth, *kv_cache.shape[2:]), jnp.uint16)
            pages = [stages, matrices((PAGE, dim))]
        else:
            kv_cache = kv_cache.reshape(*kv_cache.shape[:2], 2 * PAGE, dim).view(dtype)
            pages = [matrices((depth, 2 * PAGE, dim))]
        blocks = (splits.shape[1], groups)
        return plgpu.kernel(
            self._run_block,
            out_type=[
                ShapeDtypeStruct((*blocks, HEIGHT, dim), dtype),
                ShapeDtypeStruct((*blocks, HEIGHT), jnp.float32),
            ],
            scratch_types=[matrices((HEIGHT, dim)), self.gpu.barriers(depth), *pages],
            grid=blocks,
            grid_names=("split", "heads"),
            compiler_params=layouts.COMPILER_PARAMS,
            kernel_name="paged_attention",
        )(queries, splits, table, kv_cache, added)

    def _run_block(self, *refs: Any) -> None:
        queries, splits, table, kv_cache, added, mixed, log_totals, q, ready, stages, *wide = refs
        split, heads = lax.axis_index("split"), lax.axis_index("heads")
        gpu, depth = self.gpu, len(stages)

        def mine() -> Split:
            """Read anew where it is rarely needed, as heads of 256 leave no register to spare."""
            return Split(*(splits[field, split] for field in range(len(splits))))

        _, token, _, position, seen, page, count = mine()
        kv_head = lax.div(heads, queries.shape[0] // kv_cache.shape[1])

        def fetch(n: Any) -> None:
            slot, source = lax.rem(n, depth), kv_cache.at[table[mine().row, page + n], kv_head]
            gpu.fetch(source, stages.at[slot], ready, slot)

        def add_page(n: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, sums = state
            slot, start = lax.rem(n, depth), (page + n) * PAGE
            gpu.await_fetch(ready, slot, depth - 1, n + depth <= count)
            keys = self._operand(stages.at[slot], 0, *wide)
            more = None
            if added.ahead is not None:
                own = added.ahead.at[pl.ds(mine().token * self.group, HEIGHT)]
                more = load(own, layouts.BY_ROW)
            products = gpu.product(q, keys, transposed=True)
            scores = self.masked(products, position - start, seen - start, more)
            if (tiles := added.bias) is not None:
                distance = page + n - lax.div(position, PAGE) + tiles.shape[1] // 2
                scores += load(tiles.at[heads, distance, pl.ds(lax.rem(position, PAGE), HEIGHT)])
            raised, total, weights, shrink = soften(scores, peak, total)
            weights = weights.astype(q.dtype)
            if self.codecs:  # or the wider scores would be kept while values are decoded
                weights, total = lax.optimization_barrier((weights, total))

            values = self._operand(stages.at[slot], 1, *wide)
            pl.when(seen - start < PAGE)(lambda: zero_from(gpu, values, seen - start))
            sums = gpu.add_product(sums * spread(shrink, sums), weights, values)
            pl.when(n + depth < count)(lambda: fetch(n + depth))
            return raised, total, sums

        def send(height: int) -> None:
            height += -height % (8 if gpu.has_tma else 32)  # each warp then takes a row of tiles
            source, target = q.at[:height], mixed.at[split, heads, :height]
            if gpu.has_tma:
                return gpu.send(source, target)
            layouts.store(target, load_to_copy(gpu, source))

        @pl.when(count > 0)
        def attend() -> None:
            pl.loop(0, jnp.minimum(count, depth))(fetch)
            # Those past the tile may hold anything, and affect only themselves.
            q[...] = load_to_copy(gpu, queries.at[heads, pl.ds(token * self.group, HEIGHT)])
            gpu.commit()
            peak, total = per_query(UNSEEN), per_query(0)
            if added.sinks is not None:  # they count in a tile's first split
                oldest = jnp.maximum(position + 1 - self.window, 0) if self.window else 0
                is_first = page * PAGE <= oldest
                sinks = load(added.sinks.at[heads], layouts.BY_ROW)
                peak = jnp.minimum(sinks, jnp.where(is_first, jnp.inf, UNSEEN))
                total += is_first.astype(jnp.float32)
            state = peak, total, layouts.zeros(q.shape)
            peak, total, sums = lax.fori_loop(0, count, add_page, state)
            total = jnp.maximum(total, 1)  # it is less only for a query that sees none of these
            log_totals[split, heads] = peak + jnp.log2(total)
            means = wide[0] if self.rotated_values else q
            means[...] = (sums * spread(1 / total, sums)).astype(q.dtype)
            if self.rotated_values:
                matrix = operand((SIDE, min(SIDE, q.shape[1])), q.dtype, gpu.swizzle)
                pl.run_scoped(partial(_rotate, gpu, means, q), matrix)
            gpu.commit()
            lax.cond(mine().tokens == 1, partial(send, self.group), partial(send, HEIGHT))
            gpu.await_sent()

    def _operand(self, stage: Any, which: int, wide: Any = None) -> Any:
        """A page's keys (0) or values (1) as an operand. Quantized ones are decoded into `wide`."""
        if not self.codecs:
            return stage.at[which * PAGE : (which + 1) * PAGE]
        codes, scales = self.codecs[which].codes, self.codecs[which].scales
        count = len(slices(wide.shape[1]))
        runs = range(len(codes) // count)
        groups = [run * len(scales) // len(codes) for run in runs]

        def decode(strip: Array, target: Any) -> None:
            """Each strip has the fields of the first, some words further on."""
            on, further = (strip * ((its.end - its.start) // count) for its in (codes, scales))
            planes = {w: layouts.Word(load(stage.at[w + on])) for w in codes.words_of(runs)}
            words = {w: _lane(stage, w + further) for w in scales.words_of(groups)}
            pairs = zip((codes.read(planes, run) for run in runs), groups, strict=True)
            target[...] = jnp.hstack([x * spread(scales.read(words, n), x) for x, n in pairs])

        by_strips(wide, decode)
        self.gpu.commit()
        return wide

    def masked(
        self, products: Array, first: Array, seen: Array, more: Array | None = None
    ) -> Array:
        """The scores, in powers of two. `first` and `seen` count from the page's start."""
        scores = products * (self.scale * _LOG2_E)
        # By strips, as the indices of a whole tile would stay in registers from page to page.
        strips = [scores[:, columns] for columns in slices(PAGE, LANES)]
        key, each = iota(strips[0], 1), self.group  # distances count in queries, so many to a token
        ahead = iota(strips[0], 0) + (first - key) * each
        left = ahead if self.causal else (seen - 1 - key) * each
        if more is not None:
            left += spread(more * each, left)

        def masked(start: int, strip: Array) -> Array:
            visible = left >= start * each
            if self.window:
                visible &= ahead < (start + self.window) * each
            if self.ahead is not None:
                visible &= ahead >= (start - self.ahead) * each
            return jnp.where(visible, strip, -jnp.inf)

        return jnp.concatenate(list(map(masked, range(0, PAGE, LANES), strips)), axis=1)


def soften(scores: Array, peak: Array, total: Array) -> tuple[Array, Array, Array, Array]:
    """A step of the online softmax: its peak and total, the weights, and how others shrink."""
    raised = jnp.maximum(peak, scores.max(axis=1))
    weights, shrink = jnp.exp2(scores - spread(raised, scores)), jnp.exp2(peak - raised)
    return raised, total * shrink + weights.sum(axis=1), weights, shrink


def load_to_copy(gpu: Architecture, tile: Any) -> Array:
    swizzle = min(gpu.swizzle, 2 * tile.shape[1])
    return load(tile, plgpu.Layout.SMEM_GMEM_COPY(tile.shape, tile.dtype, swizzle=swizzle))


def _rotate(gpu: Architecture, rows: Any, out: Any, matrix: Any) -> None:
    hadamard.write_matrix(gpu, matrix)

    def rotate(strip: Array, target: Any) -> None:
        target[...] = hadamard.rotated(gpu, rows, matrix, strip).astype(out.dtype)

    by_strips(out, rotate)


def zero_from(gpu: Architecture, values: Any, token: Array) -> None:
    """Unwritten slots have a weight of zero, but zero times NaN would be NaN."""
    is_written = iota(ShapeDtypeStruct((PAGE, LANES), jnp.int32), 0) < token

    def zero(_: Array, part: Any) -> None:
        part[...] = jnp.where(jnp.hstack([is_written] * (part.shape[1] // LANES)), part[...], 0)

    by_strips(values, zero)
    gpu.commit()


def _lane(stage: Any, word: Array) -> Array:
    """One word of each token. Mosaic has no strided load, so the others are masked and summed."""
    plane = load(stage.at[lax.div(word, LANES)]).astype(jnp.int32)
    return (
        jnp.where(iota(plane, 1) == lax.rem(word, LANES), plane, 0).sum(axis=1).astype(jnp.uint16)
    )


def per_query(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((HEIGHT,), value, jnp.float32), layouts.BY_ROW)
