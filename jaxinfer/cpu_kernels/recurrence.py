"""The layers that keep a state of fixed size: convolutions, the delta rule and Mamba-2."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.cpu_kernels.functions import activate, exp
from jaxinfer.cpu_kernels.kv_cache import Batch
from jaxinfer.cpu_kernels.language import (
    Int,
    Ref,
    Value,
    Var,
    ceil_div,
    copy,
    full,
    loop,
    minimum,
    scratch,
    sqrt,
    vectors,
    when,
    where,
    while_true,
)
from jaxinfer.cpu_kernels.small_products import add_product, dot
from jaxinfer.cpu_kernels.threads import parallel

_STRIP = 1024  # the channels of a convolution's task
_CHUNK_TOKENS = 12


class States(NamedTuple):
    """Each row's is floats that run on from page to page. At position 0 it starts from zeros."""

    batch: Batch
    trials: Any  # [rows] whether the state is to stay as it is
    memory: Any  # [blocks, bytes]
    offset: Any  # in a block
    first_page: Any
    page_floats: Any


class _Row:
    def __init__(self, states: States, row: Value) -> None:
        self._states, self._row, batch = states, row, states.batch
        self.begin, self.end = (batch.starts[row + n].astype(np.int64) for n in (0, 1))
        self.is_fresh = batch.lengths[row] == self.end - self.begin
        self.is_trial = states.trials[row] != 0

    def left_on_page(self, at: Int) -> Value:
        return self._states.page_floats - at % self._states.page_floats

    def place(self, at: Int) -> Ref:
        states = self._states
        block = states.batch.table[self._row, states.first_page + at // states.page_floats]
        floats = states.memory[block, states.offset :].cast(np.float32, None)
        return floats[at % states.page_floats :]

    def read(self, at: Int, into: Ref) -> None:
        for stored, own in self._pieces(at, into):
            with when(self.is_fresh):
                copy(own, None)
            with when(~self.is_fresh):
                copy(own, stored)

    def write(self, at: Int, given: Ref) -> None:
        with when(~self.is_trial):
            for stored, own in self._pieces(at, given):
                copy(stored, own, own.shape[0])

    def _pieces(self, at: Int, floats: Ref) -> Iterator[tuple[Ref, Ref]]:
        done, (count,) = Var(0), floats.shape
        for _ in while_true(lambda: done < count):
            size = minimum(count - done, self.left_on_page(at + done))
            yield self.place(at + done), floats[done : done + size]
            done += size


def convolve(
    threads: Value,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    taps: int,
    silu: bool,
    out: Ref,
    states: States,
) -> None:
    """Causal, and each channel by itself. The state is the last inputs, [taps - 1, channels]."""
    channels, kept = x.shape[1], taps - 1
    strips, weights = ceil_div(channels, _STRIP), weight.cast(np.float32, taps, channels)
    for task in parallel(states.batch.rows * strips, threads):
        row, first = _Row(states, task // strips), task % strips * _STRIP
        width, tail = minimum(_STRIP, channels - first), scratch(np.float32, kept, _STRIP)

        def inputs(token: Value) -> Ref:
            earlier, own = tail[kept + token - row.begin], x[token, first:]
            return Ref.to(where(token < row.begin, earlier.pointer, own.pointer), np.float32, width)

        with when(row.begin < row.end):
            for n in loop(kept):
                row.read(n * channels + first, tail[n, :width])
            for token in loop(row.begin, row.end):
                seen = [inputs(token - kept + tap) for tap in range(taps)]
                for part in vectors(width):
                    total = full(0.0) if bias is None else bias[part + first]
                    for tap, own in enumerate(seen):
                        total += own[part] * weights[tap, part + first]
                    out[token, part + first] = activate("silu", total) if silu else total
            for n in loop(kept):
                row.write(n * channels + first, inputs(row.end - kept + n))


class _Head(NamedTuple):
    """Each has a first axis of tokens."""

    q: Ref
    k: Ref
    v: Ref
    log_decay: Ref
    beta: Ref
    out: Ref

    def during(self, begin: Value, end: Value) -> "_Head":
        return _Head(*(array[begin:end] for array in self))

    def normed(self, token: Int, q: Ref, k: Ref) -> None:
        """k at length 1, and q at 1 / sqrt(its size)."""
        (dim,) = q.shape
        for x, length, out in (self.q[token], dim**-0.5, q), (self.k[token], 1, k):
            factor = length / sqrt(dot(x, x) + 1e-6)
            for part in vectors(dim):
                out[part] = x[part] * factor


def delta_rule(
    threads: Value,
    qkv: Ref,
    log_decay: Ref,
    beta: Ref,
    key_heads: Value,
    dims: tuple[int, int],
    corrects: bool,
    out: Ref,
    states: States,
) -> None:
    """The state is [value heads, key_dim, value_dim]."""
    (dk, dv), rows, heads = dims, states.batch.rows, out.shape[1]
    by_channel, size = len(log_decay.shape) == 3, dk * dv
    chunk = 1 if by_channel else _CHUNK_TOKENS
    advance = _advance_by_channel if by_channel else partial(_advance_chunk, corrects=corrects)
    for task in parallel(rows * heads, threads):
        row, n = _Row(states, task % rows), task // rows
        q = qkv[:, n // (heads // key_heads) * dk :]
        k, v = q[:, key_heads * dk :], qkv[:, 2 * key_heads * dk + n * dv :]
        head = _Head(q[:, :dk], k[:, :dk], v[:, :dv], log_decay[:, n], beta[:, n], out[:, n])
        with when(row.begin < row.end):
            updates = ~row.is_trial | row.is_fresh | (row.end - row.begin > chunk)
            in_place = (row.left_on_page(n * size) >= size) & ~(row.is_trial & updates)
            address = where(
                in_place, row.place(n * size).pointer, scratch(np.float32, size).pointer
            )
            state = Ref.to(address, np.float32, size)
            with when(~in_place | row.is_fresh):
                row.read(n * size, state)
            for token in loop(row.begin, row.end, chunk):
                tokens = head.during(token, minimum(token + chunk, row.end))
                advance(tokens, state.cast(np.float32, dk, dv), updates)
            with when(~in_place):
                row.write(n * size, state)


def _advance_chunk(head: _Head, state: Ref, updates: Value, corrects: bool) -> None:
    """Takes a head through a few tokens with one product from the state and one into it.

    What a token sees of those before it in the chunk comes from their keys.
    """
    (dk, dv), count = state.shape, head.beta.shape[0]
    probes, found = (scratch(np.float32, 2 * _CHUNK_TOKENS, dim) for dim in (dk, dv))
    q, k, answers, changes = probes, probes[count:], found, found[count:]
    for t in loop(count):
        if corrects:
            head.normed(t, q[t], k[t])
        else:
            copy(q[t], head.q[t])
            copy(k[t], head.k[t])
    add_product(found, 0, probes[: (1 + corrects) * count], state)

    # What is left of the state, and of each change.
    kept, since = Var(1.0), scratch(np.float32, _CHUNK_TOKENS)
    overlaps = scratch(np.float32, 1, _CHUNK_TOKENS)
    for t in loop(count):
        decay, beta = exp(head.log_decay[t]), head.beta[t]
        kept *= decay
        since[t] = 1.0
        for s in loop(t):
            since[s] *= decay
        for part in vectors(dv):
            known = kept * changes[t, part] if corrects else 0.0
            changes[t, part] = beta * (head.v[t, part] - known)
        if corrects:
            for s in loop(t):
                overlaps[0, s] = -beta * since[s] * dot(k[t], k[s])
            add_product(changes[t : t + 1], 1, overlaps[:, :t], changes)
        for s in loop(t + 1):
            overlaps[0, s] = since[s] * dot(q[t], k[s])
        add_product(answers[t : t + 1], kept, overlaps[:, : t + 1], changes)
        copy(head.out[t], answers[t], dv)

    with when(updates):
        for t in loop(count):
            for part in vectors(dk):
                k[t, part] *= since[t]
        add_product(state, kept, k[:count].T, changes)


def _advance_by_channel(head: _Head, state: Ref, updates: Value) -> None:
    """Takes a head through one token, when each row of its state fades at its own rate."""
    dk, dv = state.shape
    q, k, decay = (scratch(np.float32, dk) for _ in range(3))
    probes, found = scratch(np.float32, 2, dk), scratch(np.float32, 2, dv)
    head.normed(0, q, k)
    for part in vectors(dk):
        decay[part] = exp(head.log_decay[0, part])
        probes[0, part], probes[1, part] = q[part] * decay[part], k[part] * decay[part]
    add_product(found, 0, probes, state)

    change, overlap = found[1], dot(q, k)
    for part in vectors(dv):
        change[part] = head.beta[0] * (head.v[0, part] - change[part])
        head.out[0, part] = found[0, part] + overlap * change[part]
    with when(updates):
        for row in loop(dk):
            fade, key = decay[row], k[row]
            for part in vectors(dv):
                state[row, part] = state[row, part] * fade + key * change[part]
