"""Low-rank adapters, of which each token may have its own."""

import numpy as np

from jaxinfer.cpu_kernels.inputs import real_tokens
from jaxinfer.cpu_kernels.language import (
    Ref,
    Value,
    Var,
    ceil_div,
    loop,
    minimum,
    scratch,
    when,
    while_true,
)
from jaxinfer.cpu_kernels.small_products import add_product, dot
from jaxinfer.cpu_kernels.threads import parallel

_TASK_TOKENS = 6  # neighbours with one adapter share its reading


def adapt(
    threads: Value, count: Value, x: Ref, pool: Ref, offset: Value, slots: Ref, rank: int, out: Ref
) -> None:
    count = real_tokens(count, x)
    for task in parallel(ceil_div(count, _TASK_TOKENS), threads):
        first, end = Var(task * _TASK_TOKENS), minimum(count, (task + 1) * _TASK_TOKENS)
        for _ in while_true(lambda: first < end):
            slot, last = slots[first], Var(first + 1)
            for _ in while_true(lambda: (last < end) & (slots[minimum(last, end - 1)] == slot)):
                last += 1
            with when(slot >= 0):
                _add(x[first:last], pool[slot, offset:], rank, out[first:last])
            first.set(last)


def _add(x: Ref, adapter: Ref, rank: int, out: Ref) -> None:
    """The adapter has the rank that it uses, then [rank, inputs], then [rank, outputs]."""
    (tokens, inputs), used = x.shape, adapter[0].astype(np.int64)
    down = adapter[1:].cast(np.float32, rank, inputs)
    up = down[rank:].cast(np.float32, rank, out.shape[1])
    low = scratch(np.float32, _TASK_TOKENS, rank)
    for r in loop(used):
        for token in loop(tokens):
            low[token, r] = dot(x[token], down[r])
    with when(used > 0):
        add_product(out, 1, low[:tokens, :used], up)
