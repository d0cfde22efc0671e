"""Lets speech through, with a margin on each side, and knows when what it let through was said."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.models.silero import CONTEXT, WINDOW
from jaxinfer.multimodal.audio import RATE, Samples
from jaxinfer.runtime.encoders.vad import VoiceActivityDetector
from jaxinfer.speech.audio_buffer import AudioBuffer


class VoiceActivityFilter:
    """It gives samples, and None where an utterance has ended."""

    def __init__(self, detector: VoiceActivityDetector, options: SpeechOptions) -> None:
        self._detector, self._state, self._threshold = detector, detector.fresh, options.threshold
        self._before = options.prefix_padding_ms * RATE // 1000
        self._after = options.silence_duration_ms * RATE // 1000
        self._audio, self._judged = AudioBuffer(), 0
        self._next = 0  # the first sample that has been neither given nor passed over
        self._closes: int | None = None  # where the utterance ends, unless more speech comes
        self._given = 0
        self._joins, self._dropped = [0], [0]  # in the samples given, and how many were not so far

    def feed(self, samples: Samples) -> Iterator[Samples | None]:
        self._audio.append(samples)
        yield from self._judge((self._audio.end - self._judged) // WINDOW)

    def flush(self) -> Iterator[Samples | None]:
        yield from self._judge(int(self._judged < self._audio.end))
        self._judged, self._closes = self._audio.end, None

    @property
    def skipped(self) -> float:
        """The seconds that it left out before the latest utterance."""
        return (self._dropped[-1] - self._dropped[-2:][0]) / RATE

    def time(self, seconds: float, is_end: bool) -> float:
        """From a time in what it gave, to that in the whole recording."""
        find = bisect_left if is_end else bisect_right
        return seconds + self._dropped[max(0, find(self._joins, round(seconds * RATE)) - 1)] / RATE

    def _judge(self, count: int) -> Iterator[Samples | None]:
        if not count:
            return
        samples = self._audio.read(self._judged - CONTEXT, self._judged + count * WINDOW)
        windows = [samples[n * WINDOW :][: CONTEXT + WINDOW] for n in range(count)]
        chances, self._state = self._detector.probabilities(windows, self._state)
        for chance in chances:
            start, self._judged = self._judged, self._judged + WINDOW
            if chance >= self._threshold:
                if self._closes is None:
                    self._next = max(self._next, start - self._before)
                    self._joins.append(self._given)
                    self._dropped.append(self._next - self._given)
                self._closes = self._judged + self._after
            elif self._closes is not None and self._closes <= self._judged:
                yield self._give(self._closes)
                self._closes = None
                yield None
        if self._closes is not None:
            yield self._give(self._judged)
        self._audio.forget_before(self._judged - max(self._before, CONTEXT))

    def _give(self, end: int) -> Samples:
        samples = self._audio.read(self._next, min(end, self._audio.end))
        self._next, self._given = self._next + len(samples), self._given + len(samples)
        return samples
