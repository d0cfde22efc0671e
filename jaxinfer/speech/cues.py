"""Dividing timed words into subtitles' cues, and each cue into lines."""

from __future__ import annotations

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple

from jaxinfer.config.speech_options import CueLimits

if TYPE_CHECKING:
    from jaxinfer.speech.transcript import Segment

log = logging.getLogger(__name__)

_CLOSERS = "[\"'\u201d\u2019\u00bb)\\]\u300d\u300f]*$"
_ENDS_SENTENCE = re.compile(f"[.?!\u2026\u3002\uff1f\uff01\u061f\u0964]{_CLOSERS}")
_ENDS_CLAUSE = re.compile(f"[,;:\u2013\u2014\u3001\uff0c\uff1b\uff1a\u060c]{_CLOSERS}")
_ABBREVIATION = re.compile(r"Mrs?\.|Ms\.|Dr\.|Prof\.|St\.|vs\.|(\w\.){2,}|[A-HJ-Z]\.")
_BREATH, _SILENCE = 0.3, 1.5  # seconds between words: a fair place for a cut, and a certain one
_READABLE = 1.0  # seconds for which a cue stays, if there is time
_MOST_WORDS = 200  # that wait for a sentence to end


class Cue(NamedTuple):
    lines: list[str]
    start: float
    end: float


class _Word(NamedTuple):
    text: str  # with the space before it, if there is one
    start: float
    end: float


def cues(segments: Iterable[Segment], limits: CueLimits) -> Iterator[Cue]:
    """Each begins with its first word, and ends before the next begins."""
    words = _words(segments, limits.max_line_width)
    spoken = (cue for passage in _passages(words) for cue in _divided(passage, limits))
    reached = 0.0
    for cue, following in pairwise(chain(spoken, [Cue([], math.inf, math.inf)])):
        start = max(cue.start, reached)
        end = min(max(cue.end, start + _READABLE), start + limits.max_duration, following.start)
        yield Cue(cue.lines, start, reached := max(end, start + 0.001))


def _words(segments: Iterable[Segment], width: int) -> Iterator[_Word]:
    has_warned = False
    for segment in segments:
        text, words = " " + " ".join(segment.text.split()), list[_Word]()
        if not segment.words:
            if not has_warned:
                log.warning('The times of cues are estimated: transcribe with timestamps="word"')
            has_warned = True
            words = _shared_out(re.findall(r" \S+", text), segment.start, segment.end)
        for word in segment.words:
            before, own, text = text.partition(spelling := " ".join(word.text.split()))
            words.append(_Word(" " * bool(before or not own) + spelling, word.start, word.end))
        for its in words:
            yield from _shared_out(_pieces(its.text, width), its.start, its.end)


def _pieces(text: str, width: int) -> list[str]:
    """Of a word, which may be longer than a line."""
    pieces = [""]
    for character in text:
        if pieces[-1].strip() and _width(pieces[-1] + character) > width:
            pieces.append("")
        pieces[-1] += character
    return [piece for piece in pieces if piece.strip()]


def _shared_out(texts: Sequence[str], start: float, end: float) -> list[_Word]:
    words, each = [], (end - start) / max(1, sum(map(len, texts)))
    for text in texts:
        words.append(_Word(text, start, start := start + each * len(text)))
    return words


def _passages(words: Iterable[_Word]) -> Iterator[list[_Word]]:
    """Runs of words that no cue goes beyond, so that a long recording need not be held whole."""
    passage: list[_Word] = []
    for word in words:
        if passage:
            last, is_readable = passage[-1], word.start - passage[0].start >= _READABLE
            has_ended = is_readable and _ends_sentence(last)
            if has_ended or word.start - last.end >= _SILENCE or len(passage) >= _MOST_WORDS:
                yield passage
                passage = []
        passage.append(word)
    if passage:
        yield passage


def _divided(words: Sequence[_Word], limits: CueLimits) -> Iterator[Cue]:
    width, count = limits.max_line_width, limits.max_line_count

    def cost(part: Sequence[_Word]) -> float:
        seconds = part[-1].end - part[0].start
        if _fewest_lines(part, width) > count or (part[1:] and seconds > limits.max_duration):
            return math.inf
        fill = max(_width(_text(part)) / (width * count), seconds / limits.max_duration)
        return 1 + 2 * min(fill, 1) ** 2 + 2 * max(0, _READABLE - seconds)

    for part in _cheapest_parts(words, cost):
        yield Cue(_lines(part, width), part[0].start, part[-1].end)


def _lines(words: Sequence[_Word], width: int) -> list[str]:
    """As few as can be, and of like lengths unless punctuation offers a better break."""

    def cost(part: Sequence[_Word]) -> float:
        fill = _width(_text(part)) / width
        return math.inf if fill > 1 and part[1:] else 1000 + 8 * fill**2

    return list(map(_text, _cheapest_parts(words, cost)))


def _cheapest_parts(
    words: Sequence[_Word], cost: Callable[[Sequence[_Word]], float]
) -> list[Sequence[_Word]]:
    """By their costs and those of the cuts. A part that is too long costs infinitely much."""
    best = [(0.0, 0)]  # for the first so many words: the least cost, and where the last part starts
    for end in range(1, len(words) + 1):
        ways = []
        for start in reversed(range(end)):
            if (own := cost(words[start:end])) == math.inf:
                break
            cut = _cut_cost(words[start - 1], words[start]) if start else 0
            ways.append((best[start][0] + cut + own, start))
        best.append(min(ways))
    parts, end = [], len(words)
    while end:
        parts.append(words[(start := best[end][1]) : end])
        end = start
    return parts[::-1]


def _cut_cost(before: _Word, after: _Word) -> float:
    if _ends_sentence(before):
        return 0
    if _ENDS_CLAUSE.search(before.text):
        return 0.5
    return 3 if after.start - before.end >= _BREATH else 5


def _ends_sentence(word: _Word) -> bool:
    return bool(_ENDS_SENTENCE.search(word.text)) and not _ABBREVIATION.fullmatch(word.text.strip())


def _fewest_lines(words: Sequence[_Word], width: int) -> int:
    count, line = 1, ""
    for word in words:
        if line and _width(line + word.text) > width:
            count, line = count + 1, ""
        line += word.text
    return count


def _text(words: Sequence[_Word]) -> str:
    return "".join(word.text for word in words).strip()


def _width(line: str) -> int:
    """A Chinese, Japanese or Korean character takes the room of two."""
    line = line.strip()
    wide = 0 if line.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in line)
    return len(line) + wide
