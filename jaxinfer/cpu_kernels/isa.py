"""The instruction sets: the few primitives in which they differ, and which of them a CPU runs."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice
from typing import Any, cast

import numpy as np
from llvmlite import binding

from jaxinfer.cpu_kernels.language import Lanes, Ref, Target, Value, call, constant, full, target
from jaxinfer.errors import ConfigError

Codes = Callable[[int, int], Value]  # of a panel and a step: four unsigned bytes in each lane
Sums = list[list[Any]]  # by panel and token


@dataclass(frozen=True)
class InstructionSet(Target):
    """As it stands, it needs nothing that a 64-bit CPU may lack."""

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

    @property
    def dot_tokens(self) -> int:
        """The most that `add_dots` has registers for."""
        return 6 if self.registers == 32 else 4

    def dot_panels(self, tokens: int) -> int:
        """Each panel needs a float and an integer sum for each token."""
        return 4 if 8 * tokens + 8 <= self.registers else 2

    def code_shift(self, bits: int, tokens: int) -> int:
        """What `add_dots` takes off each code, if its instruction wants them signed."""
        return 0

    def add_dots(self, sums: Sums, codes: Codes, bits: int, xs: Sequence[Ref]) -> Sums:
        """The products of each panel's codes with each token's 16 or 32 int8, four at a step."""
        for step in range(xs[0].shape[0] // 4):
            fours = [codes(panel, step) for panel in range(len(sums))]
            for token, x in enumerate(xs):
                spread = self.spread(x, step)
                for own, four in zip(sums, fours, strict=True):
                    own[token] = self.dot(own[token], four, spread, bits)
        return sums

    def spread(self, x: Ref, step: int) -> Value:
        return full(x.cast(np.int32, None)[step])


def _repeated(table: Sequence[int], like: Value) -> Value:
    return constant(np.resize(table, like.size), np.uint8)


class Avx2(InstructionSet):
    """With few registers, one panel's codes stay in them while the tokens go by."""

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        bytes = indices.view(np.uint8)
        found = call("llvm.x86.avx2.pshuf.b", _repeated(table, bytes), bytes, like=bytes)
        return found.view(np.uint32)

    @property
    def dot_tokens(self) -> int:
        return 8

    def dot_panels(self, tokens: int) -> int:
        return 4 if tokens == 1 else 1

    def code_shift(self, bits: int, tokens: int) -> int:
        return 128 if bits == 8 else 0

    def add_dots(self, sums: Sums, codes: Codes, bits: int, xs: Sequence[Ref]) -> Sums:
        steps, run = xs[0].shape[0] // 4, max(1, 128 >> bits)  # so many can be summed in int16
        for panel, own in enumerate(sums):
            fours = [codes(panel, step).view(np.int8) for step in range(steps)]
            for token, x in enumerate(xs):
                pairs = (self._pairs(four, self.spread(x, n), bits) for n, four in enumerate(fours))
                for _ in range(0, steps, run):
                    total = reduce(Value.__add__, islice(pairs, run))
                    ones = full(1, np.int16, total.size)
                    own[token] += call("llvm.x86.avx2.pmadd.wd", total, ones, like=own[token])
        return sums

    @staticmethod
    def _pairs(codes: Value, x: Value, bits: int) -> Value:
        """The sums of neighbouring products, in int16."""
        x = x.view(np.int8)
        if bits == 8:  # two such products could overflow, so x takes the sign of each code
            codes ^= 0x80
            x = call("llvm.x86.avx2.psign.b", x, codes, like=x)
            codes = (codes < 0).select(-codes, codes)
        return call("llvm.x86.avx2.pmadd.ub.sw", codes, x, like=x.view(np.int16))


