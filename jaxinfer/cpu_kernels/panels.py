"""How a weight matrix lies in memory: the layout, and the packing and reading that follow from it.

A matrix is cut into panels of as many rows as a vector has lanes, and a panel into blocks of
columns. A block has the parts that the format declares, with the rows interleaved, so that every
load gives one number for each row and no sum crosses lanes.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.cpu_kernels.isa import instruction_set
from jaxinfer.cpu_kernels.language import Int, Lanes, Ref, Value, constant, loop
from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Format, Table, Tensor, bitplanes
from jaxinfer.quant.minifloats import from_e4m3
from jaxinfer.quant.tensor import flat_shape

ROW_PADDING = 64  # a whole band, on every instruction set

Integers: TypeAlias = Affine | Table | NVFP4


def fits_bfloat16(format: Format) -> bool:
    """But for a scale of each row."""
    return format.name in ("bfloat16", "fp8")


def block_columns(format: Format) -> int:
    """A lane holds two bfloat16, as a shift or a mask then makes either a float32."""
    return 2 if fits_bfloat16(format) else format.block


@cache
def block_type(format: Format, lanes: int) -> np.dtype[Any]:
    """A field of [elements, lanes] for each part."""
    parts = format.parts((1, block_columns(format)))
    parts.pop("row_scales", None)
    if format.name == "bfloat16":
        parts["values"] = ShapeDtypeStruct((1, 1), np.uint32)
    return np.dtype([(name, part.dtype, (part.size, lanes)) for name, part in parts.items()])


def layout(format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
    """The panels, and any row scales."""
    rows, columns = shape = flat_shape(shape, ROW_PADDING)
    blocks = (rows + -rows % ROW_PADDING) * (columns // block_columns(format))
    apart = {name: part for name, part in format.parts(shape).items() if name == "row_scales"}
    panels = ShapeDtypeStruct((blocks * block_type(format, 1).itemsize,), np.uint8)
    return apart | {"panels": panels}


def pack(matrix: Tensor, lanes: int, out: NDArray[np.uint8]) -> None:
    """Writes the panels into zeroed `out`."""
    (rows, columns), type = matrix.shape, block_type(matrix.format, lanes)
    blocks, whole = (
        out.view(type).reshape(-1, columns // block_columns(matrix.format)),
        rows // lanes,
    )
    for name in type.names or ():
        bits = f"u{type[name].base.itemsize}"
        into = np.moveaxis(blocks[name].view(bits), 3, 1)  # [panel, row, block, element]
        part = np.ascontiguousarray(matrix.parts[name]).view(bits).reshape(rows, *into.shape[2:])
        into[:whole] = part[: whole * lanes].reshape(whole, *into.shape[1:])
        into[whole : whole + 1, : rows % lanes] = part[whole * lanes :]


def code_bits(format: Integers) -> int:
    """A code of a table becomes its entry there, raised to be positive."""
    if isinstance(format, Affine):
        return format.bits
    bits = max(map(abs, format.values)).bit_length() + 1
    return 8 if bits == 7 else bits  # whose sums overflow an int16 as soon


def zero_of(format: Integers) -> int:
    return format.zero if isinstance(format, Affine) else 2 ** (code_bits(format) - 1)


class Block(Protocol):
    """In a kernel, a block whose weights are `scale * (code - zero) - min`, with unsigned codes."""

    bits: int
    group: int

    def levels(self, group: Int) -> tuple[Value, Any, Value | None]:
        """A group's scale, zero and min."""

    def codes(self, chunk: Int, step: int) -> Value:
        """Four columns of a chunk of 32, as the four bytes of each lane."""


class IntegerBlock:
    """A `Block`, as its format stores it."""

    def __init__(self, format: Integers, block: Ref) -> None:
        self._format, self._block = format, block
        self.bits, self.group, self._zero = code_bits(format), format.group, zero_of(format)
        self._table = (
            None if isinstance(format, Affine) else [v + self._zero for v in format.values]
        )

    def levels(self, group: Int) -> tuple[Value, Any, Value | None]:
        groups, parts = self._format.block // self._format.group, {}
        for name in set(self._block.dtype.names or ()) - {"codes"}:
            part = self._block[name]
            parts[name] = part[group if part.shape[0] == groups else 0, Lanes()]
        scale, minimum = self._format.levels(parts)
        if "zeros" in parts:
            return scale, parts["zeros"].astype(np.int32), None
        return scale, self._zero, minimum

    def codes(self, chunk: Int, step: Int) -> Value:
        stored, codes = 4 if self._table else self.bits, []
        for width, start, word, shift in bitplanes.places(stored, step):
            plane = self._block["codes", chunk * stored + word, Lanes()]
            codes.append(
                (plane >> constant(shift, np.uint32) & 0x01010101 * (2**width - 1)) << start
            )
        joined = codes[0] | codes[-1]
        return instruction_set().look_up(self._table, joined) if self._table else joined


def each_column(format: Format, blocks: Sequence[Ref]) -> Iterator[tuple[Int, list[Value]]]:
    """In a kernel, a loop over a block's columns, with their float32 weights in several panels."""
    if isinstance(format, Floats):
        words = [block["values", 0, Lanes()] for block in blocks]
        if format.name == "bfloat16":
            yield 0, [(pair << 16).view(np.float32) for pair in words]
            yield 1, [(pair & 0xFFFF0000).view(np.float32) for pair in words]
        else:
            yield 0, [word.astype(np.float32) for word in words]
    elif isinstance(format, Float8):
        scales = [block["scales", 0, Lanes()] if format.group else 1 for block in blocks]
        for column in loop(format.block) if format.group else range(2):
            values = (from_e4m3(block["codes", column, Lanes()]) for block in blocks)
            yield column, [value * scale for value, scale in zip(values, scales, strict=True)]
    else:
        yield from _integer_columns(format, [IntegerBlock(format, block) for block in blocks])


def each_pair(format: Format, blocks: Sequence[Ref]) -> Iterator[tuple[Int, list[Value]]]:
    """Likewise for one that `fits_bfloat16`, with two of those in each lane."""
    if isinstance(format, Floats):
        yield 0, [block["values", 0, Lanes()] for block in blocks]
        return
    (_, evens), (_, odds) = each_column(format, blocks)
    yield 0, [a.view(np.uint32) >> 16 | b.view(np.uint32) for a, b in zip(evens, odds, strict=True)]


def _integer_columns(
    format: Integers, blocks: Sequence[IntegerBlock]
) -> Iterator[tuple[Int, list[Value]]]:
    for group in loop(format.block // format.group):
        levels = [block.levels(group) for block in blocks]
        for first in loop(group * format.group, (group + 1) * format.group, 4):
            place = first // bitplanes.CHUNK, first % bitplanes.CHUNK // 4
            fours = [block.codes(*place) for block in blocks]
            for byte in range(4):
                codes = ((four >> 8 * byte & 0xFF).view(np.int32) for four in fours)
                yield first + byte, list(map(_weight, codes, levels))


def _weight(code: Value, levels: tuple[Value, Any, Value | None]) -> Value:
    scale, zero, minimum = levels
    return scale * (code - zero) if minimum is None else scale * code - minimum
