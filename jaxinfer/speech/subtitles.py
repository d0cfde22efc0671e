"""A transcript as an SRT or a WebVTT file, cue by cue."""

import html
from collections.abc import Iterable, Iterator

from jaxinfer.speech.transcript import Segment, Transcript


def _srt(pieces: Iterable[Transcript]) -> Iterator[str]:
    """It has no escapes, so only its arrow is changed."""
    for number, segment in enumerate((s for piece in pieces for s in piece.segments), 1):
        yield f"{number}\n{_span(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"


def _vtt(pieces: Iterable[Transcript]) -> Iterator[str]:
    for number, piece in enumerate(pieces):
        yield "" if number else "WEBVTT\n\n"  # only once the recording has proved readable
        for segment in piece.segments:
            yield f"{_span(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


SUBTITLES = {"srt": _srt, "vtt": _vtt}
