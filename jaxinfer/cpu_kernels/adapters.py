"""Low-rank adapters, of which each token may have its own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer.cpu_kernels.inputs import real_tokens
from jaxinfer.cpu_kernels.language import (
    Ref,
    Value,
    Var,
    ceil_div,
    loop,
    minimum,
    when,
    where,
    while_true,
)
from jaxinfer.cpu_kernels.small_products import add_product, row_dots
from jaxinfer.cpu_kernels.threads import parallel

# Of a task. Neighbours with one adapter share its reading.
_TOKENS, _RANKS, _COLUMNS = 24, 4, 64
_STREAMS = 8


class _Adapter(NamedTuple):
    down: Ref  # [the rank that it uses, inputs]
    up: Ref  # [that rank, outputs]


def adapt(
    threads: Value,
    count: Value,
    x: Ref,
    pool: Ref,
    header: int,
    slots: Ref,
    maps: Sequence[tuple[Value, Ref]],
    lows: Ref,
) -> None:
    """Each map is an offset and a product. `lows` is scratch: [maps, tokens, the pool's rank]."""
    count, rank = real_tokens(count, x), lows.shape[2]

    def tasks(parts: Value) -> Iterator[tuple[_Adapter, Ref, Ref, Ref, Value]]:
        """A loop over each run of tokens with one adapter, for so many parts of each map."""
        for task in parallel(ceil_div(count, _TOKENS) * parts, threads):
            first = task // parts * _TOKENS
            for tokens, slot in _runs(slots, first, minimum(count, first + _TOKENS)):
                for n, (offset, out) in enumerate(maps):
                    own = pool[slot, offset:]
                    used = (own[0].astype(np.float32) + own[1]).astype(np.int64)
                    down = own[header:].cast(pool.dtype, rank, x.shape[1])
                    adapter = _Adapter(
                        down[:used], down[rank:].cast(pool.dtype, used, out.shape[1])
                    )
                    yield adapter, x[tokens], lows[n, tokens], out[tokens], task % parts

    for adapter, given, low, _, part in tasks(threads):
        ranks = _share(adapter.down.shape[0], _RANKS, part, threads)
        with when(ranks.start < ranks.stop):
            row_dots(low[:, ranks], given, adapter.down[ranks])
    for adapter, _, low, out, part in tasks(threads):
        columns, used = _share(out.shape[1], _COLUMNS, part, threads), adapter.up.shape[0]
        # A token alone waits for memory, which is quicker along a few rows than across them all.
        step = where(out.shape[0] > 2, rank, _STREAMS)
        with when(columns.start < columns.stop):
            for first in loop(0, used, step):
                ranks = slice(first, minimum(used, first + step))
                add_product(out[:, columns], 1, low[:, ranks], adapter.up[ranks, columns])


def _share(size: Value, unit: int, part: Value, parts: Value) -> slice:
    each = ceil_div(size, unit * parts) * unit
    return slice(part * each, minimum(size, (part + 1) * each))


def _runs(slots: Ref, begin: Value, end: Value) -> Iterator[tuple[slice, Value]]:
    first = Var(begin)
    for _ in while_true(lambda: first < end):
        slot, last = slots[first], Var(first + 1)
        for _ in while_true(lambda: (last < end) & (slots[minimum(last, end - 1)] == slot)):
            last += 1
        with when(slot >= 0):
            yield slice(first.get(), last.get()), slot
        first.set(last)
