"""What a product's input goes through first: a norm or a gate, and rounding.

XLA could fuse such work itself, but it would do a bucket's padding too, and compile it anew for
every layer and bucket.
"""

from functools import reduce
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxinfer.cpu_kernels.functions import activate, exact_gelu
from jaxinfer.cpu_kernels.isa import instruction_set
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

Precision = Literal["float32", "bfloat16", "int16", "int8"]  # of activations in a product

CHUNK_COLUMNS = 32


def _chunk(bytes: int) -> np.dtype[Any]:
    """Rounded activations, with the sums that cancel a weight format's zero or min."""
    fields = [
        ("codes", np.int8, bytes * CHUNK_COLUMNS),
        ("scale", np.float32),
        ("sum", np.float32),  # the scale times the sum of the codes
        ("negated_sums", np.int32, 3),  # of the first 16 codes, of the last 16, and of all
        ("negated_pairs", np.int32, 3),  # those as two int16, for the halves of each four codes
    ]
    return np.dtype(fields)


CHUNK, WIDE_CHUNK = _chunk(1), _chunk(2)
# What a row of rounded activations is made of, and the columns that each of those has.
ROUNDED: dict[Precision, tuple[np.dtype[Any], int]] = {
    "int8": (CHUNK, CHUNK_COLUMNS),
    "int16": (WIDE_CHUNK, CHUNK_COLUMNS),
    "bfloat16": (np.dtype(np.uint32), 2),
}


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
def gate_row(
    activation: str, gates: Ref, ups: Ref, limit: Value | None, shift: Value | None, out: Ref
) -> None:
    for part in vectors(gates.shape[0]):
        gate, up = gates[part], ups[part]
        if limit is not None:
            gate, up = minimum(limit, gate), up.clip(-limit, limit)
        out[part] = activate(activation, gate) * (up if shift is None else up + shift)


def largest_size(values: list[Value]) -> tuple[Value, Value]:
    """And a 0 to add to it, which is a NaN if any of them is not finite."""
    largest, poison = abs(values[0]), values[0] * 0
    for value in values[1:]:
        largest, poison = maximum(largest, abs(value)), poison + value * 0
    return largest.max(), poison.sum()


@routine
def round_row(x: Ref, precision: Precision, out: Ref) -> None:
    if precision == "bfloat16":
        for part in vectors(x.shape[0]):
            out.cast(jnp.bfloat16, None)[part] = x[part] + x[part] * 0  # or infinity would saturate
        return
    for n in loop(x.shape[0] // CHUNK_COLUMNS):
        _round_chunk(x[n * CHUNK_COLUMNS :], out.cast(ROUNDED[precision][0], None)[n])


def _round_chunk(x: Ref, chunk: Ref) -> None:
    starts, is_wide = range(0, CHUNK_COLUMNS, lanes()), chunk.dtype == WIDE_CHUNK
    values = [x[Lanes(start)] for start in starts]
    largest, poison = largest_size(values)
    scale = largest / (127 * 128 if is_wide else 127)
    inverse, halves = where(scale > 1e-37, 1 / scale, 0.0), [full(0, np.int32)] * 2
    for start, value in zip(starts, values, strict=True):
        codes = (value * inverse).rint()
        if is_wide:
            instruction_set().store_wide(chunk, start, codes)
        else:
            chunk["codes", Lanes(start)] = codes
        halves[start // 16] -= codes
    for distance in (n for n in (8, 4, 1) if n < lanes()):
        halves = [half + half.exchange(distance) for half in halves]
    for i, negated in enumerate([*halves, halves[0] + halves[1]]):
        chunk["negated_sums", i] = total = negated[0] + negated[2]
        chunk["negated_pairs", i] = negated[0] & 0xFFFF | negated[2] << 16
    chunk["scale"], chunk["sum"] = scale + poison, -scale * total


def add(threads: Value, count: Value, xs: list[Ref], out: Ref) -> None:
    for token in parallel_rows(real_tokens(count, out), out.shape[1], threads):
        add_rows([x[token] for x in xs], out[token])


@routine
def add_rows(rows: list[Ref], out: Ref) -> None:
    for part in vectors(out.shape[0]):
        out[part] = reduce(Value.__add__, (row[part] for row in rows))


def rms_norm(threads: Value, count: Value, x: Ref, weight: Ref, epsilon: Value, out: Ref) -> None:
    """x is [tokens, heads, width]."""
    _, heads, width = x.shape
    rows, results = (array.cast(np.float32, None, width) for array in (x, out))
    for row in parallel_rows(real_tokens(count, x) * heads, width, threads):
        normalize_row(rows[row], weight, epsilon, results[row])


def layer_norm(
    threads: Value,
    count: Value,
    xs: list[Ref],
    weight: Ref,
    bias: Ref | None,
    epsilon: Value,
    out: Ref,
) -> None:
    width = out.shape[1]
    for token in parallel_rows(real_tokens(count, out), width, threads):
        add_rows([x[token] for x in xs], row := out[token])
        for _ in range(2):  # the second takes off what rounding left of a large mean
            total = Var(full(0.0))
            for part in vectors(width):
                total += row[part]
            mean = total.sum() / width
            for part in vectors(width):
                row[part] -= mean
        normalize_row(row, weight, epsilon, row)
        if bias is not None:
            add_rows([row, bias], row)


def gelu(threads: Value, count: Value, x: Ref, factors: Ref | None, out: Ref) -> None:
    for token in parallel_rows(real_tokens(count, x), x.shape[1], threads):
        for part in vectors(x.shape[1]):
            opened = exact_gelu(x[token, part])
            out[token, part] = opened if factors is None else opened * factors[token, part]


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
