"""Whisper on audio of any length: each window begins where the one before it was last sure."""

import logging
import secrets
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import structs

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.config import Settings, default_options
from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.engine.engine import Engine
from jaxinfer.errors import RequestError
from jaxinfer.frontend.params import check_combination, with_model_defaults
from jaxinfer.models.whisper import WhisperConfig
from jaxinfer.multimodal.audio import RATE, Samples
from jaxinfer.speech.audio_buffer import AudioBuffer
from jaxinfer.speech.features import steady_frames, whisper_mel
from jaxinfer.speech.pauses import FRAME, Pauses
from jaxinfer.speech.recognizer import is_silent
from jaxinfer.speech.transcript import (
    Segment,
    TimedToken,
    Transcript,
    confined,
    reconciled,
    retimed,
)
from jaxinfer.speech.utterances import Break, by_utterance
from jaxinfer.speech.whisper_tokens import WhisperTokens
from jaxinfer.speech.whisper_window import Decoded, Window
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer

log = logging.getLogger(__name__)

_EDGE = 25  # frames at the end of a window, in which a word may be cut short
_LONGEST_LEAD, _KEPT_LEAD = 75, 20  # frames before anything happens
_SHORTEST = 40  # frames, of which it can be told that nothing happens, or which are cut in two
_OVERLAP = 250  # frames at the end of a window without speech, where a sentence may have begun
_SURELY_NO_SPEECH, _FEW = 0.9, 2  # the likelihood of so few tokens is mostly that of their end
_BRIDGED = 1.0  # seconds left out, by which a time may be off
_SURE = 0.5  # of a language, so that it is kept for later windows


class WhisperRecognizer:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        config: WhisperConfig,
        generation: GenerationDefaults,
        settings: Settings,
    ) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self.tokens, self.defaults = WhisperTokens(tokenizer, config), default_options(settings)
        self.saved, self.generation = self.tokens.saved(), _for_whisper(generation)
        self.reuses_prefixes = settings.context_cache.prefix_reuse

    def begin(self, options: SpeechOptions) -> "_Recognition":
        if options.blank_penalty:
            raise RequestError("blank_penalty is for CTC and transducer models")
        if options.task == "translate" and not self.tokens.config.is_multilingual:
            raise RequestError("this model knows only English, so it cannot translate")
        return _Recognition(self, options)


def _for_whisper(saved: GenerationDefaults) -> GenerationDefaults:
    """As in transformers, only a request samples. The logits processor suppresses tokens."""
    return structs.replace(
        saved,
        temperature=None,
        banned_token_ids=(),
        banned_first_token_ids=(),
        forced_bos_token_id=None,
        opening_token_ids=(),
    )


class _Span(NamedTuple):
    """A segment of a window."""

    tokens: range
    start: int  # a frame
    end: int

    def crosses(self, pause: Break) -> bool:
        """From speech to speech."""
        return _seconds(self.start) < pause.start and pause.end < _seconds(self.end)


def _seconds(frames: int) -> float:
    return frames * FRAME / RATE


def _idle_frames(mel: Samples, is_last: bool) -> int:
    """Those to skip. Whisper's first time must be early, so it would fill a wait with words."""
    lead = steady_frames(mel) // 2
    if is_last and lead == len(mel) // 2 >= _SHORTEST:
        return lead
    return lead - _KEPT_LEAD if lead > _LONGEST_LEAD else 0


