"""Dividing one of Whisper's segments where audio was left out.

Its own times may be half a second off, and on the wrong side of such a break they would be off by
all that is missing. So the times of its words decide.
"""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from jaxinfer.speech.pauses import Pauses
from jaxinfer.speech.transcript import TimedToken, Word, by_word, words_of

Span = tuple[float, float]


class Break(NamedTuple):
    """Where audio was left out, within the margins that were kept of that pause."""

    start: float
    at: float
    end: float


class Part(NamedTuple):
    tokens: slice
    words: list[Word]
    span: Span
    limits: Span  # of its utterance


def by_utterance(
    tokens: Sequence[TimedToken], span: Span, pauses: Pauses, breaks: Sequence[Break]
) -> Iterator[Part]:
    """A segment whose tokens have not been timed stays whole, in the utterance of its middle."""
    words, ends, count = list[Word](), list[int](), 0
    for own in by_word(tokens):
        count += len(own)
        for word in words_of(own):
            start, end = pauses.trimmed(word.start, word.end)
            words.append(replace(word, start=start, end=end))
            ends.append(count)
    edges, done = [0, *(its.at for its in breaks), math.inf], 0

    def utterance_of(start: float, end: float) -> int:
        return bisect(breaks, start + end, key=lambda its: its.start + its.end)

    if not words:
        number = utterance_of(*span)
        yield Part(slice(None), [], span, (edges[number], edges[number + 1]))
    for number, group in groupby(words, lambda word: utterance_of(word.start, word.end)):
        first, done = done, done + len(own_words := list(group))
        is_first, is_last, (low, high) = first == 0, done == len(words), edges[number : number + 2]
        places = slice(None if is_first else ends[first - 1], None if is_last else ends[done - 1])
        own_span = span[0] if is_first else low, span[1] if is_last else high
        yield Part(places, own_words, own_span, (low, high))
