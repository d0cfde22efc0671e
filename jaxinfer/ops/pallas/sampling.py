"""The one pass over all logits that the sampling kernel needs, which XLA spreads over the chip."""

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.reference_sampling import unless_forced
from jaxinfer.ops.sampling import NOT_FINITE, SamplingRow
from jaxinfer.pallas_kernels.layouts import THREADS
from jaxinfer.pallas_kernels.sampling import STRIP, TEMPERATURES, Strips, sample


def sample_tokens(logits: Array, table: Array) -> Array:
    settings, logits = SamplingRow(*table.T), _padded(logits, max(STRIP, logits.shape[1]))
    tokens = sample(logits, table, _strips(logits, settings.temperature))
    return unless_forced(jnp.where(tokens < 0, NOT_FINITE, tokens), settings)


def _strips(logits: Array, temperature: Array) -> Strips:
    rows, count = len(logits), -(-logits.shape[1] // (STRIP * THREADS)) * THREADS
    logits = _padded(jnp.where(jnp.isnan(logits), jnp.inf, logits), count * STRIP)
    logits = logits.reshape(rows, count, STRIP)
    rates = jnp.broadcast_to(1 / temperature.clip(*TEMPERATURES)[:, None, None], logits.shape)
    operands = logits, jnp.ones_like(logits), rates
    peaks, masses, _ = lax.reduce(operands, (-jnp.inf, 0.0, 0.0), _merge, [2])
    _, order = lax.sort((-peaks, lax.broadcasted_iota(jnp.int32, peaks.shape, 1)), num_keys=2)
    return Strips(peaks, masses, order)


def _merge(one: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[Array, ...]:
    """The online softmax. A reducer sees only its operands, so 1 / temperature is among them."""
    (a, mass_a, rate_a), (b, mass_b, rate_b) = one, other
    rate = lax.max(rate_a, rate_b)
    fading = lax.exp(lax.select(a == b, jnp.float32(0), -lax.abs(a - b) * rate))
    mass = lax.select(a > b, mass_a + mass_b * fading, mass_b + mass_a * fading)
    return lax.max(a, b), mass, rate


def _padded(logits: Array, width: int) -> Array:
    return jnp.pad(logits, ((0, 0), (0, width - logits.shape[1])), constant_values=-jnp.inf)
