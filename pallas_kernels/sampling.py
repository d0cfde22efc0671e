"""Drawing a token for each row of logits, with exact top-k and top-p. A block takes one row.

A token's depth is how far its logit lies below the row's best, and each filter keeps the tokens
down to some depth, its cut. Depths are held as the bits of their floats, which order alike.

A row comes in strips, with the best logit of each and the strips' order by it. So the tokens above
a cut all lie in the first strips of that order, and no others are read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.layouts import REDUCING_PARAMS, dealt, indices, load_dealt

T = TypeVar("T")

STRIP = 256  # tokens
TEMPERATURES = 1e-30, 1e30  # beyond these, no weight would change
_AT_ONCE = 16  # strips whose loads are in flight together
_WAYS = 8  # into which a round of the search divides its range
_WIDEST_STEP = 2**22  # half a binade: most of all floats are too small or too large to be a cut
_DEEPEST = 0x7F7FFFFF  # the largest finite float


class Strips(NamedTuple):
    """All are [rows, strips], padded with empty strips to a multiple of THREADS."""

    peaks: Array  # the best logit
    masses: Array  # the sum of the weights, where that of the strip's own peak is 1
    order: Array  # by falling peak, with the earlier of equals first


class Settings(NamedTuple):
    """The first columns of a float32 table."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    strip_uniform: Array
    token_uniform: Array


def sample(logits: Array, table: Array, strips: Strips) -> Array:
    """Of logits [rows, at least STRIP]. A row whose best logit is not finite gets -1."""
    return plgpu.kernel(
        _run,
        out_type=ShapeDtypeStruct((len(logits),), jnp.int32),
        scratch_types=[plgpu.SMEM(strips.masses.shape[1:], jnp.float32)],
        grid=(len(logits),),
        grid_names=("row",),
        compiler_params=REDUCING_PARAMS,
        kernel_name="sample",
    )(logits, table, *strips)


def _run(logits: Any, table: Any, peaks: Any, masses: Any, order: Any, out: Any, kept: Any) -> None:
    n = lax.axis_index("row")
    how = Settings(*(table[n, column] for column in range(len(Settings._fields))))
    row = _Row(logits.at[n], Strips(peaks.at[n], masses.at[n], order.at[n]), how)
    out[n] = lax.cond(jnp.abs(row.peak) < jnp.inf, partial(row.draw, kept), lambda: jnp.int32(-1))


