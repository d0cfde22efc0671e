"""What no kernel can beat: bare loops that only read memory, or only multiply."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

from benchmarks.cpu.worker import Figures, Work, answer
from jaxinfer.cpu_kernels import isa
from jaxinfer.cpu_kernels.ffi import Call
from jaxinfer.cpu_kernels.isa.x86 import Pairwise
from jaxinfer.cpu_kernels.language import Lanes, Ref, Value, Var, full, lanes, loop, target
from jaxinfer.cpu_kernels.threads import parallel
from jaxinfer.platform.huge_pages import allocate

_BYTES, _PASSES, _LINE_WORDS = 2**30, 2, 16
_TURNS, _RIGHTS = 20_000_000, 6


def read(threads: Value, data: Ref, streams: int, bytes_ahead: int, out: Ref) -> None:
    share = data.shape[0] // (4 * _LINE_WORDS) // threads
    length = share // streams - 7  # so that the streams fall in different cache sets
    lines = data.cast(np.int32, None, _LINE_WORDS)
    for thread in parallel(threads, threads):
        total = Var(full(0, np.int32))
        for at in loop(thread * share, thread * share + length):
            for line in (lines[at + stream * length] for stream in range(streams)):
                if bytes_ahead:
                    line.prefetch(bytes_ahead)
                for word in range(0, _LINE_WORDS, lanes()):
                    total += line[Lanes(word)]
        out[thread] = total.sum()


def multiply(threads: Value, data: Ref, arithmetic: str, out: Ref) -> None:
    """Independent sums of products. Without VNNI they stay in int16, as 4-bit weights allow."""
    own, is_float = isa.instruction_set(), arithmetic == "float32"
    vectors = data.cast(np.float32 if is_float else np.int32, None, lanes())
    for thread in parallel(threads, threads):
        lefts = [vectors[n, Lanes()] for n in range(target().registers // 8)]
        sums = [[Var(full(0, vectors.dtype)) for _ in lefts] for _ in range(_RIGHTS)]
        for turn in loop(_TURNS):
            for n, row in enumerate(sums):
                right = vectors[(turn & 8) + n, Lanes()]
                for total, left in zip(row, lefts, strict=True):
                    if is_float:
                        total += left * right
                    elif isinstance(own, Pairwise):
                        pairs = own.pairs(left, right)
                        total.set(own.keep(total.view(np.int16) + pairs).view(np.int32))
                    else:
                        total.set(own.dot(total, left, right, 4))
        out[thread] = sum(total.sum() for row in sums for total in row)


def main(_: str, threads: str) -> None:
    memory, out = allocate(_BYTES), jax.ShapeDtypeStruct((int(threads),), np.int32)
    memory.fill(0x30)
    data, best = jax.device_put(memory, may_alias=True), isa.choose()

    def timed(kernel: Callable[..., None], *way: Any) -> Callable[[], float]:
        run = jax.jit(lambda data: Call(best, kernel, np.int64(threads), data, *way, out).run())
        jax.block_until_ready(run(data))
        return partial(seconds_of, run)

    def seconds_of(run: Callable[[jax.Array], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(run(data))
        return time.perf_counter() - began

    ways = [timed(read, *way) for way in product([1, 2, 4, 8], [0, 1024])]
    floats, integers = timed(multiply, "float32"), timed(multiply, "int8")
    operations = 2 * int(threads) * _TURNS * _RIGHTS * best.registers // 8 * best.lanes

    def measure(_: Work) -> Figures:
        # The ways take turns, so that none is favoured by a quiet moment on a shared machine.
        seconds = np.sum([[way() for way in ways] for _ in range(_PASSES)], axis=0)
        peaks = {"float32": operations / floats(), "int8": 4 * operations / integers()}
        return peaks | {"bandwidth": _PASSES * _BYTES / seconds.min()}

    answer(f"the limits, with {best.name}", measure)


if __name__ == "__main__":
    # The cache's keys cover jaxinfer's source, and so would miss a change to the kernels above.
    with tempfile.TemporaryDirectory() as os.environ["JAXINFER_CACHE"]:
        main(*sys.argv[1:])
