"""What a product's input goes through first: a norm or a gate, and rounding to int8.

XLA could fuse such work itself, but it would do a bucket's padding too, and compile it anew for
every layer and bucket.
"""

import numpy as np

from jaxinfer.cpu_kernels.functions import activate
from jaxinfer.cpu_kernels.language import (
    Lanes,
    Ref,
    Value,
    Var,
    full,
    lanes,
    loop,
    maximum,
    minimum,
    routine,
    sqrt,
    vectors,
    where,
)
from jaxinfer.cpu_kernels.threads import parallel_rows

CHUNK_COLUMNS = 32
# Rounded activations, with the sums that cancel a weight format's zero or min.
CHUNK = np.dtype(
    [
        ("codes", np.int8, CHUNK_COLUMNS),
        ("scale", np.float32),
        ("sum", np.float32),  # the scale times the sum of the codes
        ("negated_sums", np.int32, 3),  # of the first 16 codes, of the last 16, and of all
    ]
)


def real_tokens(count: Value, x: Ref) -> Value:
    """Those of x that are not padding. A part of a step is given the count of the whole."""
    return count.clip(0, x.shape[0])


@routine
def normalize_row(x: Ref, weight: Ref, epsilon: Value, out: Ref) -> None:
    (width,), squares = x.shape, Var(full(0.0))
    for part in vectors(width):
        squares += x[part] * x[part]
    factor = 1 / sqrt(squares.sum() / width + epsilon)
    for part in vectors(width):
        out[part] = x[part] * factor * weight[part]


@routine
def gate_row(activation: str, gates: Ref, ups: Ref, limit: Value | None, out: Ref) -> None:
    for part in vectors(gates.shape[0]):
        gate, up = gates[part], ups[part]
        if limit is not None:
            gate, up = minimum(limit, gate), up.clip(-limit, limit)
        out[part] = activate(activation, gate) * up


def largest_size(values: list[Value]) -> tuple[Value, Value]:
    """And a 0 to add to it, which is a NaN if any of them is not finite."""
    largest, poison = abs(values[0]), values[0] * 0
    for value in values[1:]:
        largest, poison = maximum(largest, abs(value)), poison + value * 0
    return largest.max(), poison.sum()


@routine
def round_row(x: Ref, out: Ref) -> None:
    """`out` has the bytes of a `CHUNK` for each 32 columns."""
    starts = range(0, CHUNK_COLUMNS, lanes())
    for n in loop(x.shape[0] // CHUNK_COLUMNS):
        values, chunk = [x[Lanes(n * CHUNK_COLUMNS + i)] for i in starts], out.cast(CHUNK, None)[n]
        largest, poison = largest_size(values)
        scale = largest / 127
        inverse, halves = where(scale > 1e-37, 1 / scale, 0.0), [full(0, np.int32)] * 2
        for start, value in zip(starts, values, strict=True):
            chunk["codes", Lanes(start)] = codes = (value * inverse).rint()
            halves[start // 16] -= codes
        first, second = (half.sum() for half in halves)
        chunk["scale"], chunk["sum"] = scale + poison, -scale * (first + second)
        for i, negated in enumerate([first, second, first + second]):
            chunk["negated_sums", i] = negated


def rms_norm(threads: Value, count: Value, x: Ref, weight: Ref, epsilon: Value, out: Ref) -> None:
    """x is [tokens, heads, width]."""
    _, heads, width = x.shape
    rows, results = (array.cast(np.float32, None, width) for array in (x, out))
    for row in parallel_rows(real_tokens(count, x) * heads, width, threads):
        normalize_row(rows[row], weight, epsilon, results[row])


def rotate(
    threads: Value, count: Value, cos: Ref, sin: Ref, xs: list[Ref], outs: list[Ref]
) -> None:
    count, half = real_tokens(count, xs[0]), cos.shape[1]
    for token in parallel_rows(count, 2 * half * sum(x.shape[1] for x in xs), threads):
        for x, out in zip(xs, outs, strict=True):
            _rotate_heads(x[token], cos[token], sin[token], out[token])


@routine
def _rotate_heads(x: Ref, cos: Ref, sin: Ref, out: Ref) -> None:
    (half,) = cos.shape
    for head in loop(x.shape[0]):
        for part in vectors(half):
            a, b = x[head, part], x[head, part + half]
            out[head, part] = a * cos[part] - b * sin[part]
            out[head, part + half] = b * cos[part] + a * sin[part]
