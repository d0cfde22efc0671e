"""Choosing each token's experts, and grouping the tokens by expert, with no sorting.

Vectors here have an element for each expert, and are padded to a multiple of THREADS.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.layouts import REDUCING_PARAMS, THREADS, dealt, indices, load_dealt

_LEAST_SHARE = 8  # of choices, for a block
_MOST_BLOCKS = 128
_FEW_CHOICES = 128  # each block counts so many sooner than XLA could be launched to count them once


@partial(jax.jit, static_argnames=("chosen", "normalize"))  # so that all layers share one lowering
def route(scores: Array, chosen: int, normalize: bool) -> tuple[Array, Array]:
    """The best of [tokens, experts] and their softmax. A block takes one token."""
    tokens, experts = scores.shape
    ids, shares = plgpu.kernel(
        partial(_route, experts, normalize),
        out_type=[ShapeDtypeStruct((tokens, chosen), t) for t in (jnp.int32, jnp.float32)],
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=replace(REDUCING_PARAMS, approx_math=False),
        kernel_name="route",
    )(jnp.pad(scores.ravel(), (0, max(0, _width(experts) - scores.size))))
    return ids, shares


def _route(experts: int, normalize: bool, all_scores: Any, ids: Any, shares: Any) -> None:
    token, width, best = lax.axis_index("token"), _width(experts), []
    start = jnp.minimum(token * experts, len(all_scores) - width)
    scores = load_dealt(all_scores.at[pl.ds(start, width)])
    scores = jnp.where(scores < jnp.inf, scores, jnp.inf)  # so that NaN too finds an expert
    # The ids that are left. Those that are taken, and other tokens' scores, have `experts`.
    left = indices(width) + (start - token * experts)
    is_own = (left >= 0) & (left < experts)
    left, scores = jnp.where(is_own, left, experts), jnp.where(is_own, scores, -jnp.inf)
    for place in range(ids.shape[1]):
        best.append(jnp.where(left < experts, scores, -jnp.inf).max())
        ids[token, place] = taken = jnp.where(scores == best[-1], left, experts).min()
        left = jnp.where(left == taken, experts, left)
    weights = [jnp.exp(score - best[0]) for score in best]
    total = sum(weights) if normalize else jnp.exp(scores - best[0]).sum()
    for place, weight in enumerate(weights):
        shares[token, place] = weight / total


@partial(jax.jit, static_argnames=("experts", "tiles", "height"))
def group(ids: Array, count: Array, experts: int, tiles: int, height: int) -> list[Array]:
    """A counting sort of the choices [tokens, chosen] into tiles that each have one expert.

    Gives each expert's first tile [experts + 1]; each tile's expert [tiles], size [tiles] and
    tokens [tiles * height]; and each choice's place among those. Padding has token 0 and place 0.
    """
    share = max(_LEAST_SHARE, pl.cdiv(ids.size, _MOST_BLOCKS))
    grouping = _Grouping(experts, height, len(ids), ids.shape[1], share)
    shapes = [(experts + 1,), (tiles,), (tiles,), (tiles * height,), (ids.size,)]
    return plgpu.kernel(
        grouping.run,
        out_type=[ShapeDtypeStruct(shape, jnp.int32) for shape in shapes],
        scratch_types=[plgpu.SMEM((2 * grouping.width,), jnp.int32)],
        grid=(grouping.blocks,),
        grid_names=("block",),
        compiler_params=REDUCING_PARAMS,
        kernel_name="group_by_expert",
    )(ids.ravel(), count.reshape(1), *[grouping.histograms(ids, count)] * (ids.size > _FEW_CHOICES))


@dataclass(frozen=True)
class _Grouping:
    """A block places its share of the choices, and describes every so many of the tiles."""

    experts: int
    height: int
    tokens: int
    chosen: int
    share: int

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.tokens * self.chosen, self.share)

    @property
    def width(self) -> int:
        return _width(self.experts)

    def goes_to(self, each: Array, expert: Array, choice: Array, count: Array) -> Array:
        """For each expert, whether it gets the choice with that number."""
        return (each == expert) & (each < self.experts) & (choice < count * self.chosen)

    def histograms(self, ids: Array, count: Array) -> Array:
        """[blocks, width]"""
        ids = jnp.pad(ids.ravel(), (0, -ids.size % self.share)).reshape(self.blocks, -1, 1)
        choices = jnp.arange(ids.size).reshape(ids.shape)
        return self.goes_to(jnp.arange(self.width), ids, choices, count).sum(axis=1)

    def run(self, ids: Any, count: Any, *refs: Any) -> None:
        *histograms, starts, owners, sizes, tokens, places, scratch = refs
        block, each, zeros = lax.axis_index("block"), indices(self.width), dealt(self.width, 0)
        first_choice, real = block * self.share, count[0]

        def is_chosen(choice: Array) -> Array:
            return self.goes_to(each, ids[choice], choice, real)

        def add(n: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            """A block's histogram, or else one choice."""
            if histograms:
                more, is_earlier = load_dealt(histograms[0].at[n]), n < block
            else:
                more, is_earlier = jnp.where(is_chosen(n), 1, 0), n < first_choice
            return sums[0] + more * is_earlier.astype(jnp.int32), sums[1] + more

        earlier, totals = lax.fori_loop(0, len([*histograms, ids][0]), add, (zeros, zeros))
        needed = lax.div(totals + self.height - 1, self.height)
        ends = _running_sums(needed, scratch)
        firsts = ends - needed

        def place(choice: Array, following: Array) -> Array:
            is_its = is_chosen(choice)
            at = jnp.where(is_its, following, -1).max()
            places[choice] = jnp.maximum(at, 0)

            @pl.when(at >= 0)
            def _() -> None:
                tokens[at] = lax.div(choice, self.chosen)

            return jnp.where(is_its, following + 1, following)

        last_choice = jnp.minimum(first_choice + self.share, len(ids))
        lax.fori_loop(first_choice, last_choice, place, firsts * self.height + earlier)

        @pl.loop(block, len(owners), step=self.blocks)
        def describe(tile: Array) -> None:
            owners[tile] = jnp.minimum(jnp.where(ends <= tile, 1, 0).sum(), self.experts - 1)
            left = jnp.where(firsts <= tile, totals - (tile - firsts) * self.height, 0).max()
            sizes[tile] = size = jnp.clip(left, 0, self.height)

            @pl.loop(size, self.height)
            def _(slot: Array) -> None:
                tokens[tile * self.height + slot] = jnp.int32(0)

        pl.when(block == 0)(lambda: _copy(scratch.at[pl.ds(self.width - 1, len(starts))], starts))


def _width(experts: int) -> int:
    return experts + -experts % THREADS


def _running_sums(sums: Array, scratch: Any) -> Array:
    """They are also left in the second half of `scratch`, with zeros in the first."""
    size = len(sums)
    scratch[:size], scratch[size:] = dealt(size, 0), sums
    for level in range((size - 1).bit_length()):
        sums += load_dealt(scratch.at[pl.ds(size - 2**level, size)])
        scratch[size:] = sums
    return sums


def _copy(source: Any, target: Any) -> None:
    if whole := target.size // THREADS * THREADS:
        target[:whole] = load_dealt(source.at[:whole])

    @pl.loop(whole, target.size)
    def _(index: Array) -> None:
        target[index] = source[index]
