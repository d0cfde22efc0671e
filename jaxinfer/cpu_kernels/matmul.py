"""Products with weight matrices, and reading rows out of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.cpu_kernels.inputs import (
    ROUNDED,
    Precision,
    add_rows,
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
from jaxinfer.cpu_kernels.tiles import BAND_PANELS, most_tokens, multiply_tile
from jaxinfer.cpu_kernels.unpacking import is_worth_unpacking, multiply_unpacked
from jaxinfer.quant import Format

TASK_TOKENS = 48  # which stay in a core's cache while it goes through the bands
_PART_COLUMNS = 2048


class Matrix(NamedTuple):
    """A stack of them, which is of one unless they are experts."""

    format: Format
    precision: Precision
    panels: Any  # [experts, the panels of a band, bands, bytes]
    row_scales: Any  # [experts, rows], or None
    bias: Any  # likewise


class Input(NamedTuple):
    floats: Any  # [tokens, columns]
    rounded: Mapping[Precision, Any]  # [tokens, bytes], for each that a product is to use

    def round(self, token: Int, columns: slice = slice(0, None)) -> None:
        for precision in self.rounded:
            out = self.in_precision(precision)[token, columns.start // ROUNDED[precision][1] :]
            round_row(self.floats[token, columns], precision, out)

    def in_precision(self, precision: Precision) -> Ref:
        if precision == "float32":
            return self.floats
        (tokens, columns), (type, width) = self.floats.shape, ROUNDED[precision]
        return self.rounded[precision].cast(type, tokens, columns // width)


class Norm(NamedTuple):
    plus: Any  # is added first, unless it is None
    weight: Any
    epsilon: Any
    out: Any

    def __call__(self, x: Ref, token: Int) -> None:
        if self.plus is not None:
            add_rows([x[token], self.plus[token]], self.out[token])
            x = self.out
        normalize_row(x[token], self.weight, self.epsilon, self.out[token])


class Gate(NamedTuple):
    activation: str
    up: Any
    limit: Any
    shift: Any
    out: Any

    def __call__(self, x: Ref, token: Int, columns: slice) -> None:
        gate, up, out = (array[token, columns] for array in (x, self.up, self.out))
        gate_row(self.activation, gate, up, self.limit, self.shift, out)


def project(
    threads: Value,
    count: Value,
    x: Ref,
    first: Norm | Gate | None,
    rounded: Mapping[Precision, Ref],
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
    threads: Value, count: Value, x: Ref, stack: Matrix, rounded: Mapping[Precision, Ref], out: Ref
) -> None:
    """x is [heads, tokens, columns], and each head has a matrix of the stack to itself."""
    (heads, tokens, columns), count = x.shape, real_tokens(count, x[0])
    ready = prepare(
        threads, heads * tokens, x.cast(x.dtype, heads * tokens, columns), None, rounded
    )
    product = stack, out.cast(out.dtype, heads * tokens, out.shape[2])
    multiply(threads, ready, [product], heads, lambda n: (n * tokens, n * tokens + count, n))


def prepare(
    threads: Value,
    count: Value,
    x: Ref,
    first: Norm | Gate | None,
    rounded: Mapping[Precision, Ref],
) -> Input:
    ready = Input(x if first is None else first.out, rounded)
    if isinstance(first, Norm):
        for token in parallel_rows(count, x.shape[1], threads):
            first(x, token)
            ready.round(token)
    elif first is not None or rounded:  # the threads share even one token
        parts = ceil_div(x.shape[1], _PART_COLUMNS)
        for n in parallel_rows(count * parts, minimum(x.shape[1], _PART_COLUMNS), threads):
            start = n % parts * _PART_COLUMNS
            columns = slice(start, minimum(x.shape[1], start + _PART_COLUMNS))
            if first is not None:
                first(x, n // parts, columns)
            ready.round(n // parts, columns)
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
                tokens = x.in_precision(matrix.precision)[begin:end]
                _multiply_band(matrix, expert, band, tokens, out[begin:end])
            band -= matrix.panels.shape[2]


@routine
def _multiply_band(matrix: Matrix, expert: Value, band: Value, x: Ref, out: Ref) -> None:
    def in_tiles(most: int, add_products: Callable[..., None]) -> None:
        sums = scratch(np.float32, BAND_PANELS, most, lanes())
        for first, size in even_tiles(x.shape[0], most):
            tokens = slice(first, first + size)
            for token in loop(size):
                for panel in range(BAND_PANELS):
                    out.at(first + token, _first_row(matrix, band, panel)).prefetch(to_write=True)
                    sums[panel, token, Lanes()] = 0.0
            add_products(matrix.format, matrix.panels[expert, :, band], x[tokens], sums)
            _store(matrix, expert, band, sums, out[tokens])

    most, unpacks = most_tokens(matrix.format, x), is_worth_unpacking(matrix.format, x)
    with when(x.shape[0] <= most if unpacks else True):
        in_tiles(most, multiply_tile)
    if unpacks:
        with when(x.shape[0] > most):
            in_tiles(TASK_TOKENS, multiply_unpacked)


def _first_row(matrix: Matrix, band: Value, panel: Int) -> Value:
    return (panel * matrix.panels.shape[2] + band) * lanes()


def _store(matrix: Matrix, expert: Value, band: Value, sums: Ref, out: Ref) -> None:
    for panel in loop(BAND_PANELS):
        row = _first_row(matrix, band, panel)
        left = out.shape[1] - row
        # On some CPUs, a store is slow if it has a mask.
        for part, is_so in (Lanes(row), left >= lanes()), (Lanes(row, left), left < lanes()):
            with when(is_so):
                scale = 1 if matrix.row_scales is None else matrix.row_scales[expert, part]
                bias = 0 if matrix.bias is None else matrix.bias[expert, part]
                for token in loop(out.shape[0]):
                    out[token, part] = sums[panel, token, Lanes()] * scale + bias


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
