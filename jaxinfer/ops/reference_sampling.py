"""Sampling tokens in plain JAX, with no sorting.

Top-k and top-p both keep the tokens above some threshold, and bisection finds it in 30 passes.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.sampling import NOT_FINITE, SamplingRow

_STRIP = 256  # tokens


def sample_tokens(logits: Array, table: Array, *, greedy: bool) -> Array:
    settings = SamplingRow(*table.T)
    tokens = _likeliest(logits)
    if not greedy:
        drawn = _draw(kept_weights(logits - logits.max(axis=1, keepdims=True), settings), settings)
        tokens = jnp.where((settings.temperature > 0) & (tokens != NOT_FINITE), drawn, tokens)
    return unless_forced(tokens, settings)


def unless_forced(tokens: Array, settings: SamplingRow) -> Array:
    return jnp.where(settings.forced >= 0, settings.forced.astype(jnp.int32), tokens)


def _likeliest(logits: Array) -> Array:
    """The first of the best tokens in each row of logits [rows, vocabulary]."""
    tokens = logits.argmax(axis=1)  # which takes a NaN for the best
    return jnp.where(jnp.isfinite(logits[jnp.arange(len(logits)), tokens]), tokens, NOT_FINITE)


def kept_weights(below_peak: Array, settings: SamplingRow) -> Array:
    """Unnormalized probabilities after temperature and the filters, in transformers' order."""
    weights = jnp.exp(below_peak / jnp.maximum(settings.temperature, 1e-30)[:, None])

    def top_k(weights: Array) -> Array:
        k = jnp.where(settings.top_k > 0, settings.top_k, weights.shape[1])
        return _heaviest(weights, 1.0, k)

    def top_p(weights: Array) -> Array:
        mass = jnp.where(settings.top_p < 1, settings.top_p * weights.sum(axis=1), jnp.inf)
        return _heaviest(weights, weights, mass)

    weights = _filtered(_filtered(weights, top_k, settings.top_k > 0), top_p, settings.top_p < 1)
    return jnp.where(weights >= settings.min_p[:, None], weights, 0)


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


def _draw(weights: Array, settings: SamplingRow) -> Array:
    rows, vocabulary = weights.shape
    strips = jnp.pad(weights, ((0, 0), (0, -vocabulary % _STRIP))).reshape(rows, -1, _STRIP)
    strip = _pick(strips.sum(axis=2), settings.strip_uniform)
    return strip * _STRIP + _pick(strips[jnp.arange(rows), strip], settings.token_uniform)


def _pick(weights: Array, uniform: Array) -> Array:
    """The last index of positive weight that starts at or before the uniform's share of the sum."""
    before = jnp.cumsum(jnp.pad(weights, ((0, 0), (1, 0))), axis=1)
    reached = (before[:, :-1] <= uniform[:, None] * before[:, -1:]) & (weights > 0)
    return jnp.where(reached, jnp.arange(weights.shape[1]), 0).max(axis=1)
