"""Segments as the cues of SRT and WebVTT files."""

import html

from jaxinfer.speech.transcript import Segment

VTT_HEADER = "WEBVTT\n\n"


def srt_cue(number: int, segment: Segment) -> str:
    """SRT has no escapes, so only its arrow is changed."""
    return f"{number}\n{_span(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"


def vtt_cue(segment: Segment) -> str:
    return f"{_span(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
