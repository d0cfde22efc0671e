"""The few primitives in which instruction sets differ, as any 64-bit CPU can run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxinfer.cpu_kernels.language import Lanes, Ref, Target, Value, call, constant, full

Codes = Callable[[int, int], Value]  # of a panel and a step: four unsigned bytes in each lane
Sums = list[list[Any]]  # by panel and token


@dataclass(frozen=True)
class InstructionSet(Target):
    # Whether 8-bit weights meet 16-bit activations as quickly as 8-bit ones.
    widens_for_free: ClassVar[bool] = False
    multiplies_bfloat16: ClassVar[bool] = False

    def dot(self, sums: Any, codes: Value, x: Value, bits: int) -> Any:
        """Adds to each lane the four products of its codes of so many bits and its int8 of x."""
        codes, x = codes.view(np.uint16), x.view(np.int16)
        even = (codes & 0xFF).view(np.int16) * (x << 8 >> 8)
        odd = (codes >> 8).view(np.int16) * (x >> 8)
        for pairs in (even, odd) if bits == 8 else (even + odd,):
            sums += (pairs.view(np.int32) << 16 >> 16) + (pairs.view(np.int32) >> 16)
        return sums

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replaces each byte, which is below 16."""
        bytes = indices.view(np.uint8)
        found = [full(entry, np.uint8, bytes.size) for entry in table]
        for bit in (1, 2, 4, 8):
            is_set = bytes & bit != 0
            found = list(map(is_set.select, found[1::2], found[::2]))
        return found[0].view(np.uint32)

    def pause(self) -> None:
        """Tells the core that this thread is only waiting."""
        if self.architecture == "x86_64":
            call("llvm.x86.sse2.pause")
        elif self.architecture == "aarch64":
            call("llvm.aarch64.hint", np.int32(1))  # yield

    def keep(self, value: Value) -> Value:
        """The same, but LLVM may not regroup or reorder the sums that it is part of."""
        return value

    def stream(self, weights: Ref, size: int, tokens: int) -> None:
        """Asks ahead for weights that are read once. On Zen 4, asking into L1 costs a fifth."""
        weights.prefetch(4096, size)

    @property
    def unpacked_tokens(self) -> int:
        """`dot_tokens`, for weights that are unpacked once. It is 0 if that gains nothing."""
        return 0

    @property
    def dot_tokens(self) -> int:
        """The most that `add_dots` has registers for."""
        return 6 if self.registers == 32 else 4

    def dot_panels(self, tokens: int) -> int:
        """Each panel needs a float and an integer sum for each token."""
        return 4 if 8 * tokens + 8 <= self.registers else 2

    def code_shift(self, bits: int, tokens: int) -> int:
        """What `add_dots` takes off each code, if it wants them signed."""
        return 0

    def add_dots(
        self, sums: Sums, codes: Codes, bits: int, xs: Sequence[Ref], steps: range
    ) -> Sums:
        """The products of each panel's codes with each token's chunk, four columns at a step."""
        for step in steps:
            fours = [codes(panel, step) for panel in range(len(sums))]
            for token, x in enumerate(xs):
                spread = self.spread(x, step)
                for own, four in zip(sums, fours, strict=True):
                    own[token] = self.dot(own[token], four, spread, bits)
        return sums

    def spread(self, x: Ref, step: int) -> Value:
        return full(x.cast(np.int32, None)[step])

    def store_wide(self, chunk: Ref, start: int, x: Value) -> None:
        """Activations of 15 bits, for `add_wide_dots`: an int8, plus 128 times another."""
        high, planes = x + 64 >> 7, chunk.cast(np.int8, 2, 32)
        planes[0, Lanes(start)], planes[1, Lanes(start)] = x - (high << 7), high

    def add_wide_dots(self, sums: Sums, codes: Codes, xs: Sequence[Ref], steps: range) -> Sums:
        """`add_dots`, for codes of 8 bits."""
        zeros = [[full(0, np.int32)] * len(xs) for _ in sums]
        highs = self.add_dots(zeros, codes, 8, [x.cast(np.int8, 2, 32)[1] for x in xs], steps)
        for own, high in zip(sums, highs, strict=True):
            own[:] = [total + (more << 7) for total, more in zip(own, high, strict=True)]
        return self.add_dots(sums, codes, 8, xs, steps)

    def dot_bfloat16(self, sums: Value, weights: Value, x: Value) -> Value:
        """Adds to each lane the products of its two pairs, if it `multiplies_bfloat16`."""
        raise NotImplementedError


def repeated(table: Sequence[int], like: Value) -> Value:
    return constant(np.resize(table, like.size), np.uint8)
