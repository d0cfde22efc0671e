"""Products with weight matrices, and reading rows out of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.cpu_kernels.inputs import (
    CHUNK,
    CHUNK_COLUMNS,
    gate_row,
    normalize_row,
    real_tokens,
    round_row,
)
from jaxinfer.cpu_kernels.language import (
    Int,
    Lanes,
    Ref,
    Value,
    Var,
    ceil_div,
    constant,
    even_tiles,
    lanes,
    loop,
    minimum,
    routine,
    scratch,
    when,
)
from jaxinfer.cpu_kernels.panels import block_columns, block_type, each_column
from jaxinfer.cpu_kernels.threads import parallel, parallel_rows
from jaxinfer.cpu_kernels.tiles import BAND_PANELS, most_tokens, multiply_tile, takes_int8
from jaxinfer.quant import Format

TASK_TOKENS = 48  # which stay in a core's cache while it goes through the bands


class Matrix(NamedTuple):
    """A stack of them, which is of one unless they are experts."""

    format: Format
    panels: Any  # [experts, the panels of a band, bands, bytes]
    row_scales: Any  # [experts, rows], or None
    bias: Any  # [rows], or None


class Input(NamedTuple):
    floats: Any  # [tokens, columns]
    rounded: Any  # [tokens, bytes of chunks], or None if no product is to use them

    def round(self, token: Int) -> None:
        if self.rounded is not None:
            round_row(self.floats[token], self.rounded[token])

    def for_format(self, format: Format) -> Ref:
        if self.rounded is None or not takes_int8(format):
            return self.floats
        tokens, columns = self.floats.shape
        return self.rounded.cast(CHUNK, tokens, columns // CHUNK_COLUMNS)


class Norm(NamedTuple):
    weight: Any
    epsilon: Any
    out: Any

    def __call__(self, x: Ref, token: Int) -> None:
        normalize_row(x[token], self.weight, self.epsilon, self.out[token])


class Gate(NamedTuple):
    activation: str
    up: Any
    limit: Any
    out: Any

    def __call__(self, x: Ref, token: Int) -> None:
        gate_row(self.activation, x[token], self.up[token], self.limit, self.out[token])


def project(
    threads: Value,
    count: Value,
    x: Ref,
    first: Norm | Gate | None,
    rounded: Ref | None,
    products: Sequence[tuple[Matrix, Ref]],
) -> None:
    """Several products of one input, which share its rounding and one turn of the threads."""
    count = real_tokens(count, x)
    ready = prepare(threads, count, x, first, rounded)

    def span(n: Value) -> tuple[Int, Int, Int]:
        return n * TASK_TOKENS, minimum(count, (n + 1) * TASK_TOKENS), 0

    if products:
        multiply(threads, ready, products, ceil_div(count, TASK_TOKENS), span)


def project_heads(
    threads: Value, count: Value, x: Ref, stack: Matrix, rounded: Ref | None, out: Ref
) -> None:
    """x is [heads, tokens, columns], and each head has a matrix of the stack to itself."""
    (heads, tokens, columns), count = x.shape, real_tokens(count, x[0])
    ready = prepare(
        threads, heads * tokens, x.cast(x.dtype, heads * tokens, columns), None, rounded
    )
    product = stack, out.cast(out.dtype, heads * tokens, out.shape[2])
    multiply(threads, ready, [product], heads, lambda n: (n * tokens, n * tokens + count, n))


def prepare(
    threads: Value, count: Value, x: Ref, first: Norm | Gate | None, rounded: Ref | None
) -> Input:
    ready = Input(x if first is None else first.out, rounded)
    if first is not None or rounded is not None:
        for token in parallel_rows(count, x.shape[1], threads):
            if first is not None:
                first(x, token)
            ready.round(token)
    return ready


def multiply(
    threads: Value,
    x: Input,
    products: Sequence[tuple[Matrix, Ref]],
    spans: Value,
    span: Callable[[Value], tuple[Int, Int, Int]],
) -> None:
    """A task is one band times one span, which is the beginning and end of an expert's tokens."""
    bands = sum(matrix.panels.shape[2] for matrix, _ in products)
    for task in parallel(spans * bands, threads):
        begin, end, expert = (constant(n, np.int64) for n in span(task // bands))
        band = Var(task % bands)
        for matrix, out in products:
            with when((band >= 0) & (band < matrix.panels.shape[2])):
                tokens = x.for_format(matrix.format)[begin:end]
                _multiply_band(matrix, expert, band, tokens, out[begin:end])
            band -= matrix.panels.shape[2]


@routine
def _multiply_band(matrix: Matrix, expert: Value, band: Value, x: Ref, out: Ref) -> None:
    format, most = matrix.format, most_tokens(matrix.format, x)
    sums = scratch(np.float32, BAND_PANELS, most, lanes())
    rows = [(n * matrix.panels.shape[2] + band) * lanes() for n in range(BAND_PANELS)]
    for first, size in even_tiles(x.shape[0], most):
        for token in loop(first, first + size):
            for row in rows:
                out.at(token, row).prefetch(to_write=True)
        multiply_tile(format, matrix.panels[expert, :, band], x[first : first + size], sums)
        for panel in loop(BAND_PANELS):
            row = (panel * matrix.panels.shape[2] + band) * lanes()
            left = out.shape[1] - row
            # On some CPUs, a store is slow if it has a mask.
            for part, is_so in (Lanes(row), left >= lanes()), (Lanes(row, left), left < lanes()):
                with when(is_so):
                    scale = 1 if matrix.row_scales is None else matrix.row_scales[expert, part]
                    bias = 0 if matrix.bias is None else matrix.bias[part]
                    for token in loop(size):
                        out[first + token, part] = sums[panel, token, Lanes()] * scale + bias


def embed(threads: Value, count: Value, table: Matrix, rows: Value, ids: Ref, out: Ref) -> None:
    format, width = table.format, block_columns(table.format)
    panels = table.panels.cast(block_type(format, lanes()), None, out.shape[1] // width)
    for token in parallel(real_tokens(count, ids), threads):
        row, weights = ids[token].clip(0, rows - 1), scratch(np.float32, lanes())
        scale = 1 if table.row_scales is None else table.row_scales[0, row]
        for block in loop(panels.shape[1]):
            for column, (vector,) in each_column(format, [panels[row // lanes(), block]]):
                weights[Lanes()] = vector
                out[token, block * width + column] = weights[row % lanes()] * scale
