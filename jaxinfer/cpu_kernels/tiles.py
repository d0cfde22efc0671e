"""The inner loop of a product: a band of weights times a few tokens, with the sums in registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

import numpy as np

from jaxinfer.cpu_kernels.inputs import CHUNK, CHUNK_COLUMNS, WIDE_CHUNK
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
    Block,
    IntegerBlock,
    Integers,
    block_columns,
    block_type,
    each_column,
    each_pair,
)
from jaxinfer.quant import Format

# A band is four panels, one from each quarter of the matrix. Consecutive bands then continue four
# long streams, and one core needs several streams to draw its full bandwidth.
BAND_PANELS = 4
# One long running sum would round each term to the size of a row's outliers, such as GPT-2's.
_RUN_COLUMNS = 64
FLOAT_TOKENS = 6

Sums = list[list[Var]]  # by panel and token


def takes_chunks(format: Format) -> TypeGuard[Integers]:
    """Whether its weights can meet rounded activations, whose sums are kept for each 16."""
    return isinstance(format, Integers) and (format.group == 16 or not format.group % CHUNK_COLUMNS)


def is_chunked(x: Ref) -> bool:
    return x.dtype in (CHUNK, WIDE_CHUNK)


def is_paired(x: Ref) -> bool:
    """Whether each of its elements is two bfloat16."""
    return x.dtype == np.uint32


def walk(format: Format, x: Ref) -> tuple[int, Callable[..., Iterator[tuple[Int, list[Value]]]]]:
    """The elements of x that a block meets, and the loop that gives the weights for each."""
    return (1, each_pair) if is_paired(x) else (block_columns(format), each_column)


def most_tokens(format: Format, x: Ref) -> int:
    if is_chunked(x):
        return instruction_set().dot_tokens
    return 4 if isinstance(format, Integers) else FLOAT_TOKENS


def run_blocks(format: Format) -> int:
    """How many are summed in float32 by themselves."""
    return max(1, _RUN_COLUMNS // block_columns(format))


def each_tile(x: Ref, most: int, out: Ref) -> Iterator[tuple[list[Int], list[Ref], Ref]]:
    """A loop that gives the numbers of some panels, each token's row, and their part of `out`."""
    for tokens in cases(x.shape[0], range(1, most + 1)):
        wide = 4 if 4 * tokens + 8 <= target().registers else 2
        count = instruction_set().dot_panels(tokens) if is_chunked(x) else wide
        for first in loop(0, BAND_PANELS, count):
            yield [first + n for n in range(count)], [x[t] for t in range(tokens)], out[first:]


@routine
def multiply_tile(format: Format, band: Ref, x: Ref, out: Ref) -> None:
    """Adds to out [panels, tokens, lanes]. band is [panels, bytes], and x may be rounded."""
    for numbers, rows, own in each_tile(x, most_tokens(format, x), out):
        panels = [band[n].cast(block_type(format, lanes()), None) for n in numbers]
        if is_chunked(x):
            _in_integers(format, panels, rows, own)
        else:
            in_floats(format, run_blocks(format), panels, rows, own, is_streamed=True)


def in_floats(
    format: Format,
    run: int,
    panels: Sequence[Ref],
    rows: Sequence[Ref],
    out: Ref,
    *,
    is_streamed: bool,
) -> None:
    (width, each), size = walk(format, rows[0]), panels[0].dtype.itemsize
    blocks, add = rows[0].shape[0] // width, _add_pair if is_paired(rows[0]) else _add_column
    for first in loop(0, blocks, run):
        sums = [[Var(full(0.0)) for _ in rows] for _ in panels]
        # LLVM must see that this cannot be empty, or it shuffles the sums among registers.
        for step in loop((blocks - first).clip(1, run)):
            n = first + step
            for panel in panels if is_streamed else ():
                instruction_set().stream(panel[n], size, len(rows))
            for column, weights in each(format, [panel[n] for panel in panels]):
                add(sums, weights, [row[n * width + column] for row in rows])
        for p, t in np.ndindex(len(panels), len(rows)):
            out[p, t, Lanes()] += sums[p][t]


def _add_column(sums: Sums, weights: Sequence[Value], xs: Sequence[Value]) -> None:
    for t, x in enumerate(map(full, xs)):
        for p, weight in enumerate(weights):
            sums[p][t] += weight * x


def _add_pair(sums: Sums, weights: Sequence[Value], xs: Sequence[Value]) -> None:
    for t, x in enumerate(map(full, xs)):
        for p, weight in enumerate(weights):
            sums[p][t].set(instruction_set().dot_bfloat16(sums[p][t], weight, x))


def running_sums(out: Ref, panels: int, tokens: int) -> Iterator[Sums]:
    """A loop of one turn, for adding to `out`: in registers, if the integer sums leave enough."""
    if 2 * panels * tokens + 4 > target().registers:
        yield [[Var.at(out[p, t]) for t in range(tokens)] for p in range(panels)]
        return
    yield (sums := [[Var(out[p, t, Lanes()]) for t in range(tokens)] for p in range(panels)])
    for p, t in np.ndindex(panels, tokens):
        out[p, t, Lanes()] = sums[p][t]


def _in_integers(format: Format, panels: Sequence[Ref], rows: Sequence[Ref], out: Ref) -> None:
    assert isinstance(format, Integers)
    per_block = format.block // CHUNK_COLUMNS
    share = panels[0].dtype.itemsize // per_block
    for sums in running_sums(out, len(panels), len(rows)):
        for n in loop(rows[0].shape[0] // per_block):
            blocks = [IntegerBlock(format, panel[n]) for panel in panels]
            for chunk in loop(per_block):
                for panel in panels:
                    weights = panel[n].cast(np.uint8, None)[chunk * share :]
                    instruction_set().stream(weights, share, len(rows))
                add_chunk(sums, blocks, [row[n * per_block + chunk] for row in rows], chunk)


def add_chunk(sums: Sums, blocks: Sequence[Block], xs: Sequence[Ref], chunk: Int) -> None:
    """That chunk of each panel's block, times each token's."""
    isa, bits, group = instruction_set(), blocks[0].bits, blocks[0].group
    is_whole, shift = group >= CHUNK_COLUMNS, isa.code_shift(bits, len(xs))

    def codes(panel: int, step: int) -> Value:
        return blocks[panel].codes(chunk, step)

    for start in range(0, CHUNK_COLUMNS, group):
        index = (chunk * CHUNK_COLUMNS + start) // group
        negated = [x["negated_sums", 2 if is_whole else start // 16] for x in xs]
        zeros = [block.levels(index)[1] - shift for block in blocks]
        offsets = [[full(its) * zero for its in negated] for zero in zeros]
        steps = range(start // 4, min(start + group, CHUNK_COLUMNS) // 4)
        if xs[0].dtype == WIDE_CHUNK:
            dots = isa.add_wide_dots(offsets, codes, xs, steps)
        else:
            dots = isa.add_dots(offsets, codes, bits, xs, steps)
        totals = {}
        for t, x in enumerate(xs):
            for p, block in enumerate(blocks):
                scale, _, minimum = block.levels(index)
                totals[p, t] = sums[p][t] + dots[p][t] * (scale * x["scale"])
                if minimum is not None:
                    totals[p, t] -= minimum * (x["sum"] if is_whole else -x["scale"] * negated[t])
        for (p, t), total in totals.items():  # last, as nothing could be loaded past a store
            sums[p][t].set(total)
