"""What a transcription gives back. Times are seconds from the start of the audio."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from math import exp
from typing import NamedTuple

from jaxinfer.config.speech_options import read_cue_limits
from jaxinfer.speech.subtitles import SUBTITLES

# In scripts without spaces, each token is taken for a word.
_BEGINS_WORD = re.compile("[\\s\u0e00-\u0eff\u1000-\u109f\u3041-\u30fa\u3400-\u9fff]")


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    text: str
    start: float
    end: float
    token_ids: list[int]
    avg_logprob: float
    no_speech_prob: float = 0.0  # this and the next are those of Whisper's window
    temperature: float = 0.0
    words: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class Transcript:
    """Of a whole recording, or in a stream, what is new. A segment may come later than its text."""

    text: str = ""
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None
    duration: float = 0.0  # of the audio so far

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]

    def to_srt(self, **limits: float) -> str:
        """Subtitles, within a `max_line_width`, a `max_line_count` and a `max_duration`."""
        return "".join(SUBTITLES["srt"]([self], read_cue_limits(**limits)))

    def to_vtt(self, **limits: float) -> str:
        """The same, as WebVTT."""
        return "".join(SUBTITLES["vtt"]([self], read_cue_limits(**limits)))


def joined(pieces: Iterable[Transcript]) -> Transcript:
    texts, segments, last = list[str](), list[Segment](), Transcript()
    for last in pieces:
        texts += [last.text] * bool(last.text)
        segments += last.segments
    return replace(last, text="".join(texts).strip(), segments=segments)


def retimed(segment: Segment, time: Callable[[float, bool], float]) -> Segment:
    """`time` is also told whether it is that of an end."""

    def span(part: Word | Segment) -> dict[str, float]:
        start = time(part.start, False)
        return {"start": start, "end": max(start, time(part.end, True))}

    words = [replace(word, **span(word)) for word in segment.words]  # type: ignore[arg-type]
    return replace(segment, words=words, **span(segment))  # type: ignore[arg-type]


def reconciled(segments: Sequence[Segment]) -> list[Segment]:
    """With each word inside its segment, where the two were timed by different means.

    A segment gives way to a word that is mostly outside it, and otherwise the word is cut.
    """
    grown, fitted, reached = [_grown(segment) for segment in segments], [], 0.0
    for segment, following in zip_longest(grown, grown[1:]):
        start, end = max(segment.start, reached), segment.end
        if following and segment.words and end > following.start:
            end = min(end, segment.words[-1].end)
        fitted.append(confined(segment, start, reached := max(start, end)))
    return fitted


def _grown(segment: Segment) -> Segment:
    if not segment.words:
        return segment
    first, last = segment.words[0], segment.words[-1]
    start = first.start if (first.start + first.end) / 2 < segment.start else segment.start
    end = last.end if (last.start + last.end) / 2 > segment.end else segment.end
    return replace(segment, start=start, end=end)


def confined(segment: Segment, start: float, end: float) -> Segment:
    return retimed(segment, lambda time, _: min(max(time, start), end))


class TimedToken(NamedTuple):
    """A token."""

    id: int
    text: str  # none, until a character is whole
    start: float
    end: float
    logprob: float


def begins_word(text: str) -> bool:
    return bool(_BEGINS_WORD.match(text))


def by_word(tokens: Sequence[TimedToken]) -> list[list[TimedToken]]:
    groups, waiting = list[list[TimedToken]](), list[TimedToken]()
    for token in tokens:
        waiting.append(token)
        if token.text:
            has_word = groups and any(earlier.text.strip() for earlier in groups[-1])
            if not groups or (has_word and begins_word(token.text)):
                groups.append([])
            groups[-1] += waiting
            waiting = []
    return groups


def words_of(tokens: Sequence[TimedToken]) -> list[Word]:
    return [
        Word(text, its[0].start, its[-1].end, exp(sum(t.logprob for t in its) / len(its)))
        for its in by_word(tokens)
        if (text := "".join(token.text for token in its).strip())
    ]
