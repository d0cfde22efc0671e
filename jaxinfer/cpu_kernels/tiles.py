"""The inner loop of a product: a band of weights times a few tokens, with the sums in registers."""

from collections.abc import Sequence

import numpy as np

from jaxinfer.cpu_kernels.inputs import CHUNK, CHUNK_COLUMNS
from jaxinfer.cpu_kernels.isa import instruction_set
from jaxinfer.cpu_kernels.language import (
    Int,
    Lanes,
    Ref,
    Value,
    Var,
    cases,
    full,
    lanes,
    loop,
    routine,
    target,
)
from jaxinfer.cpu_kernels.panels import (
    IntegerBlock,
    Integers,
    block_columns,
    block_type,
    each_column,
)
from jaxinfer.quant import Format

# A band is four panels, one from each quarter of the matrix. Consecutive bands then continue four
# long streams, and one core needs several streams to draw its full bandwidth.
BAND_PANELS = 4
_PREFETCH_BYTES = 4096
# One long running sum would round each term to the size of a row's outliers, such as GPT-2's.
_RUN_COLUMNS = 64


def takes_int8(format: Format) -> bool:
    """Whether its weights can meet rounded activations, whose sums are kept for each 16."""
    return isinstance(format, Integers) and (format.group == 16 or not format.group % CHUNK_COLUMNS)


def most_tokens(format: Format, x: Ref) -> int:
    if x.dtype == CHUNK:
        return instruction_set().dot_tokens
    return 4 if isinstance(format, Integers) else 6


@routine
def multiply_tile(format: Format, band: Ref, x: Ref, out: Ref) -> None:
    """band is [panels, bytes], x has floats or chunks, and out is [panels, tokens, lanes]."""
    type, rounds = block_type(format, lanes()), x.dtype == CHUNK
    for tokens in cases(x.shape[0], range(1, most_tokens(format, x) + 1)):
        in_floats = 4 if 4 * tokens + 8 <= target().registers else 2
        count = instruction_set().dot_panels(tokens) if rounds else in_floats
        for first in loop(0, BAND_PANELS, count):
            panels = [band[first + n].cast(type, None) for n in range(count)]
            rows = [x[token] for token in range(tokens)]
            (_in_int8 if rounds else _in_float32)(format, panels, rows, out[first:])


def _zeros(panels: Sequence[Ref], rows: Sequence[Ref]) -> list[list[Var]]:
    return [[Var(full(0.0)) for _ in rows] for _ in panels]


def _in_float32(format: Format, panels: Sequence[Ref], rows: Sequence[Ref], out: Ref) -> None:
    width, size = block_columns(format), panels[0].dtype.itemsize
    blocks, run = rows[0].shape[0] // width, max(1, _RUN_COLUMNS // width)
    for p, t in np.ndindex(len(panels), len(rows)):
        out[p, t, Lanes()] = 0.0
    for first in loop(0, blocks, run):
        sums = _zeros(panels, rows)
        # LLVM must see that this cannot be empty, or it shuffles the sums among registers.
        for step in loop((blocks - first).clip(1, run)):
            n = first + step
            for panel in panels:
                panel[n].prefetch(_PREFETCH_BYTES, size)
            for column, weights in each_column(format, [panel[n] for panel in panels]):
                _add_column(sums, weights, [row[n * width + column] for row in rows])
        for p, t in np.ndindex(len(panels), len(rows)):
            out[p, t, Lanes()] += sums[p][t]


def _add_column(sums: list[list[Var]], weights: Sequence[Value], xs: Sequence[Value]) -> None:
    for t, x in enumerate(map(full, xs)):
        for p, weight in enumerate(weights):
            sums[p][t] += weight * x


def _in_int8(format: Format, panels: Sequence[Ref], rows: Sequence[Ref], out: Ref) -> None:
    assert isinstance(format, Integers)
    sums, per_block = _zeros(panels, rows), format.block // CHUNK_COLUMNS
    share = panels[0].dtype.itemsize // per_block
    for n in loop(rows[0].shape[0] // per_block):
        blocks = [IntegerBlock(format, panel[n]) for panel in panels]
        for chunk in loop(per_block):
            for panel in panels:
                panel[n].cast(np.uint8, None)[chunk * share :].prefetch(_PREFETCH_BYTES, share)
            xs = [row[n * per_block + chunk] for row in rows]
            for start in range(0, CHUNK_COLUMNS, format.group):
                _add_group(sums, blocks, xs, chunk, start, format.group)
    for p, t in np.ndindex(len(panels), len(rows)):
        out[p, t, Lanes()] = sums[p][t]


def _add_group(
    sums: list[list[Var]],
    blocks: Sequence[IntegerBlock],
    xs: Sequence[Ref],
    chunk: Int,
    start: int,
    group: int,
) -> None:
    """The columns of a chunk that share their levels, from `start` on."""
    isa, bits, is_whole = instruction_set(), blocks[0].bits, group >= CHUNK_COLUMNS
    index = (chunk * CHUNK_COLUMNS + start) // group
    negated = [x["negated_sums", 2 if is_whole else start // 16] for x in xs]
    zeros = [block.levels(index)[1] - isa.code_shift(bits, len(xs)) for block in blocks]

    def codes(panel: int, step: int) -> Value:
        return blocks[panel].codes(chunk, start // 4 + step)

    offsets = [[full(its) * zero for its in negated] for zero in zeros]
    columns = slice(start, min(start + group, CHUNK_COLUMNS))
    dots = isa.add_dots(offsets, codes, bits, [x["codes", columns] for x in xs])
    for p, block in enumerate(blocks):
        scale, _, minimum = block.levels(index)
        for t, x in enumerate(xs):
            sums[p][t] += dots[p][t] * (scale * x["scale"])
            if minimum is not None:
                sums[p][t] -= minimum * (x["sum"] if is_whole else -x["scale"] * negated[t])
