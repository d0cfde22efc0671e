"""A bare loop that reads memory, which no decoder can beat: the best of several ways."""

import os
import sys
import tempfile
import time
from functools import partial
from itertools import product

import jax
import numpy as np

from benchmarks.cpu.worker import answer
from jaxinfer.cpu_kernels import isa
from jaxinfer.cpu_kernels.ffi import Call
from jaxinfer.cpu_kernels.language import Lanes, Ref, Value, Var, full, lanes, loop
from jaxinfer.cpu_kernels.threads import parallel
from jaxinfer.ops.cpu.slab import allocate

_BYTES, _PASSES, _LINE_WORDS = 2**30, 4, 16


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


def main(threads: str) -> None:
    memory, out = allocate(_BYTES), jax.ShapeDtypeStruct((int(threads),), np.int32)
    memory.fill(1)
    data, best = jax.device_put(memory, may_alias=True), isa.available()[-1]

    def run(data: jax.Array, way: tuple[int, int]) -> list[jax.Array]:
        return Call(best, read, np.int64(threads), data, *way, out).run()

    ways = [jax.jit(partial(run, way=way)) for way in product([1, 2, 4, 8], [0, 1024])]

    def measure(_: object) -> dict[str, float]:
        # The ways take turns, so that none is favoured by a quiet moment on a shared machine.
        seconds = np.zeros(len(ways))
        for _, (n, way) in product(range(_PASSES), enumerate(ways)):
            began = time.perf_counter()
            jax.block_until_ready(way(data))
            seconds[n] += time.perf_counter() - began
        return {"bytes a second": _PASSES * _BYTES / seconds.min()}

    answer("a read loop", measure)


if __name__ == "__main__":
    # The cache's keys cover jaxinfer's source, and so would miss a change to the kernel above.
    with tempfile.TemporaryDirectory() as os.environ["JAXINFER_CACHE"]:
        main(*sys.argv[1:])
