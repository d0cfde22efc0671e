"""A conformer on audio of any length: in windows with context, or streaming with its caches."""

import re
from collections.abc import Iterator

import numpy as np

from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.errors import RequestError
from jaxinfer.models.conformer import FrameSpan
from jaxinfer.multimodal.audio import RATE, Samples
from jaxinfer.runtime.encoders.conformer import Carried, Row
from jaxinfer.runtime.encoders.transducers import Asked
from jaxinfer.speech.audio_buffer import AudioBuffer
from jaxinfer.speech.conformer_engine import ConformerEngine
from jaxinfer.speech.features import nemo_mel, nemo_samples, normalized
from jaxinfer.speech.recognizer import is_silent
from jaxinfer.speech.sentences import Sentences
from jaxinfer.speech.transcript import TimedToken, Transcript
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer


class ConformerRecognizer:
    saved = SpeechOptions()

    def __init__(self, engine: ConformerEngine, tokenizer: Tokenizer) -> None:
        self.engine, self.tokenizer = engine, tokenizer

    def begin(self, options: SpeechOptions) -> "_Recognition":
        for name, is_given in [
            ("translation", options.task == "translate"),
            ("prompt", options.prompt),
            ("temperature", options.temperature),
            ("num_beams", (options.num_beams or 1) > 1),
        ]:
            if is_given:
                raise RequestError(f"{name} is for Whisper, and this model only decodes greedily")
        return _Recognition(self, options, self._language(options.language))

    def _language(self, given: str) -> int:
        """A model that takes none is always told the truth by a client, so that is no error."""
        prompt, code = self.engine.plan.config.prompt, given.strip().lower().replace("_", "-")
        if prompt is None or code in ("", "auto"):
            return prompt.default if prompt else 0
        known = {name.lower(): number for name, number in prompt.languages.items()}
        if (number := known.get(code, known.get(re.sub("-.*", "", code)))) is None:
            names = ", ".join(["auto", *(name for name in prompt.languages if name != "auto")])
            raise RequestError(f"language: {given!r} is not one of {names}")
        return number


class _Recognition:
    def __init__(self, model: ConformerRecognizer, options: SpeechOptions, language: int) -> None:
        self._engine, self._plan = model.engine, model.engine.plan
        self._config = self._plan.config
        self._options, self._language = options, language
        self._detokenizer = Detokenizer(model.tokenizer)
        self._sentences = Sentences(with_words=options.timestamps == "word")
        self._origin = 0  # the samples of earlier utterances
        self._restart()

    def _restart(self) -> None:
        self._audio, self._done, self._has_sound = AudioBuffer(), 0, False
        self._carried: Carried | None = None

    def feed(self, samples: Samples) -> Iterator[Transcript]:
        self._audio.append(samples)
        plan, features = self._plan, self._config.features
        whole = (self._audio.end - features.n_fft // 2) // features.hop_length + 1  # mel frames
        if self._config.streams:
            ready = -(-whole // self._config.subsampling_factor)
        else:  # a last chunk may take the place of the context after it
            ready = (whole - 1) // self._config.subsampling_factor - plan.right
        while (chunks := (ready - self._done) // plan.chunk) > 0:
            most = plan.lengths[-1] if self._config.streams else plan.chunk
            yield self._transcribe(min(chunks * plan.chunk, most), whole)

    def flush(self) -> Iterator[Transcript]:
        plan, c = self._plan, self._config
        whole = self._audio.end // c.features.hop_length
        while (rest := c.halved(whole, c.halvings) * bool(whole) - self._done) > 0:
            if c.streams:
                yield self._transcribe(min(rest, plan.lengths[-1]), whole)
            else:
                yield self._transcribe(
                    plan.chunk if rest > plan.chunk + plan.right else rest, whole
                )
        self._origin += self._audio.end
        self._restart()
        yield Transcript(self._detokenizer.flush(), self._sentences.end())

    def skip(self, seconds: float) -> Iterator[Transcript]:
        return self.flush()

    def _transcribe(self, count: int, mel_frames: int) -> Transcript:
        """The next frames, of a recording that has so many mel frames so far."""
        plan, c, first = self._plan, self._config, self._done
        if c.streams:
            start, stretch, span = 0, FrameSpan(first, count, mel_frames), c.mel_span(first, count)
            present = range(max(0, span.start), min(span.stop, mel_frames))
        else:
            start, factor = max(0, first - plan.left), c.subsampling_factor
            present = range(start * factor, min((first + count + plan.right) * factor, mel_frames))
            stretch = FrameSpan(0, c.halved(len(present), c.halvings), len(present))
            within = c.mel_span(0, stretch.length)
            span = range(present.start + within.start, present.start + within.stop)
        mel = np.zeros((len(span), c.num_mel_bins), np.float32)
        own = nemo_mel(self._audio, present, c.features, c.num_mel_bins)
        mel[present.start - span.start :][: len(own)] = (
            own if c.streams else normalized(own, c.features)
        )
        samples = nemo_samples(present, c.features)
        sound = self._audio.read(max(0, samples.start), min(samples.stop, self._audio.end))

        self._done += count
        needed = c.mel_span(self._done - plan.left * (not c.streams), 1)
        self._audio.forget_before(nemo_samples(needed, c.features).start)
        if not c.streams and is_silent(sound):
            return Transcript(segments=self._sentences.end())
        self._has_sound = self._has_sound or not is_silent(sound)  # later silence may bring tokens
        offset = first if c.streams else start
        decoded = first - offset, first - offset + count * self._has_sound
        row = Row(mel, stretch, self._language, Asked(*decoded, self._options.blank_penalty))
        out, self._carried = self._engine.run(row, self._carried)

        def times(frame: int, frames: int) -> tuple[float, float]:
            """No token starts at the very end, which belongs to the next utterance."""
            start = min(frame * plan.frame_samples, self._audio.end - 1)
            end = min((frame + frames) * plan.frame_samples, self._audio.end)
            return (self._origin + start) / RATE, (self._origin + end) / RATE

        tokens = [
            TimedToken(id, self._detokenizer.add(id), *times(offset + at, n), p)
            for id, at, n, p in zip(*out[1:], strict=True)
        ]
        segments = self._sentences.add(tokens)
        return Transcript("".join(token.text for token in tokens), segments)
