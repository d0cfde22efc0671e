"""Mixtures of experts: choosing them, and a grouped product that reads only those chosen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxinfer.cpu_kernels.functions import exp
from jaxinfer.cpu_kernels.inputs import real_tokens
from jaxinfer.cpu_kernels.language import (
    Ref,
    Value,
    Var,
    copy,
    full,
    loop,
    maximum,
    minimum,
    vectors,
    when,
    where,
    while_true,
)
from jaxinfer.cpu_kernels.matmul import TASK_TOKENS, Gate, Input, Matrix, multiply, prepare
from jaxinfer.cpu_kernels.threads import parallel_rows


def route(
    threads: Value, count: Value, scores: Ref, normalize: bool, ids: Ref, shares: Ref
) -> None:
    """The lower id wins a tie. Scores that are NaN give shares that are, and ids in range."""
    experts, chosen = scores.shape[1], ids.shape[1]
    for token in parallel_rows(real_tokens(count, scores), experts, threads):
        own, best = scores[token], ids[token]
        best[0] = 0
        for expert in loop(1, experts):
            _insert(expert, own, best)
        peak, total = own[best[0]], Var(0.0)
        for rank in loop(chosen):
            shares[token, rank] = share = exp(own[best[rank]] - peak)
            total += share
        if not normalize:
            sums = Var(full(0.0))
            for part in vectors(experts):
                sums += where(part.mask, exp(own[part] - peak), 0.0)
            total.set(sums.sum())
        for rank in loop(chosen):
            shares[token, rank] /= total


def _insert(expert: Value, scores: Ref, best: Ref) -> None:
    """Among the best of the experts before it, which are in order."""
    (chosen,) = best.shape
    rank = Var(minimum(expert, chosen))
    for _ in while_true(lambda: (rank > 0) & (scores[expert] > scores[best[maximum(rank - 1, 0)]])):
        with when(rank < chosen):
            best[rank] = best[rank - 1]
        rank -= 1
    with when(rank < chosen):
        best[rank] = expert


class Order(NamedTuple):
    """Of the pairs of a token and one of its experts, sorted by expert."""

    places: Any  # [tokens, chosen] where each pair is. Those that name no expert come last
    spans: Any  # [pairs, 3] as `multiply` takes them
    next: Any  # [experts + 1]

    def sort(self, ids: Ref) -> tuple[Value, Value]:
        """Gives the number of spans, and of the pairs in them."""
        experts, spans = self.next.shape[0] - 1, Var(0)
        pairs, chosen = ids.shape[0] * ids.shape[1], ids.cast(ids.dtype, None)
        copy(self.next, None)
        for pair in loop(pairs):
            with when(chosen[pair] < experts):
                self.next[chosen[pair] + 1] += 1
        for expert in loop(experts):
            self.next[expert + 1] += self.next[expert]
            end = self.next[expert + 1]
            for begin in loop(self.next[expert], end, TASK_TOKENS):
                for n, value in enumerate([begin, minimum(end, begin + TASK_TOKENS), expert]):
                    self.spans[spans, n] = value
                spans += 1
        named = self.next[experts]
        for pair in loop(pairs):
            self.places.cast(ids.dtype, None)[pair] = self.next[chosen[pair]]
            self.next[chosen[pair]] += 1
        return spans.get(), named

    def span(self, n: Value) -> tuple[Value, Value, Value]:
        return self.spans[n, 0], self.spans[n, 1], self.spans[n, 2]


def mix_experts(
    threads: Value,
    count: Value,
    x: Ref,
    ids: Ref,
    shares: Ref,
    stacks: Sequence[Matrix],
    gating: tuple[str, Value | None, Value | None],
    out: Ref,
    order: Order,
    hidden: Input,
    gates: Ref,
    inner: Input,
) -> None:
    """The last four are scratch, with a row for each pair."""
    (*gate, up, down), (activation, limit, shift) = stacks, gating
    count, chosen, width = real_tokens(count, x), ids.shape[1], x.shape[1]
    spans, named = order.sort(ids[:count])
    for pair in parallel_rows(count * chosen, width, threads):
        place = order.places[pair // chosen, pair % chosen]
        copy(hidden.floats[place], x[pair // chosen])
        hidden.round(place)
    multiply(
        threads, hidden, [*((its, gates) for its in gate), (up, inner.floats)], spans, order.span
    )
    opening = Gate(activation, inner.floats, limit, shift, inner.floats)
    opened = prepare(threads, named, gates if gate else inner.floats, opening, inner.rounded)
    multiply(threads, opened, [(down, hidden.floats)], spans, order.span)

    for token in parallel_rows(count, width, threads):
        copy(out[token], None)
        for rank in loop(chosen):
            place, share = order.places[token, rank], shares[token, rank]
            with when(place < named):
                for part in vectors(width):
                    out[token, part] += share * hidden.floats[place, part]
