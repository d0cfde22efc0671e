"""The instruction sets of 64-bit Arm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfer.cpu_kernels.isa.portable import Codes, InstructionSet, Sums, repeated
from jaxinfer.cpu_kernels.language import Lanes, Ref, Value, call, full


class DotProd(InstructionSet):
    def dot(self, sums: Any, codes: Value, x: Value, bits: int) -> Any:
        signed = (codes ^ 0x80808080 if bits == 8 else codes).view(np.int8)
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, signed, x.view(np.int8), like=sums)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        bytes = indices.view(np.uint8)
        found = call("llvm.aarch64.neon.tbl1.v16i8", repeated(table, bytes), bytes, like=bytes)
        return found.view(np.uint32)

    @property
    def dot_tokens(self) -> int:
        return 4

    def code_shift(self, bits: int, tokens: int) -> int:
        return 128 if bits == 8 else 0

    def spread(self, x: Ref, step: int) -> Value:
        """One load serves four steps, as `sdot` can name a lane."""
        return x.cast(np.int32, None)[Lanes(step // 4 * 4)].shuffle([step % 4] * 4)


class I8mm(DotProd):
    """`usmmla` multiplies two rows of eight codes by two tokens of eight int8."""

    _FEWEST_PAIRED = 4  # below that, rearranging costs more than it saves

    @property
    def dot_tokens(self) -> int:
        return 8

    def code_shift(self, bits: int, tokens: int) -> int:
        return super().code_shift(bits, tokens) if tokens < self._FEWEST_PAIRED else 0

    def add_dots(
        self, sums: Sums, codes: Codes, bits: int, xs: Sequence[Ref], steps: range
    ) -> Sums:
        if len(xs) < self._FEWEST_PAIRED:
            return super().add_dots(sums, codes, bits, xs, steps)
        rows = [x.cast(np.int32, None) for x in (*xs, xs[-1])]
        for panel, own in enumerate(sums):
            # For each pair of tokens, the products with rows 0 and 1, and with rows 2 and 3.
            squares = [[full(0, np.int32)] * 2 for _ in xs[::2]]
            for step in steps[::2]:
                first, second, half = codes(panel, step), codes(panel, step + 1), step % 4
                halves = [first.shuffle([n, n + 4, n + 1, n + 5], second) for n in (0, 2)]
                for pair, square in enumerate(squares):
                    one, other = (row[Lanes(step - half)] for row in rows[2 * pair :][:2])
                    both = one.shuffle([half, half + 1, half + 4, half + 5], other)
                    square[:] = map(self._multiply, square, halves, [both] * 2)
            for token in range(len(xs)):
                upper, lower = squares[token // 2]
                own[token] += upper.shuffle(np.arange(token % 2, 8, 2), lower)
        return sums

    @staticmethod
    def _multiply(sums: Value, codes: Value, x: Value) -> Value:
        operands = codes.view(np.uint8), x.view(np.int8)
        return call("llvm.aarch64.neon.usmmla.v4i32.v16i8", sums, *operands, like=sums)


SETS = [
    InstructionSet("portable", "aarch64", "generic", (), lanes=4, registers=16),
    DotProd("dotprod", "aarch64", "neoverse-n1", ("dotprod",), lanes=4, registers=32),
    I8mm("i8mm", "aarch64", "neoverse-n1", ("dotprod", "i8mm"), lanes=4, registers=32),
]
