"""The x86 sets that this CPU lacks, with their instructions as Intel's manual defines them."""

from dataclasses import astuple, replace

import numpy as np

from jaxinfer.cpu_kernels.isa import available, x86
from jaxinfer.cpu_kernels.language import Lanes, call, routine, scratch
from jaxinfer.cpu_kernels.language.tracing import function


def products(a, b, count):
    """For each lane, the sum of so many neighbouring products."""
    each = a.astype(np.int32) * b.astype(np.int32)
    return sum(each.shuffle(np.arange(n, each.size, count)) for n in range(count))


def vpshufb(table, indices):
    halves = (np.arange(32) + start for start in (0, table.size - 32))
    low, high = (
        call("llvm.x86.avx2.pshuf.b", own := table.shuffle(half), indices.shuffle(half), like=own)
        for half in halves
    )
    return low.shuffle(np.arange(table.size), high)


def vdpbf16ps(sums, a, b):
    for half in (lambda x: x & 0xFFFF0000, lambda x: x << 16):
        sums = sums + half(a).view(np.float32) * half(b).view(np.float32)
    return sums


INSTRUCTIONS = {
    "vpshufb": vpshufb,
    "vpmaddubsw": lambda a, b: products(a, b, 2).clip(-(2**15), 2**15 - 1),
    "vpmaddwd": lambda a, b: products(a.view(np.int16), b.view(np.int16), 2),
    "vpdpbusd": lambda sums, a, b: sums + products(a, b, 4),
    "vdpbf16ps": vdpbf16ps,
}


@routine
def execute(name, types, result, words):
    """In place of the first operand. It is a call, as a kernel full of these compiles slowly."""
    operands = (words[n, Lanes()].view(type) for n, type in enumerate(types))
    words[0, Lanes()] = INSTRUCTIONS[name](*operands).astype(result).view(np.int32)


class Simulated:
    def instruction(self, name, result, *operands):
        if (words := getattr(function(), "words", None)) is None:
            words = function().words = scratch(np.int32, 3, self.lanes)
        for n, operand in enumerate(operands):
            words[n, Lanes()] = operand.view(np.int32)
        execute(name, [operand.dtype for operand in operands], result, words)
        return words[0, Lanes()].view(result)

    def keep(self, value):
        return value


def simulated_sets():
    """They need AVX2."""
    native = {isa.name: isa for isa in available()}
    for isa in x86.SETS if "avx2" in native else ():
        if isa.name not in native:
            own = replace(isa, name=f"simulated-{isa.name}", features=native["avx2"].features)
            yield type(type(isa).__name__, (Simulated, type(isa)), {})(*astuple(own))
