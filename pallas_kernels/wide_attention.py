"""Attention over pages too wide for shared memory: heads of 512, and latent attention.

A page passes through in strips of columns: first those that the queries meet, and then those that
are summed. A block has registers for only some of the latter, so several share a split, and each
works out its scores.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import layouts
from jaxinfer.pallas_kernels.attention import (
    HEIGHT,
    PAGE,
    UNSEEN,
    Added,
    PagedAttention,
    Split,
    load_to_copy,
    per_query,
    soften,
    zero_from,
)
from jaxinfer.pallas_kernels.layouts import operand, slices, spread

_SUMMED = 256  # columns, by one block
_STRIP_BYTES = 32 * 2**10  # on their way, if shared memory has room


def takes(dim: int, latent: int) -> bool:
    """A cache with heads of `dim`."""
    return not (dim % 32 or latent % 64) and dim <= 288 if latent else dim == 512


@dataclass(frozen=True)
class WideAttention(PagedAttention):
    """For bfloat16 pages. The results are `latent` wide, unless that is 0."""

    latent: int

    def __call__(
        self, queries: Array, splits: Array, table: Array, kv_cache: Array, added: Added
    ) -> tuple[Array, Array]:
        assert all(its is None for its in added), "no model with such heads has those"
        (groups, _, width), dtype, dim = queries.shape, queries.dtype, kv_cache.shape[-1]
        strip, summed = math.gcd(dim, 64), self.latent or dim
        room = min(_STRIP_BYTES, self.gpu.shared_bytes - 2 * HEIGHT * width)
        depth = min(room // (2 * PAGE * strip), width // strip)
        blocks = splits.shape[1], groups, summed // math.gcd(summed, _SUMMED)
        mixed, log_totals = plgpu.kernel(
            self._run_block,
            out_type=[
                ShapeDtypeStruct((*blocks[:2], HEIGHT, summed), dtype),
                ShapeDtypeStruct((*blocks, HEIGHT), jnp.float32),
            ],
            scratch_types=[
                operand((width // strip, HEIGHT, strip), dtype),
                self.gpu.barriers(depth),
                operand((depth, PAGE, strip), dtype),
            ],
            grid=blocks,
            grid_names=("split", "heads", "part"),
            compiler_params=layouts.COMPILER_PARAMS,
            kernel_name="wide_attention",
        )(queries, splits, table, kv_cache.view(dtype))
        return mixed, log_totals[:, :, 0]

    def _run_block(self, *refs: Any) -> None:
        queries, splits, table, kv_cache, mixed, log_totals, q, ready, stages = refs
        split, heads, part = map(lax.axis_index, ("split", "heads", "part"))
        gpu, (depth, _, strip), scored = self.gpu, stages.shape, len(q)
        summed = mixed.shape[3] // log_totals.shape[2] // strip
        each, in_plane = scored + summed, kv_cache.shape[-1] // strip
        row, token, _, position, seen, page, count = Split(
            *(splits[field, split] for field in range(len(splits)))
        )
        kv_head = lax.div(heads, queries.shape[0] // kv_cache.shape[1])
        first_summed = part * summed + (0 if self.latent else in_plane)

        def fetch(n: Any) -> None:
            """The block's strips are numbered in the order of their use."""
            own, slot = lax.rem(n, each), lax.rem(n, depth)
            own = jnp.where(own < scored, own, own - scored + first_summed)
            plane = kv_cache.at[
                table[row, page + lax.div(n, each)], kv_head, lax.div(own, in_plane)
            ]
            columns = pl.ds(lax.rem(own, in_plane) * strip, strip)
            gpu.fetch(plane.at[:, columns], stages.at[slot], ready, slot)

        def arrived(n: Array) -> Any:
            gpu.await_fetch(ready, lax.rem(n, depth), depth - 1, n + depth <= count * each)
            return stages.at[lax.rem(n, depth)]

        def used(n: Array) -> None:
            pl.when(n + depth < count * each)(lambda: fetch(n + depth))

        def add_page(n: Array, state: Any) -> Any:
            def add_scores(i: Array, scores: Array) -> Array:
                scores = gpu.add_product(scores, q.at[i], arrived(n * each + i), transposed=True)
                used(n * each + i)
                return scores

            def add_values(i: Array, sums: Array) -> Array:
                values = arrived(i)
                pl.when(seen - start < PAGE)(lambda: zero_from(gpu, values, seen - start))
                sums = gpu.add_product(sums * spread(shrink, sums), weights, values)
                used(i)
                return sums

            (peak, total, strips), start = state, (page + n) * PAGE
            scores = lax.fori_loop(0, scored, add_scores, layouts.zeros((HEIGHT, PAGE)))
            scores = self.masked(scores, position - start, seen - start)
            peak, total, weights, shrink = soften(scores, peak, total)
            weights, numbers = weights.astype(q.dtype), (n * each + i for i in range(scored, each))
            return peak, total, list(map(add_values, numbers, strips))

        @pl.when(count > 0)
        def attend() -> None:
            pl.loop(0, depth)(fetch)
            tile = queries.at[heads, pl.ds(token * self.group, HEIGHT)]
            for i, columns in enumerate(slices(tile.shape[1], strip)):
                q[i] = load_to_copy(gpu, tile.at[:, columns])
            gpu.commit()
            state = per_query(UNSEEN), per_query(0), [layouts.zeros((HEIGHT, strip))] * summed
            peak, total, strips = lax.fori_loop(0, count, add_page, state)
            total = jnp.maximum(total, 1)
            log_totals[split, heads, part] = peak + jnp.log2(total)
            for i, sums in enumerate(strips):
                target = mixed.at[split, heads, :, pl.ds((part * summed + i) * strip, strip)]
                layouts.store(target, (sums * spread(1 / total, sums)).astype(q.dtype))
