"""A band times many tokens. A slice of its weights is unpacked once, and stays in the cache.

The sums are made in the same order as for a few tokens, so the results are the very same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer.cpu_kernels.inputs import CHUNK_COLUMNS
from jaxinfer.cpu_kernels.isa import instruction_set
from jaxinfer.cpu_kernels.language import (
    Int,
    Lanes,
    Ref,
    Value,
    even_tiles,
    lanes,
    loop,
    minimum,
    routine,
    scratch,
)
from jaxinfer.cpu_kernels.panels import (
    IntegerBlock,
    Integers,
    block_columns,
    block_type,
    code_bits,
    zero_of,
)
from jaxinfer.cpu_kernels.tiles import (
    BAND_PANELS,
    FLOAT_TOKENS,
    add_chunk,
    each_tile,
    in_floats,
    is_chunked,
    is_paired,
    run_blocks,
    running_sums,
    walk,
)
from jaxinfer.quant import Affine, Floats, Format

_PREFETCH_BYTES = 4096
_INTEGER_COLUMNS, _FLOAT_COLUMNS, _WIDEST_BLOCK = 256, 128, 512  # of a slice


def is_worth_unpacking(format: Format, x: Ref) -> bool:
    if block_columns(format) > _WIDEST_BLOCK:
        return False
    if not is_chunked(x):
        return not isinstance(format, Floats)  # which take one instruction
    is_packed = not (isinstance(format, Affine) and format.bits == 8)
    return is_packed and instruction_set().unpacked_tokens > 0


@dataclass(frozen=True)
class _Bytes:
    """The format of a chunk that is unpacked: a byte for each code, and levels in 32 bits."""

    bits: int
    group: int
    zero: int | None  # if it is the same throughout
    has_min: bool

    @staticmethod
    def of(format: Integers) -> "_Bytes":
        has_zeros = isinstance(format, Affine) and format.zero_points
        has_min = isinstance(format, Affine) and format.has_min and not has_zeros
        group = min(format.group, CHUNK_COLUMNS)
        return _Bytes(code_bits(format), group, None if has_zeros else zero_of(format), has_min)

    @property
    def type(self) -> np.dtype[Any]:
        shape = CHUNK_COLUMNS // self.group, lanes()
        fields = [("codes", np.uint32, (CHUNK_COLUMNS // 4, lanes())), ("scale", np.float32, shape)]
        fields += [("zero", np.int32, shape)] * (self.zero is None)
        return np.dtype(fields + [("min", np.float32, shape)] * self.has_min)


class _Chunk:
    """A `Block` in that format."""

    def __init__(self, format: _Bytes, memory: Ref) -> None:
        self.bits, self.group, self._zero = format.bits, format.group, format.zero
        self._memory, self._names = memory, memory.dtype.names or ()

    def codes(self, chunk: Int, step: int) -> Value:
        return self._memory["codes", step, Lanes()]

    def levels(self, group: Int) -> tuple[Value, Any, Value | None]:
        own = {name: self._memory[name, group, Lanes()] for name in self._names[1:]}
        return own["scale"], own.get("zero", self._zero), own.get("min")

    def fill(self, block: IntegerBlock, chunk: Int) -> None:
        for step in range(CHUNK_COLUMNS // 4):
            self._memory["codes", step, Lanes()] = block.codes(chunk, step)
        for n, start in enumerate(range(0, CHUNK_COLUMNS, self.group)):
            levels = block.levels((chunk * CHUNK_COLUMNS + start) // block.group)
            for name, level in zip(("scale", "zero", "min"), levels, strict=True):
                if level is not None and name in self._names:
                    self._memory[name, n, Lanes()] = level


@routine
def multiply_unpacked(format: Format, band: Ref, x: Ref, out: Ref) -> None:
    """As `multiply_tile`, for any number of tokens."""
    panels = [band[n].cast(block_type(format, lanes()), None) for n in range(BAND_PANELS)]
    (_in_integers if is_chunked(x) else _in_floats)(format, panels, x, out)


def _each_slice(panels: list[Ref], x: Ref, each: int, most: int) -> Iterator[tuple[list[Ref], Ref]]:
    """A loop that gives each slice's blocks, and its part of x, which has `each` to a block."""
    blocks = x.shape[1] // each
    for first in loop(0, blocks, most):
        last = minimum(blocks, first + most)
        yield [panel[first:last] for panel in panels], x[:, first * each : last * each]


def _in_integers(format: Any, panels: list[Ref], x: Ref, out: Ref) -> None:
    each, most = format.block // CHUNK_COLUMNS, max(1, _INTEGER_COLUMNS // format.block)
    unpacked, share = _Bytes.of(format), panels[0].dtype.itemsize // each
    chunks = scratch(unpacked.type, most * each, BAND_PANELS)
    for blocks, part in _each_slice(panels, x, each, most):
        for n in loop(blocks[0].shape[0]):
            for chunk in loop(each):
                for p, panel in enumerate(blocks):
                    panel[n].cast(np.uint8, None)[chunk * share :].prefetch(_PREFETCH_BYTES, share)
                    own = _Chunk(unpacked, chunks[n * each + chunk, p])
                    own.fill(IntegerBlock(format, panel[n]), chunk)
        _multiply_chunks(unpacked, chunks, part, out)


@routine
def _multiply_chunks(format: _Bytes, chunks: Ref, x: Ref, out: Ref) -> None:
    most = instruction_set().unpacked_tokens
    for first, size in even_tiles(x.shape[0], most):
        for numbers, rows, own in each_tile(x[first : first + size], most, out[:, first:]):
            for sums in running_sums(own, len(numbers), len(rows)):
                for n in loop(x.shape[1]):
                    blocks = [_Chunk(format, chunks[n, p]) for p in numbers]
                    add_chunk(sums, blocks, [row[n] for row in rows], 0)


def _in_floats(format: Format, panels: list[Ref], x: Ref, out: Ref) -> None:
    width, each = walk(format, x)
    run = run_blocks(format) * width
    columns = max(1, _FLOAT_COLUMNS // run) * run
    weights = scratch(x.dtype, BAND_PANELS, columns, lanes())
    for blocks, part in _each_slice(panels, x, width, columns // width):
        for n in loop(blocks[0].shape[0]):
            for panel in blocks:
                panel[n].prefetch(_PREFETCH_BYTES, panel.dtype.itemsize)
            for column, vectors in each(format, [panel[n] for panel in blocks]):
                for p, vector in enumerate(vectors):
                    weights[p, n * width + column, Lanes()] = vector
        _multiply_floats(run, weights, part, out)


@routine
def _multiply_floats(run: int, weights: Ref, x: Ref, out: Ref) -> None:
    format = Floats("bfloat16" if is_paired(x) else "float32")
    for first, size in even_tiles(x.shape[0], FLOAT_TOKENS):
        for numbers, rows, own in each_tile(x[first : first + size], FLOAT_TOKENS, out[:, first:]):
            panels = [weights[n].cast(block_type(format, lanes()), None) for n in numbers]
            in_floats(format, run, panels, rows, own, is_streamed=False)