class Avx512(InstructionSet):
    def dot(self, sums: Any, codes: Value, x: Value, bits: int) -> Any:
        operands = codes.view(np.uint8), x.view(np.int8)
        return call("llvm.x86.avx512.vpdpbusd.512", sums, *operands, like=sums)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        bytes = indices.view(np.uint8)
        found = call("llvm.x86.avx512.pshuf.b.512", _repeated(table, bytes), bytes, like=bytes)
        return found.view(np.uint32)


class DotProd(InstructionSet):
    def dot(self, sums: Any, codes: Value, x: Value, bits: int) -> Any:
        signed = (codes ^ 0x80808080 if bits == 8 else codes).view(np.int8)
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, signed, x.view(np.int8), like=sums)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        bytes = indices.view(np.uint8)
        found = call("llvm.aarch64.neon.tbl1.v16i8", _repeated(table, bytes), bytes, like=bytes)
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

    def add_dots(self, sums: Sums, codes: Codes, bits: int, xs: Sequence[Ref]) -> Sums:
        if len(xs) < self._FEWEST_PAIRED:
            return super().add_dots(sums, codes, bits, xs)
        rows = [x.cast(np.int32, None) for x in (*xs, xs[-1])]
        for panel, own in enumerate(sums):
            # For each pair of tokens, the products with rows 0 and 1, and with rows 2 and 3.
            squares = [[full(0, np.int32)] * 2 for _ in xs[::2]]
            for step in range(0, xs[0].shape[0] // 4, 2):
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


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Slowest first.
INSTRUCTION_SETS = {
    "x86_64": [
        InstructionSet("portable", "x86_64", "x86-64", (), lanes=4, registers=16),
        Avx2("avx2", "x86_64", "x86-64", _AVX2, lanes=8, registers=16),
        Avx512("avx512", "x86_64", "x86-64", _AVX512, lanes=16, registers=32),
    ],
    "aarch64": [
        InstructionSet("portable", "aarch64", "generic", (), lanes=4, registers=16),
        DotProd("dotprod", "aarch64", "neoverse-n1", ("dotprod",), lanes=4, registers=32),
        I8mm("i8mm", "aarch64", "neoverse-n1", ("dotprod", "i8mm"), lanes=4, registers=32),
    ],
}


def instruction_set() -> InstructionSet:
    """That which is being compiled for."""
    return cast(InstructionSet, target())


def host_architecture() -> str:
    return platform.machine().replace("arm64", "aarch64")


@cache
def host_features() -> tuple[str, ...]:
    """LLVM does not detect the two that we use of Arm's."""
    if host_architecture() != "aarch64":
        return tuple(name for name, has in sorted(binding.get_host_cpu_features().items()) if has)
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        found = [_sysctl(libc, f"hw.optional.arm.FEAT_{name}") for name in ("DotProd", "I8MM")]
    else:  # bits of AT_HWCAP and AT_HWCAP2
        found = [libc.getauxval(16) & 1 << 20, libc.getauxval(26) & 1 << 13]
    return tuple(name for name, has in zip(["dotprod", "i8mm"], found, strict=True) if has)


def _sysctl(libc: ctypes.CDLL, name: str) -> int:
    value, size = ctypes.c_int(0), ctypes.c_size_t(4)
    libc.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value


def available() -> list[InstructionSet]:
    """Those that this CPU runs, slowest first."""
    known = INSTRUCTION_SETS.get(host_architecture(), [])
    return [isa for isa in known if set(isa.features) <= set(host_features())]


def choose() -> InstructionSet:
    by_name = {isa.name: isa for isa in available()}
    if not by_name:
        raise ConfigError(
            f"the CPU kernels are for x86-64 and 64-bit Arm, not {host_architecture()}; "
            'engine.kernels = "reference" needs none, but is slow'
        )
    name = os.environ.get("JAXINFER_CPU_ISA") or list(by_name)[-1]
    if name not in by_name:
        raise ConfigError(f"JAXINFER_CPU_ISA is {name!r}, but this CPU runs {', '.join(by_name)}")
    return by_name[name]
