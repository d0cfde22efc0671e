"""The paged KV cache as kernels see it: finding a row's pages, and storing new tokens there."""

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.cpu_kernels.kv_pages import Page
from jaxinfer.cpu_kernels.language import (
    Int,
    Ref,
    Value,
    Var,
    call,
    ceil_div,
    loop,
    minimum,
    routine,
    when,
    where,
    while_true,
)
from jaxinfer.cpu_kernels.threads import parallel
from jaxinfer.quant.kv import PAGE_TOKENS

_HUGE_PAGE = 2 * 2**20


class Batch(NamedTuple):
    """As in `ops.Pages`."""

    starts: Any
    lengths: Any
    table: Any

    @property
    def rows(self) -> Value:
        return self.table.shape[0]

    @property
    def tokens(self) -> Value:
        return self.starts[self.rows].astype(np.int64)

    def new_tokens(self, row: Int) -> Value:
        return (self.starts[row + 1] - self.starts[row]).astype(np.int64)

    def position(self, row: Int, token: Value) -> Value:
        return self.lengths[row] - (self.starts[row + 1] - token)

    def find_row(self, token: Value, row: Var) -> None:
        """Moves `row` on to that of the token."""
        for _ in while_true(lambda: token >= self.starts[row + 1]):
            row += 1


class Cache(NamedTuple):
    memory: Any  # [blocks, the heads of all stacked caches, bytes]: a page's keys, then its values
    first_head: Any
    heads: Any
    keys: Page
    values: Page

    def pages(self, batch: Batch, row: Int, page: Int, head: Int) -> tuple[Ref, Ref]:
        """The keys and the values."""
        both = self.memory[batch.table[row, page], self.first_head + head]
        return both.cast(self.keys.type), both[self.keys.type.itemsize :].cast(self.values.type)


@routine
def store_kv(threads: Value, batch: Batch, cache: Cache, k: Ref, v: Ref) -> None:
    """A task stores a page's worth of one head, so threads seldom write to one cache line."""
    tokens = batch.tokens
    spans = ceil_div(tokens, PAGE_TOKENS)
    for task in parallel(cache.heads * spans, where(tokens > 8, threads, 1)):
        head, first, row = task // spans, task % spans * PAGE_TOKENS, Var(0)
        for token in loop(first, minimum(tokens, first + PAGE_TOKENS)):
            batch.find_row(token, row)
            position = batch.position(row, token)
            keys, values = cache.pages(batch, row, position // PAGE_TOKENS, head)
            cache.keys.write(keys, position % PAGE_TOKENS, k[token, head])
            cache.values.write(values, position % PAGE_TOKENS, v[token, head])


def reserve(_: Value, arrays: Sequence[Ref]) -> None:
    """Leaves them untouched, so the system commits their memory only as it is written."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        for array in arrays:
            start = array.pointer.astype(np.int64)
            begin = start + _HUGE_PAGE - 1 & -_HUGE_PAGE
            end = start + array.shape[0] * array.strides[0] & -_HUGE_PAGE
            with when(begin < end):
                call("madvise", begin, end - begin, np.int32(advice))
