"""From logits to a token, as `ops.reference_sampling` defines it."""

import math

import numpy as np

from jaxinfer.cpu_kernels.functions import exp
from jaxinfer.cpu_kernels.language import (
    Lanes,
    Ref,
    Value,
    Var,
    call,
    ceil_div,
    constant,
    copy,
    full,
    lane_numbers,
    lanes,
    loop,
    maximum,
    minimum,
    vectors,
    when,
    where,
)
from jaxinfer.cpu_kernels.threads import parallel

_STRIP = 256  # arrays of weights are whole strips, ending in zeros
_NARROWING_BIT = 20  # once a threshold is known down to this bit, few weights are left in doubt


def sample(threads: Value, logits: Ref, settings: Ref, not_finite: int, tokens: Ref) -> None:
    """A row of `settings` is an `ops.SamplingRow`."""
    for row in parallel(settings.shape[0], threads):
        temperature, *filters, forced = (settings[row, n] for n in range(7))
        tokens[row] = forced
        with when(forced < 0):
            best, is_finite = _likeliest(logits[row])
            tokens[row] = where(is_finite & (temperature == 0), best, not_finite)
            with when(is_finite & (temperature != 0)):
                size = ceil_div(logits.shape[1], _STRIP) * _STRIP
                address = call("aligned_alloc", 64, 2 * 4 * size, like=constant(0))
                with when(address != 0):
                    weights, spare = (Ref.to(address, np.float32, 2, size)[n] for n in (0, 1))
                    _weigh(logits[row], logits[row, best], temperature, weights)
                    tokens[row] = _draw(weights, spare, *filters)
                call("free", address)


def _likeliest(logits: Ref) -> tuple[Value, Value]:
    """The first of the best, and whether there is one."""
    peaks, places, nans = Var(full(-math.inf)), Var(full(0, np.int32)), Var(full(False))
    for part in vectors(logits.shape[0]):
        value = where(part.mask, logits[part], -math.inf)
        places.set(where(value > peaks, constant(part.start, np.int32), places))
        peaks.set(maximum(value, peaks))
        nans.set(nans | (value != value))
    peak = peaks.max()
    best = where(peaks == peak, places + lane_numbers(), 2**31 - 1).min()
    return best, ~nans.any() & (abs(peak) != math.inf)


def _weigh(logits: Ref, peak: Value, temperature: Value, weights: Ref) -> None:
    coldness = 1 / maximum(temperature, 1e-30)
    for part in vectors(logits.shape[0]):
        weights[part] = exp((logits[part] - peak) * coldness)
    copy(weights[logits.shape[0] :], None)


def _draw(
    weights: Ref,
    spare: Ref,
    top_k: Value,
    top_p: Value,
    min_p: Value,
    strip_uniform: Value,
    token_uniform: Value,
) -> Value:
    threshold = Var(0.0)
    with when(top_k > 0):
        threshold.set(_threshold(weights, spare, top_k, counting=True))
    with when(top_p < 1):
        mass = top_p * _worth(weights, threshold, counting=False)
        threshold.set(maximum(threshold, _threshold(weights, spare, mass, counting=False)))
    threshold.set(maximum(threshold, min_p))

    strips = weights.cast(np.float32, weights.shape[0] // _STRIP, _STRIP)
    for n in loop(strips.shape[0]):
        spare[n] = _worth(strips[n], threshold, counting=False)
    strip = _pick(spare[: strips.shape[0]], constant(0.0), strip_uniform)
    return strip * _STRIP + _pick(strips[strip], threshold, token_uniform)


def _worth(weights: Ref, threshold: Value, *, counting: bool) -> Value:
    """The number of the weights that reach the threshold, or their sum."""
    sums = [Var(full(0.0)) for _ in range(4)]
    for start in loop(0, weights.shape[0], 4 * lanes()):
        for n in range(4):
            weight = weights[Lanes(start + n * lanes())]
            sums[n] += where(weight >= threshold, 1.0 if counting else weight, 0.0)
    return (sums[0] + sums[1] + (sums[2] + sums[3])).sum()


def _threshold(weights: Ref, spare: Ref, needed: Value, *, counting: bool) -> Value:
    """The highest at which the weights are worth what is needed, found a bit at a time."""
    bits = Var(constant(0, np.int32))

    def settle(among: Ref, above: Value | float, highest: int, lowest: int) -> None:
        for n in loop(highest - lowest + 1):
            tried = bits | constant(1 << highest >> n, np.int32)
            worth = above + _worth(among, tried.view(np.float32), counting=counting)
            bits.set(where(worth >= needed, tried, bits))

    settle(weights, 0.0, 29, _NARROWING_BIT)
    low, high = bits.view(np.float32), (bits + (1 << _NARROWING_BIT)).view(np.float32)
    above = _worth(weights, high, counting=counting)
    settle(_between(weights, low, high, spare), above, _NARROWING_BIT - 1, 0)
    return minimum(bits.view(np.float32), 1.0)


def _between(weights: Ref, low: Value, high: Value, out: Ref) -> Ref:
    def is_within(index: Lanes | Value) -> Value:
        return (weights[index] >= low) & (weights[index] < high)

    kept = Var(0)
    for start in loop(0, weights.shape[0], lanes()):
        with when(is_within(Lanes(start)).any()):
            for n in loop(start, start + lanes()):
                out[kept] = weights[n]
                kept += is_within(n)
    padded = out[: ceil_div(kept, _STRIP) * _STRIP]
    copy(padded[kept:], None)
    return padded


def _pick(weights: Ref, threshold: Value, uniform: Value) -> Value:
    """The last of positive weight that starts at or before the uniform's share of the sum."""
    total, before, picked = Var(constant(0, np.float64)), Var(constant(0, np.float64)), Var(0)
    for n in loop(weights.shape[0]):
        total += where(weights[n] >= threshold, weights[n], 0.0)
    for n in loop(weights.shape[0]):
        with when((before <= uniform * total) & (weights[n] >= threshold) & (weights[n] > 0)):
            picked.set(n)
            before += weights[n]
    return picked