class _Recognition:
    def __init__(self, model: WhisperRecognizer, options: SpeechOptions) -> None:
        self._model, self._tokens, self._options = model, model.tokens, options
        config = model.tokens.config
        self._language = model.tokens.language(options.language)
        own = {name: getattr(options, name) for name in ("temperature", "num_beams", "seed")}
        asked, ends = structs.replace(model.defaults, **own), [model.tokens.end]
        self._decoding = with_model_defaults(asked, model.generation, ends, is_guided=False)
        check_combination(self._decoding, is_guided=False)
        said = model.tokenizer.encode(f" {options.prompt.strip()}".rstrip())
        said = [n for n in said if n < model.tokens.end][1 - config.max_position_embeddings // 2 :]
        self._prompt = [model.tokens.previous, *said] if said else []
        self._salt = options.cache_salt if model.reuses_prefixes else secrets.token_hex(16)
        self._audio, self._size = AudioBuffer(), config.max_source_positions * FRAME
        self._breaks: list[int] = []  # the samples at which some audio was left out

    def feed(self, samples: Samples) -> Iterator[Transcript]:
        audio = self._audio
        audio.append(samples)
        while audio.end - audio.start > self._size:
            yield from self._transcribe_window(audio.start + self._size, is_last=False)

    def skip(self, seconds: float) -> Iterator[Transcript]:
        """A window costs the same however short it is, so utterances share one."""
        if self._options.timestamps != "none" and seconds >= _BRIDGED:
            self._breaks = [at for at in self._breaks if at > self._audio.start] + [self._audio.end]
        return iter(())

    def flush(self) -> Iterator[Transcript]:
        return self._transcribe_until(self._audio.end)

    def _transcribe_until(self, end: int) -> Iterator[Transcript]:
        while self._audio.start < end:
            yield from self._transcribe_window(end, is_last=True)

    def _transcribe_window(self, end: int, *, is_last: bool) -> Iterator[Transcript]:
        """Whisper's times may be half a second off, so each cut moves to a pause."""
        audio, origin = self._audio, self._audio.start
        samples = audio.read(origin, end)
        frames = -(-len(samples) // FRAME)
        whole = frames if is_last else max(frames - _EDGE, frames // 2, 1)
        if is_silent(samples):
            yield self._pass_over(whole)
            return
        mel = self._mel(samples)
        if idle := _idle_frames(mel[: 2 * frames], is_last):
            yield self._pass_over(idle)
            return

        window = Window(self._model.engine, self._tokens, self._model.generation, mel, self._salt)
        pauses = Pauses(samples)
        detected, confidence, no_speech = window.probe()
        language = self._language or detected
        decoded = self._decode(window, language, is_last)
        spans, done = self._cut(decoded, frames, is_last)
        if not (spans and self._is_speech(decoded, no_speech)):
            later = max(pauses.nearest(frames - _OVERLAP), frames // 2, 1)
            yield self._pass_over(frames if is_last else later)
            return
        if done and not is_last:
            done = max(pauses.nearest(done), spans[-1].start + 1)
        elif not (done or decoded.is_whole):
            if frames >= _SHORTEST:
                yield from self._transcribe_until(origin + pauses.near_middle() * FRAME)
                return
            log.warning("The text from %.1f s on is cut short, for lack of tokens", origin / RATE)
        audio.forget_before(end := min(end, origin + (done or whole) * FRAME))

        if confidence >= _SURE:
            self._language = language
        breaks = self._breaks_in(origin, origin + len(samples))
        timed = []
        if self._options.timestamps == "word" or any(s.crosses(b) for s in spans for b in breaks):
            timed = self._timed(window, decoded, max(1, len(samples) // FRAME))
        text, segments = self._written(decoded, spans, timed, pauses, breaks, no_speech)
        placed = [
            retimed(s, lambda time, _: min(origin / RATE + time, end / RATE)) for s in segments
        ]
        yield Transcript(text, placed, language)

    def _breaks_in(self, origin: int, end: int) -> list[Break]:
        before, after = self._options.silence_duration_ms, self._options.prefix_padding_ms
        times = ((at - origin) / RATE for at in self._breaks if origin < at < end)
        return [Break(at - before / 1000, at, at + after / 1000) for at in times]

    def _pass_over(self, frames: int) -> Transcript:
        self._audio.forget_before(self._audio.start + frames * FRAME)
        return Transcript(language=self._language)

    def _mel(self, samples: Samples) -> Samples:
        padded = np.pad(samples, (0, self._size - len(samples)))
        return whisper_mel(padded, self._tokens.config.num_mel_bins)

    def _decode(self, window: Window, language: str, is_last: bool) -> Decoded:
        """With timestamps unless it is the last and whole: only they tell how far it got."""

        def decode(*, is_timed: bool) -> Decoded:
            opening = self._tokens.opening(language, self._options.task, is_timed=is_timed)
            return window.decode(self._prompt + opening, self._decoding, is_timed=is_timed)

        wants_times = self._options.timestamps != "none" or self._tokens.config.return_timestamps
        if is_last and not wants_times and (decoded := decode(is_timed=False)).is_whole:
            return decoded
        return decode(is_timed=True)

    def _is_speech(self, decoded: Decoded, no_speech: float) -> bool:
        is_brief = sum(token < self._tokens.end for token in decoded.tokens) <= _FEW
        if is_brief and no_speech > _SURELY_NO_SPEECH:
            return False
        config = self._tokens.config
        return (
            no_speech <= config.no_speech_threshold
            or decoded.avg_logprob >= config.logprob_threshold
        )

    def _timed(self, window: Window, decoded: Decoded, frames: int) -> list[TimedToken]:
        ids, aligned = decoded.tokens, window.align(decoded, frames)
        detokenizer = Detokenizer(self._model.tokenizer)
        texts = (detokenizer.add(token) if token < self._tokens.end else "" for token in ids)
        times = pairwise([0.0, *(_seconds(frame) for frame, _ in aligned)])
        return [
            TimedToken(token, text, *span, logprob)
            for token, text, span, (_, logprob) in zip(ids, texts, times, aligned, strict=True)
        ]

    def _written(
        self,
        decoded: Decoded,
        spans: list[_Span],
        timed: list[TimedToken],
        pauses: Pauses,
        breaks: list[Break],
        no_speech: float,
    ) -> tuple[str, list[Segment]]:
        """Times count from the start of the window."""
        facts, texts, segments = (decoded.avg_logprob, no_speech, decoded.temperature), [], []
        for places, start, end in spans:
            ids, span = decoded.tokens[places.start : places.stop], (_seconds(start), _seconds(end))
            texts.append(self._model.tokenizer.decode(ids))
            for part in by_utterance(timed[places.start : places.stop], span, pauses, breaks):
                if text := self._model.tokenizer.decode(own := ids[part.tokens]).strip():
                    segment = Segment(text, *part.span, own, *facts, part.words)
                    segments.append(confined(segment, *part.limits))
        segments = reconciled(segments)
        if self._options.timestamps != "word":
            segments = [replace(segment, words=[]) for segment in segments]
        return "".join(texts), segments

    def _cut(self, decoded: Decoded, frames: int, is_last: bool) -> tuple[list[_Span], int]:
        """The segments to keep, and the frame from which to go on, or 0 for the window's end.

        Text with no closing time, and a segment that reaches the edge, are left to the next window.
        """
        ids, first_time = decoded.tokens, self._tokens.first_time
        times = [(at, token - first_time) for at, token in enumerate(ids) if token >= first_time]
        between = (_Span(range(a + 1, b), start, end) for (a, start), (b, end) in pairwise(times))
        spans = [span for span in between if span.tokens and span.start < frames]
        if not spans:
            text = range(times[0][0] + 1 if times else 0, times[1][0] if times[1:] else len(ids))
            return [_Span(text, times[0][1] if times else 0, frames)] if text else [], 0
        if is_last:
            has_ended = decoded.is_whole and spans[-1].tokens.stop == len(ids) - 1
            return spans, frames if has_ended else spans[-1].end
        if spans[1:] and spans[-1].end > frames - _EDGE:
            spans.pop()
        return spans, spans[-1].end
