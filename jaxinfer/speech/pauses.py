"""Where a recording pauses, by its power in each of Whisper's frames."""

import numpy as np

from jaxinfer.multimodal.audio import RATE, Samples
from jaxinfer.speech.features import WHISPER_HOP

FRAME = 2 * WHISPER_HOP  # the samples of one timestamp's step

_TENFOLD = 12  # frames that a cut may move, to where there is a tenth of the power
_PAUSE = 15  # frames, which is longer than the stops within a word
_BELOW_PEAK, _ABOVE_NOISE = 20, 5  # decibels, that speech may be and must be
_SILENT = -90  # decibels


class Pauses:
    def __init__(self, samples: Samples) -> None:
        power = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME).var(axis=1)
        self._power = np.convolve(power, np.ones(9), "same")  # around each frame
        self._levels = 10 * np.log10(power + 1e-12)
        audible = self._levels[self._levels > _SILENT]
        self._noise = np.percentile(audible, 10) if len(audible) else _SILENT

    def nearest(self, frame: int) -> int:
        """Where to cut, as a cut within a word would lose it."""
        distance = abs(np.arange(len(self._power)) - frame)
        return int((np.log10(self._power + 1e-6) + distance / _TENFOLD).argmin())

    def near_middle(self) -> int:
        """The quietest frame of the middle third."""
        third = len(self._power) // 3
        return third + int(self._power[third:-third].argmin())

    def trimmed(self, start: float, end: float) -> tuple[float, float]:
        """Those seconds, or if pauses divide them, their longest part."""
        first = round(start * RATE / FRAME)
        if not len(levels := self._levels[first : round(end * RATE / FRAME)]):
            return start, end
        quiet = max(levels.max() - _BELOW_PEAK, self._noise + _ABOVE_NOISE)
        if not len(loud := np.flatnonzero(levels > quiet)):
            return start, end
        part = max(np.split(loud, np.flatnonzero(np.diff(loud) > _PAUSE) + 1), key=len)
        before, after = int(part[0]), len(levels) - 1 - int(part[-1])
        return (
            start + before * (before >= _PAUSE) * FRAME / RATE,
            end - after * (after >= _PAUSE) * FRAME / RATE,
        )
