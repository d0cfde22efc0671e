"""Finding the prefixes that the requests of one call share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import cast

from jaxinfer.engine.request import Request
from jaxinfer.engine.shared_prefixes import SharedPrefix

_LEAST_SAVING, _SHORTEST = 16, 8  # tokens that are worth a step's wait: in all, and for each


def with_shared_prefixes(requests: Sequence[Request], short_context: int | None) -> list[Request]:
    """In the same order. Past a model's short context, every position gives other results."""
    groups = defaultdict[object, list[int]](list)
    for index, request in enumerate(requests):
        if not request.encoder_inputs.lead:  # the scheduler shares a source by itself
            is_long = short_context is not None and len(request.prompt) > short_context
            groups[request.scope, request.encoder_inputs, request.keeps, is_long].append(index)

    shared: list[tuple[SharedPrefix, ...]] = [() for _ in requests]
    for group in groups.values():
        group.sort(key=lambda index: cast(list[int], requests[index].prompt))
        lengths = [_shareable(requests[a], requests[b]) for a, b in pairwise(group)]
        for length, first, last in sorted(_runs(lengths)):
            before = shared[group[first]][-1].length if shared[group[first]] else 0
            if length - before >= max(_SHORTEST, _LEAST_SAVING / (last - first)):
                is_scored = requests[group[first]].first_logits < length
                prefix = SharedPrefix(length, None if is_scored else [])
                for index in group[first : last + 1]:
                    shared[index] += (prefix,)
    return [replace(r, shared=its) if its else r for r, its in zip(requests, shared, strict=True)]


def _shareable(a: Request, b: Request) -> int:
    """How many positions give both the same results. A score depends on the next token too."""
    differing = (at for at, (x, y) in enumerate(zip(a.prompt, b.prompt, strict=False)) if x != y)
    common = next(differing, min(len(a.prompt), len(b.prompt)))
    unscored = min(common, a.first_logits, b.first_logits)
    return max(unscored, common - 1) if a.scores_from == b.scores_from else unscored


def _runs(lengths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """From what neighbours share: each length, with the first and last of a run that shares it."""
    open = [(0, 0)]
    for at, length in enumerate([*lengths, 0]):
        first = at
        while open[-1][0] > length:
            longer, first = open.pop()
            yield longer, first, at
        if open[-1][0] < length:
            open.append((length, first))
