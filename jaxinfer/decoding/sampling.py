"""Sampling on the device, with each row's settings as data and no sorting.

Top-k and top-p both keep the tokens above some threshold, and bisection finds it in 30 passes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer.decoding.params import NOT_FINITE, SamplingParams

_STRIP = 256  # tokens; a draw picks a strip and then a token in it, to avoid one long running sum


class Draws(NamedTuple):
    """The settings of each row."""

    temperature: Any
    top_k: Any
    top_p: Any
    seed: Any  # [rows, 2] uint32, since `jax.random.key` would drop the upper half
    position: Any  # of the token to draw. With the seed, this alone decides the random number

    @staticmethod
    def pack(draws: Sequence[tuple[SamplingParams, int]], rows: int) -> "Draws":
        params, positions = zip(*draws, *[(SamplingParams(), 0)] * (rows - len(draws)), strict=True)
        return Draws(
            np.array([p.temperature for p in params], np.float32),
            np.array([p.top_k for p in params], np.int32),
            np.array([p.top_p for p in params], np.float32),
            np.array([divmod(p.seed, 2**32) for p in params], np.uint32),
            np.array(positions, np.uint32),
        )


def likeliest(logits: Array) -> Array:
    """The first of the best tokens in each row of logits [rows, vocabulary]."""
    peak, ids = logits.max(axis=1, keepdims=True), jnp.arange(logits.shape[1])
    # The same pass finds any NaN, which `max` may have skipped.
    marks = jnp.where(logits == peak, ids, jnp.where(jnp.isnan(logits), NOT_FINITE, len(ids)))
    return jnp.where(jnp.isfinite(peak[:, 0]), marks.min(axis=1), NOT_FINITE)


def sample(logits: Array, draws: Draws) -> Array:
    best = likeliest(logits)
    drawn = _draw(kept_weights(logits - logits.max(axis=1, keepdims=True), draws), draws)
    return jnp.where((draws.temperature > 0) & (best != NOT_FINITE), drawn, best)


def kept_weights(below_peak: Array, draws: Draws) -> Array:
    """Unnormalized probabilities after temperature, top-k and top-p, in transformers' order."""
    weights = jnp.exp(below_peak / jnp.maximum(draws.temperature, 1e-30)[:, None])

    def top_k(weights: Array) -> Array:
        k = jnp.where(draws.top_k > 0, draws.top_k, weights.shape[1])
        return _heaviest(weights, 1.0, k.astype(jnp.float32))

    def top_p(weights: Array) -> Array:
        mass = jnp.where(draws.top_p < 1, draws.top_p * weights.sum(axis=1), jnp.inf)
        return _heaviest(weights, weights, mass)

    return _filtered(_filtered(weights, top_k, draws.top_k > 0), top_p, draws.top_p < 1)


def _filtered(weights: Array, keep: Callable[[Array], Array], wanted: Array) -> Array:
    """A CPU skips a filter that no row wants. On a GPU, asking would make the host wait."""
    return lax.platform_dependent(
        weights, default=keep, cpu=lambda w: lax.cond(wanted.any(), keep, lambda w: w, w)
    )


def _heaviest(weights: Array, worth: Array | float, needed: Array) -> Array:
    """Keeps the fewest heaviest weights whose `worth` adds up to `needed`, and any ties."""

    def try_bit(index: Array, threshold: Array) -> Array:
        # Weights lie in [0, 1], where floats order as their low 30 bits do.
        raised = threshold | 1 << 29 - index
        total = jnp.where(weights >= raised.view(jnp.float32)[:, None], worth, 0).sum(axis=1)
        return jnp.where(total >= needed, raised, threshold)

    threshold = lax.fori_loop(0, 30, try_bit, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(weights >= jnp.minimum(threshold.view(jnp.float32), 1)[:, None], weights, 0)


def _draw(weights: Array, draws: Draws) -> Array:
    def uniforms(seed: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, position), (2,), jnp.float32)

    first, second = jax.vmap(uniforms, out_axes=1)(draws.seed, draws.position)
    rows, vocabulary = weights.shape
    strips = jnp.pad(weights, ((0, 0), (0, -vocabulary % _STRIP))).reshape(rows, -1, _STRIP)
    strip = _pick(strips.sum(axis=2), first)
    return strip * _STRIP + _pick(strips[jnp.arange(rows), strip], second)


def _pick(weights: Array, uniform: Array) -> Array:
    """The last index of positive weight that starts at or before the uniform's share of the sum."""
    before = jnp.cumsum(jnp.pad(weights, ((0, 0), (1, 0))), axis=1)
    reached = (before[:, :-1] <= uniform[:, None] * before[:, -1:]) & (weights > 0)
    return jnp.where(reached, jnp.arange(weights.shape[1]), 0).max(axis=1)