class _Row:
    def __init__(self, logits: Any, strips: Strips, how: Settings) -> None:
        self.logits, self.strips, self.how = logits, strips, how
        self.peak = strips.peaks[strips.order[0]]
        self.rate = -1 / jnp.clip(how.temperature, *TEMPERATURES)
        self.strip_depths = self.depth(load_dealt(strips.peaks))

    def draw(self, kept: Any) -> Array:
        """`kept` is room for a float for each strip."""
        how = self.how

        def likeliest() -> Array:
            tokens, depths = self.read(self.strips.order[0])
            return jnp.where(depths == 0, tokens, self.logits.size).min()

        def sampled() -> Array:
            whole = load_dealt(self.strips.masses) * self.weight(self.strip_depths)
            cut = lax.cond(how.top_k > 0, self.top_k, lambda: jnp.int32(_DEEPEST))
            cut = lax.cond(how.top_p < 1, lambda: self.top_p(cut, whole.sum()), lambda: cut)
            is_filtered = (cut < _DEEPEST) | (how.min_p > 0)
            masses = lax.cond(is_filtered, lambda: self.weigh_strips(cut, kept), lambda: whole)
            strip = _pick(masses, how.strip_uniform)
            weights = self.kept_weight(self.read(strip)[1], cut)
            return self.start(strip) + _pick(weights, how.token_uniform)

        return lax.cond(how.temperature > 0, sampled, likeliest)

    def top_k(self) -> Array:
        """The best k strips have k tokens at least as good as the last one's peak."""
        k = jnp.minimum(self.how.top_k, self.logits.size)
        return self.search(lambda _: 1.0, k, jnp.int32(0), self.horizon(k.astype(jnp.int32)))

    def top_p(self, cut: Array, whole: Array) -> Array:
        """Among the tokens down to the cut of top-k. `whole` is the mass of the row."""
        is_cut = cut < _DEEPEST
        needed = self.how.top_p * lax.cond(is_cut, lambda: self.mass(cut), lambda: whole)

        def falls_short(strips: Array) -> Array:
            depth = self.horizon(strips)
            return lax.cond(depth < _DEEPEST, lambda: self.mass(depth), lambda: needed) < needed

        def widen() -> tuple[Array, Array]:
            strips = lax.while_loop(falls_short, lambda n: 4 * n, jnp.int32(_AT_ONCE))
            return jnp.where(strips > _AT_ONCE, self.horizon(strips >> 2), 0), self.horizon(strips)

        bounds = lax.cond(is_cut, lambda: (jnp.int32(0), cut), widen)
        return self.search(self.weight, needed, *bounds)

    def search(self, worth: Callable[[Array], Any], needed: Array, *bounds: Array) -> Array:
        """The least depth within the bounds down to which the tokens' worth adds up to `needed`.

        Each round also moves the bounds in to depths that tokens have, and the last leaves one.
        """

        def narrow(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high = bounds
            step = jnp.minimum(lax.div(high - low + _WAYS - 1, _WAYS), _WIDEST_STEP)
            base = jnp.where(low > 0, low, jnp.maximum(high - _WAYS * step, 0))
            pivots = [
                low,
                *(base + jnp.minimum(way * step, high - base) for way in range(1, _WAYS)),
            ]

            def tally(carried: tuple[list[Array], Array, Array], depths: Array) -> Any:
                (sums, first, last), its = carried, worth(depths)
                return (
                    [jnp.where(depths <= p, s + its, s) for p, s in zip(pivots, sums, strict=True)],
                    jnp.minimum(first, jnp.where(depths > low, depths, high)),
                    jnp.maximum(last, jnp.where(depths <= high, depths, low)),
                )

            start = [dealt(STRIP, 0.0)] * _WAYS, dealt(STRIP, high), dealt(STRIP, low)
            sums, first, last = self.sweep(tally, start, high)
            above, below = first.min(), last.max()
            for pivot, each in zip(pivots, sums, strict=True):
                is_enough = each.sum() >= needed
                above = jnp.where(is_enough, above, jnp.maximum(above, pivot + 1))
                below = jnp.where(is_enough, jnp.minimum(below, pivot), below)
            return above, below

        return lax.while_loop(lambda ends: ends[0] < ends[1], narrow, bounds)[1]

    def mass(self, cut: Array) -> Array:
        def add(sums: Array, depths: Array) -> Array:
            return jnp.where(depths <= cut, sums + self.weight(depths), sums)

        return self.sweep(add, dealt(STRIP, 0.0), cut).sum()

    def weigh_strips(self, cut: Array, masses: Any) -> Array:
        """The mass that the filters leave in each."""
        masses[...] = dealt(masses.size, 0.0)

        @pl.loop(0, _batches(self.kept_weight(self.strip_depths, cut) > 0))
        def _(batch: Array) -> None:
            for strip, depths in self.read_batch(batch):
                masses[strip] = self.kept_weight(depths, cut).sum()

        return load_dealt(masses)  # each thread made every scalar store itself, so none need wait

    def sweep(self, fold: Callable[[T, Array], T], start: T, cut: Array) -> T:
        """Folds the depths of all strips that reach above the cut, and of a few more."""

        def fold_batch(batch: Array, carried: T) -> T:
            for _, depths in self.read_batch(batch):
                carried = fold(carried, depths)
            return carried

        return lax.fori_loop(0, _batches(self.strip_depths <= cut), fold_batch, start)

    def horizon(self, strips: Array) -> Array:
        """The depth that so many strips reach."""
        count = self.strips.order.size
        last = self.strips.order[jnp.clip(strips, 1, count) - 1]
        depth = jnp.where(indices(count) == last, self.strip_depths, 0).max()
        return jnp.where(strips <= count, jnp.minimum(depth, _DEEPEST), _DEEPEST)

    def read_batch(self, batch: Array) -> list[tuple[Array, Array]]:
        strips = [self.strips.order[batch * _AT_ONCE + i] for i in range(_AT_ONCE)]
        return [(strip, self.read(strip)[1]) for strip in strips]

    def read(self, strip: Array) -> tuple[Array, Array]:
        """Its tokens, and their depths."""
        start = self.start(strip)
        tokens, logits = start + indices(STRIP), load_dealt(self.logits.at[pl.ds(start, STRIP)])
        return tokens, self.depth(jnp.where(tokens >= strip * STRIP, logits, -jnp.inf))

    def start(self, strip: Array) -> Array:
        """A strip that would pass the row's end begins early, with tokens that are masked."""
        return jnp.minimum(strip * STRIP, self.logits.size - STRIP)

    def depth(self, logits: Array) -> Array:
        return lax.bitcast_convert_type(jnp.abs(self.peak - logits), jnp.int32)

    def weight(self, depths: Array) -> Array:
        return jnp.exp(lax.bitcast_convert_type(depths, jnp.float32) * self.rate)

    def kept_weight(self, depths: Array, cut: Array) -> Array:
        weights = self.weight(depths)
        return jnp.where((depths <= cut) & (weights >= self.how.min_p), weights, 0.0)


def _batches(is_wanted: Array) -> Array:
    return lax.div(jnp.where(is_wanted, 1, 0).sum() + _AT_ONCE - 1, _AT_ONCE)


def _pick(weights: Array, uniform: Array) -> Array:
    """The last index of positive weight that starts at or before the uniform's share of the sum."""
    index, share = indices(len(weights)), uniform * weights.sum()

    def try_bit(_: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        reached, bit = carried
        before = jnp.where(index < reached + bit, weights, 0.0).sum()
        return jnp.where(before <= share, reached + bit, reached), bit >> 1

    bits = (len(weights) - 1).bit_length()
    reached, _ = lax.fori_loop(0, bits, try_bit, (jnp.int32(0), jnp.int32(1 << bits - 1)))
    return jnp.where((index <= reached) & (weights > 0), index, 0).max()
