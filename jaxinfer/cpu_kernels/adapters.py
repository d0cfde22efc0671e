"""Low-rank adapters, of which each token may have its own."""

from collections.abc import Iterator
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
_TOKENS, _RANKS, _COLUMNS = 24, 8, 64


class _Adapter(NamedTuple):
    down: Ref  # [the rank that it uses, inputs]
    up: Ref  # [that rank, outputs]


def adapt(
    threads: Value, count: Value, x: Ref, pool: Ref, offset: Value, slots: Ref, out: Ref, low: Ref
) -> None:
    """`low` is scratch, of [tokens, the pool's rank]."""
    count, rank, width = real_tokens(count, x), low.shape[1], out.shape[1]

    def tasks(parts: Value) -> Iterator[tuple[slice, _Adapter, Value]]:
        """A loop over each run of tokens with one adapter, for each of so many parts."""
        for task in parallel(ceil_div(count, _TOKENS) * parts, threads):
            first = task // parts * _TOKENS
            for tokens, slot in _runs(slots, first, minimum(count, first + _TOKENS)):
                own = pool[slot, offset:]
                used, down = own[0].astype(np.int64), own[1:].cast(np.float32, rank, x.shape[1])
                up = down[rank:].cast(np.float32, used, width)
                yield tokens, _Adapter(down[:used], up), task % parts

    for tokens, adapter, part in tasks(ceil_div(rank, _RANKS)):
        ranks = slice(part * _RANKS, minimum(adapter.down.shape[0], (part + 1) * _RANKS))
        with when(ranks.start < ranks.stop):
            row_dots(low[tokens, ranks], x[tokens], adapter.down[ranks])
    share = ceil_div(width, _COLUMNS * threads) * _COLUMNS
    for tokens, adapter, part in tasks(ceil_div(width, share)):
        columns, used = slice(part * share, minimum(width, (part + 1) * share)), adapter.up.shape[0]
        # A token alone waits for memory, which is quicker along a few rows than across them all.
        step = where(tokens.stop - tokens.start > 2, rank, _RANKS)
        for first in loop(0, used, step):
            ranks = slice(first, minimum(used, first + step))
            add_product(out[tokens, columns], 1, low[tokens, ranks], adapter.up[ranks, columns])


def _runs(slots: Ref, begin: Value, end: Value) -> Iterator[tuple[slice, Value]]:
    first = Var(begin)
    for _ in while_true(lambda: first < end):
        slot, last = slots[first], Var(first + 1)
        for _ in while_true(lambda: (last < end) & (slots[minimum(last, end - 1)] == slot)):
            last += 1
        with when(slot >= 0):
            yield slice(first.get(), last.get()), slot
        first.set(last)
