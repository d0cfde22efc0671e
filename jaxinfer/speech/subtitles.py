"""A transcript as an SRT or a WebVTT file, cue by cue."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

from jaxinfer.config.speech_options import CueLimits
from jaxinfer.speech.cues import Cue, cues

if TYPE_CHECKING:
    from jaxinfer.speech.transcript import Segment, Transcript


def _srt(pieces: Iterable[Transcript], limits: CueLimits) -> Iterator[str]:
    """It has no escapes, so only its arrow is changed."""
    for number, cue in enumerate(_cues(pieces, limits), 1):
        text = re.sub("-+->", "->", "\n".join(cue.lines))
        yield f"{number}\n{_span(cue, ',')}\n{text}\n\n"


def _vtt(pieces: Iterable[Transcript], limits: CueLimits) -> Iterator[str]:
    first = [*islice(rest := iter(pieces), 1)]
    yield "WEBVTT\n\n"  # only once the recording has proved readable
    for cue in _cues(chain(first, rest), limits):
        text = html.escape("\n".join(cue.lines), quote=False)
        yield f"{_span(cue, '.')}\n{text}\n\n"


def _cues(pieces: Iterable[Transcript], limits: CueLimits) -> Iterator[Cue]:
    duration = 0.0

    def segments() -> Iterator[Segment]:
        nonlocal duration
        for piece in pieces:
            duration = piece.duration
            yield from piece.segments

    for cue in cues(segments(), limits):  # the last must not linger past the recording
        yield cue._replace(end=min(cue.end, duration)) if duration > cue.start + 0.001 else cue


def _span(cue: Cue, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"


SUBTITLES = {"srt": _srt, "vtt": _vtt}
