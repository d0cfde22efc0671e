"""Attention a token at a time, for heads that share much: sparse or latent attention."""

import numpy as np

from jaxinfer.cpu_kernels.attention import NO_PEAK
from jaxinfer.cpu_kernels.functions import exp
from jaxinfer.cpu_kernels.kv_cache import Batch, Cache
from jaxinfer.cpu_kernels.kv_pages import hadamard
from jaxinfer.cpu_kernels.language import (
    Ref,
    Value,
    Var,
    ceil_div,
    copy,
    lanes,
    loop,
    maximum,
    minimum,
    scratch,
    vectors,
    while_true,
)
from jaxinfer.cpu_kernels.small_products import add_product
from jaxinfer.cpu_kernels.threads import parallel
from jaxinfer.quant.kv import PAGE_TOKENS

_TASK_HEADS = 16
_SPAN = 32  # positions that are taken at once


def sparse_attention(
    threads: Value,
    batch: Batch,
    cache: Cache,
    q: Ref,
    scale: Value,
    positions: Ref | None,
    group: int,
    is_latent: bool,
    out: Ref,
) -> None:
    """If it is latent, a key and its value are the halves of one vector, which serves as both.

    A token that names no positions sees all up to its own.
    """
    tiles = ceil_div(group, _TASK_HEADS)
    for task in parallel(batch.tokens * cache.heads * tiles, threads):
        token, head = task // tiles // cache.heads, task // tiles % cache.heads
        first, row = head * group + task % tiles * _TASK_HEADS, Var(0)
        heads = slice(first, minimum(first + _TASK_HEADS, (head + 1) * group))
        batch.find_row(token, row)

        softmax = _Softmax(cache, q[token, heads], scale, min(group, _TASK_HEADS), is_latent)
        count = batch.position(row, token) + 1 if positions is None else _named(positions[token])
        for start in loop(0, count, _SPAN):
            size = minimum(_SPAN, count - start)
            for n in loop(size):
                position = start + n if positions is None else positions[token, start + n]
                page, slot = position // PAGE_TOKENS, position % PAGE_TOKENS
                keys, values = cache.pages(batch, row, page, head)
                cache.keys.read_token(keys, slot, softmax.held[0, n])
                cache.values.read_token(values, slot, softmax.held[1, n])
            softmax.add(size)
        softmax.finish(out[token, heads])


def _named(positions: Ref) -> Value:
    count, last = Var(0), positions.shape[0] - 1
    for _ in while_true(lambda: (count <= last) & (positions[minimum(count, last)] >= 0)):
        count += 1
    return count.get()


class _Softmax:
    """Online, for some heads of a token. A vector holds one position's scores for several."""

    def __init__(self, cache: Cache, q: Ref, scale: Value, most: int, is_latent: bool) -> None:
        self._count, self._dim, self._pages = q.shape[0], cache.keys.dim, (cache.keys, cache.values)
        self._scored, self._summed = ([0, 1], [0, 1]) if is_latent else ([0], [1])
        self._width = width = ceil_div(most, lanes()) * lanes()
        self.held = scratch(np.float32, 2, _SPAN, self._dim)  # keys, and values
        self._q = scratch(np.float32, 2, self._dim, width)
        self._sums = scratch(np.float32, 2, most, self._dim)
        self._peaks, self._totals = (scratch(np.float32, width) for _ in range(2))
        for part in vectors(width):
            self._peaks[part], self._totals[part] = NO_PEAK, 0.0
        copy(self._q, None, 2 * self._dim * width)
        copy(self._sums, None, 2 * most * self._dim)
        for half in self._scored:
            for head in loop(self._count):
                copy(own := self.held[0, 0], q[head, half * self._dim :])
                if self._pages[half].is_rotated:
                    hadamard(own)
                for d in loop(self._dim):
                    self._q[half, d, head] = own[d] * scale

    def add(self, size: Value) -> None:
        """So many of the positions that are held."""
        scores, shrinks = scratch(np.float32, _SPAN, self._width), scratch(np.float32, self._width)
        for half in self._scored:
            add_product(scores, half, self.held[half, :size], self._q[half])
        for part in vectors(self._width):
            raised = Var(self._peaks[part])
            for n in loop(size):
                raised.set(maximum(raised, scores[n, part]))
            shrinks[part] = exp(self._peaks[part] - raised)
            total = Var(self._totals[part] * shrinks[part])
            for n in loop(size):
                scores[n, part] = exp(scores[n, part] - raised)
                total += scores[n, part]
            self._peaks[part], self._totals[part] = raised, total
        for half in self._summed:
            add_product(self._sums[half], shrinks, scores.T[: self._count, :size], self.held[half])

    def finish(self, out: Ref) -> None:
        for head in loop(self._count):
            for n, half in enumerate(self._summed):
                own = out[head, n * self._dim : (n + 1) * self._dim]
                for part in vectors(self._dim):
                    own[part] = self._sums[half, head, part] / self._totals[head]
                if self._pages[half].is_rotated:
                    hadamard(own)
