"""The instruction sets of x86-64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import binding

from jaxinfer.cpu_kernels.isa.portable import Codes, InstructionSet, Sums, repeated
from jaxinfer.cpu_kernels.language import Lanes, Ref, Value, call, full, pinned

# LLVM's names for the instructions on 256 bits, and on 512.
_INTRINSICS = {
    "vpshufb": ("avx2.pshuf.b", "avx512.pshuf.b.512"),
    "vpmaddubsw": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "vpmaddwd": ("avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "vpdpbusd": ("avx512.vpdpbusd.256", "avx512.vpdpbusd.512"),
    "vdpbf16ps": ("avx512bf16.dpbf16ps.256", "avx512bf16.dpbf16ps.512"),
}


class Avx(InstructionSet):
    def instruction(self, name: str, result: Any, *operands: Value) -> Value:
        """`result` is the type of its elements."""
        intrinsic, like = _INTRINSICS[name][self.lanes > 8], full(0, np.int32).view(result)
        return call(f"llvm.x86.{intrinsic}", *operands, like=like)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        bytes = indices.view(np.uint8)
        return self.instruction("vpshufb", np.uint8, repeated(table, bytes), bytes).view(np.uint32)

    def keep(self, value: Value) -> Value:
        return pinned(value, "v")


class Pairwise(Avx):
    """With no dot product, neighbouring products are summed in int16, for as long as they fit."""

    widens_for_free = True

    @property
    def unpacked_tokens(self) -> int:
        return self.registers // 8

    def dot_panels(self, tokens: int) -> int:
        """The float sums may stay in memory."""
        return 4 if 8 * tokens <= self.registers else 2

    def code_shift(self, bits: int, tokens: int) -> int:
        return 2 ** (bits - 1) if bits in (5, 6) else 0

    def pairs(self, codes: Value, x: Value) -> Value:
        return self.instruction("vpmaddubsw", np.int16, codes.view(np.uint8), x.view(np.int8))

    def add_dots(
        self, sums: Sums, codes: Codes, bits: int, xs: Sequence[Ref], steps: range
    ) -> Sums:
        """A sum may wrap on its way, as it ends in range once the codes' shift is taken off."""
        shift, size = self.code_shift(bits, len(xs)), min(len(steps), 4 if bits == 6 else 8)
        for first in steps[::size]:
            part = 2 if size == 8 else first // 4
            negated = (self.keep(full(x["negated_pairs", part])) if shift else None for x in xs)
            starts = [0 if pairs is None else pairs.view(np.int16) * shift for pairs in negated]
            narrow: Sums = [list(starts) for _ in sums]
            for step in range(first, first + size):
                fours = [codes(panel, step) for panel in range(len(sums))]
                for token, x in enumerate(xs):
                    spread = self.spread(x, step)
                    for own, four in zip(narrow, fours, strict=True):
                        own[token] = self.keep(own[token] + self.pairs(four, spread))
            for own, totals in zip(sums, narrow, strict=True):
                for token, total in enumerate(totals):
                    ones = full(1, np.int16, total.size)
                    own[token] += self.instruction("vpmaddwd", np.int32, total, ones)
        return sums

    def store_wide(self, chunk: Ref, start: int, x: Value) -> None:
        """As int16. Of each four, the even ones come first."""
        order = np.arange(self.lanes).reshape(-1, 2, 2).swapaxes(1, 2).ravel()
        chunk.cast(np.int16, None)[Lanes(start)] = x.shuffle(order)

    def add_wide_dots(self, sums: Sums, codes: Codes, xs: Sequence[Ref], steps: range) -> Sums:
        for step in steps:
            for is_odd in (0, 1):
                fours = (codes(panel, step).view(np.uint16) for panel in range(len(sums)))
                twos = [four >> 8 if is_odd else four & 0xFF for four in fours]
                for token, x in enumerate(xs):
                    spread = self.spread(x, 2 * step + is_odd).view(np.int16)
                    for own, two in zip(sums, twos, strict=True):
                        more = self.instruction("vpmaddwd", np.int32, two, spread)
                        own[token] = self.keep(own[token] + more)
        return sums


class Avx2(Pairwise):
    def stream(self, weights: Ref, size: int, tokens: int) -> None:
        """Zen 3 finds the streams by itself, and gains a twentieth from only their last step."""
        weights.prefetch(256, size, level=1)


class Vnni(Avx):
    def stream(self, weights: Ref, size: int, tokens: int) -> None:
        """For one token, Zen 5 gains a twentieth from asking into L1. For eight it would lose."""
        if tokens == 1 and binding.get_host_cpu_name() == "znver5":
            weights.prefetch(1024, size, level=1)
        else:
            super().stream(weights, size, tokens)

    @property
    def unpacked_tokens(self) -> int:
        """With 32 registers, a tile has enough tokens to share the unpacking."""
        return self.dot_tokens if self.registers < 32 else 0

    def dot(self, sums: Any, codes: Value, x: Value, bits: int) -> Any:
        return self.instruction("vpdpbusd", np.int32, sums, codes.view(np.uint8), x.view(np.int8))


class Bfloat16(Vnni):
    multiplies_bfloat16 = True

    def dot_bfloat16(self, sums: Value, weights: Value, x: Value) -> Value:
        return self.instruction("vdpbf16ps", np.float32, sums, weights, x)


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_X86, _256, _512 = ("x86_64", "x86-64"), (8, 16), (16, 32)  # the last two: lanes and registers

SETS = [
    InstructionSet("portable", *_X86, (), 4, 16),
    Avx2("avx2", *_X86, _AVX2, *_256),
    Vnni("avxvnni", *_X86, (*_AVX2, "avxvnni"), *_256),
    Pairwise("avx512bw", *_X86, _AVX512, *_512),
    Vnni("avx512", *_X86, (*_AVX512, "avx512vnni"), *_512),
    Bfloat16("avx512bf16", *_X86, (*_AVX512, "avx512vnni", "avx512bf16"), *_512),
]
