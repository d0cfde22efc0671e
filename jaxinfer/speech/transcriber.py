"""The one road from audio to its transcript, which Python, the CLI and the server all take."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.speech_options import SpeechOptions, read_speech_options
from jaxinfer.converters.silero import packaged_file, read_silero
from jaxinfer.errors import ConfigError, RequestError
from jaxinfer.models import silero
from jaxinfer.multimodal.audio import RATE, Samples, is_file, read_audio, resampled
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.encoders.vad import VoiceActivityDetector
from jaxinfer.speech.recognizer import Recognition, Recognizer
from jaxinfer.speech.transcript import Transcript, retimed
from jaxinfer.speech.vad import VoiceActivityFilter


class TranscriptionStream:
    """One recording, as it arrives. It gives what is new, and if live, None at each pause."""

    def __init__(
        self, recognition: Recognition, vad: VoiceActivityFilter | None, *, is_live: bool
    ) -> None:
        self._recognition, self._vad, self._is_live = recognition, vad, is_live
        self._samples, self._has_text, self._is_paused = 0, False, False
        self._language: str | None = None

    def feed(self, samples: Samples) -> Iterator[Transcript | None]:
        self._samples += len(samples)
        yield from self._recognize(self._vad.feed(samples) if self._vad else [samples])

    def flush(self) -> Iterator[Transcript | None]:
        yield from self._recognize(self._vad.flush() if self._vad else [])
        yield from map(self._placed, self._recognition.flush())

    def through(self, blocks: Iterable[Samples]) -> Generator[Transcript, None, None]:
        """There is a piece for each second, so that a caller can stop during a long silence."""
        for block in blocks:
            before = self._samples // RATE
            yield from filter(None, self.feed(block))
            if self._samples // RATE > before:
                yield self._placed(Transcript())
        yield from filter(None, self.flush())
        yield self._placed(Transcript())

    def _recognize(self, passed: Iterable[Samples | None]) -> Iterator[Transcript | None]:
        for samples in passed:
            if samples is not None:
                if self._vad and self._is_paused:
                    yield from map(self._placed, self._recognition.skip(self._vad.skipped))
                self._is_paused = False
                yield from map(self._placed, self._recognition.feed(samples))
            elif self._is_live:
                yield from map(self._placed, self._recognition.flush())
                yield None
            else:
                self._is_paused = True

    def _placed(self, piece: Transcript) -> Transcript:
        text = piece.text if self._has_text else piece.text.lstrip()
        self._has_text, self._language = (
            self._has_text or bool(text),
            piece.language or self._language,
        )
        segments = [retimed(segment, self._time) for segment in piece.segments]
        return Transcript(text, segments, self._language, self._samples / RATE)

    def _time(self, seconds: float, is_end: bool) -> float:
        return round(self._vad.time(seconds, is_end) if self._vad else seconds, 3)


class Transcriber:
    """Any thread may use it."""

    def __init__(self, recognizer: Recognizer, bundle: Bundle, settings: Settings) -> None:
        """`bundle` may have a detector of its own."""
        self._recognizer, self._settings, self._bundle = recognizer, settings, bundle
        self._detector: VoiceActivityDetector | None = None
        self._loading = threading.Lock()
        try:
            self.open_stream(self.options({}), is_live=False)
        except RequestError as error:
            raise ConfigError(f"the settings do not suit {bundle.info.name}: {error}") from None

    def options(self, given: Mapping[str, Any]) -> SpeechOptions:
        return read_speech_options(given, self._settings, self._recognizer.saved)

    def open_stream(self, options: SpeechOptions, *, is_live: bool) -> TranscriptionStream:
        recognition = self._recognizer.begin(options)
        vad = VoiceActivityFilter(self.detector(), options) if options.vad else None
        return TranscriptionStream(recognition, vad, is_live=is_live)

    def transcribe(self, audio: Any, given: Mapping[str, Any]) -> Generator[Transcript, None, None]:
        options = self.options(given)
        return self.open_stream(options, is_live=False).through(
            read_audio(audio, options.sample_rate)
        )

    def transcribe_stream(
        self, chunks: Any, given: Mapping[str, Any]
    ) -> Generator[Transcript, None, None]:
        """A whole recording may stand in for them."""
        if is_file(chunks) or hasattr(chunks, "shape") or not isinstance(chunks, Iterable):
            return self.transcribe(chunks, given)
        options = self.options(given)
        return self.open_stream(options, is_live=True).through(
            resampled(chunks, options.sample_rate)
        )

    def detector(self) -> VoiceActivityDetector:
        with self._loading:
            if self._detector is None:
                weights, engine = self._detector_weights(), self._settings.engine
                device = find_device(engine.device)
                self._detector = VoiceActivityDetector(weights, device, engine.kernels)
            return self._detector

    def _detector_weights(self) -> Bundle:
        if self._settings.distributed.nodes:
            raise RequestError("vad cannot be combined with distributed.nodes")
        if path := self._settings.speech.vad.model:
            return read_silero(path)
        if (own := self._bundle.within(silero.PREFIX)).tensors:
            return own
        if path := packaged_file():
            return read_silero(path)
        raise RequestError(
            "vad needs Silero's weights: run `pip install --no-deps silero-vad`, "
            "or set speech.vad.model"
        )
