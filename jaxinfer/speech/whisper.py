"""Whisper on a sound of any length: each window begins where the one before it was last sure."""

import logging
import secrets
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import structs

from jaxinfer.config import Settings, default_options
from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.engine.engine import Engine
from jaxinfer.errors import RequestError
from jaxinfer.media.audio import RATE, Samples
from jaxinfer.models.whisper import WhisperConfig
from jaxinfer.resolving import check_combination
from jaxinfer.speech.mel import WHISPER_HOP, steady_frames, whisper_mel
from jaxinfer.speech.recognizer import is_silent
from jaxinfer.speech.tape import Tape
from jaxinfer.speech.transcript import Segment, Timed, Transcript, words_of
from jaxinfer.speech.whisper_tokens import WhisperTokens
from jaxinfer.speech.whisper_window import Decoded, Window
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer

log = logging.getLogger(__name__)

_FRAME = 2 * WHISPER_HOP  # the samples of one timestamp's step
_EDGE = 25  # frames at the end of a window, in which a word may be cut short
_TENFOLD = 12  # frames that a cut may move, to where there is a tenth of the power
_LONGEST_LEAD, _KEPT_LEAD = 75, 20  # frames before anything happens
_OVERLAP = 250  # frames at the end of a window without speech, where a sentence may have begun
_NO_SPEECH, _UNSURE = 0.6, -1.0  # OpenAI's thresholds
_SURE = 0.5  # of a language, so that it is kept for later windows


class WhisperRecognizer:
    has_fixed_cost = True

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, config: WhisperConfig, settings: Settings
    ) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self.tokens, self.defaults = WhisperTokens(tokenizer, config), default_options(settings)
        self.shares = settings.context_cache.prefix_reuse

    def begin(self, options: SpeechOptions) -> "_Recognition":
        if options.blank_penalty:
            raise RequestError("blank_penalty is for CTC and transducer models")
        if options.task == "translate" and not self.tokens.config.is_multilingual:
            raise RequestError("this model knows only English, so it cannot translate")
        return _Recognition(self, options)


class _Span(NamedTuple):
    """A segment of a window."""

    tokens: range
    start: int  # a frame
    end: int


def _nearest_pause(samples: Samples, frame: int) -> int:
    """Whisper's times may be half a second off, and a cut within a word would lose it."""
    power = np.convolve(samples.reshape(-1, _FRAME).var(axis=1), np.ones(9), "same")
    distance = abs(np.arange(len(power)) - frame)
    return int((np.log10(power + 1e-6) + distance / _TENFOLD).argmin())


class _Recognition:
    def __init__(self, model: WhisperRecognizer, options: SpeechOptions) -> None:
        self._model, self._tokens, self._options = model, model.tokens, options
        config = model.tokens.config
        self._language = model.tokens.language(options.language)
        own = {name: getattr(options, name) for name in ("temperature", "num_beams", "seed")}
        self._decoding = structs.replace(model.defaults, **own)
        check_combination(self._decoding, config.vocab_size, is_guided=False)
        said = model.tokenizer.encode(f" {options.prompt.strip()}".rstrip())
        said = [n for n in said if n < model.tokens.end][1 - config.max_position_embeddings // 2 :]
        self._prompt = [model.tokens.previous, *said] if said else []
        self._salt = "" if model.shares else secrets.token_hex(16)
        self._tape, self._size = Tape(), config.max_source_positions * _FRAME

    def feed(self, samples: Samples) -> Iterator[Transcript]:
        self._tape.append(samples)
        while self._tape.end - self._tape.start > self._size:
            yield self._transcribe_window(is_last=False)

    def flush(self) -> Iterator[Transcript]:
        while self._tape.end > self._tape.start:
            yield self._transcribe_window(is_last=True)

    def _transcribe_window(self, *, is_last: bool) -> Transcript:
        tape, tokens, options = self._tape, self._tokens, self._options
        origin, length = tape.start, min(self._size, tape.end - tape.start)
        frames, samples = -(-length // _FRAME), tape.read(origin, origin + self._size)
        whole = frames if is_last else max(frames - _EDGE, frames // 2, 1)
        if is_silent(samples[:length]):
            tape.forget_before(origin + whole * _FRAME)
            return Transcript(language=self._language)

        mel = whisper_mel(samples, tokens.config.num_mel_bins)
        if (lead := steady_frames(mel[: 2 * frames]) // 2) > _LONGEST_LEAD:
            # Its first time must be early, so it would make up words to fill the wait.
            has_ended = is_last and lead == frames
            tape.forget_before(origin + (lead if has_ended else lead - _KEPT_LEAD) * _FRAME)
            return Transcript(language=self._language)

        window = Window(self._model.engine, tokens, mel, self._salt)
        heard, confidence, no_speech = window.probe()
        language, is_timed = self._language or heard, options.timestamps != "none" or not is_last
        opening = self._prompt + tokens.opening(language, options.task, is_timed=is_timed)
        decoded = window.decode(opening, self._decoding, is_timed=is_timed)
        if not (is_timed or decoded.is_whole):  # only timestamps tell how far it got
            opening = opening[:-1]
            decoded = window.decode(opening, self._decoding, is_timed=True)
        is_speech = no_speech <= _NO_SPEECH or decoded.avg_logprob >= _UNSURE
        spans, done = self._cut(decoded, frames, is_last) if is_speech else ([], 0)
        if done and not is_last:
            done = max(_nearest_pause(samples, done), spans[-1].start + 1)
            spans[-1] = spans[-1]._replace(end=min(spans[-1].end, done))
        elif not (spans or is_last):
            done = max(_nearest_pause(samples, frames - _OVERLAP), frames // 2, 1)
        elif spans and not (done or decoded.is_whole):
            log.warning("The text from %.1f s on is cut short, for lack of tokens", origin / RATE)
        tape.forget_before(origin + (done or whole) * _FRAME)
        if not spans:
            return Transcript(language=self._language)

        def seconds(frame: int) -> float:
            return (origin + min(frame * _FRAME, length)) / RATE

        if confidence >= _SURE:
            self._language = language
        ids, timed = decoded.tokens, list[Timed]()
        if options.timestamps == "word":
            aligned = window.align(opening, ids, max(1, length // _FRAME))
            detokenizer, ends = Detokenizer(self._model.tokenizer), [0, *(n for n, _ in aligned)]
            for token, (_, logprob), (start, end) in zip(ids, aligned, pairwise(ends), strict=True):
                text = detokenizer.add(token) if token < tokens.end else ""
                timed.append(Timed(token, text, seconds(start), seconds(end), logprob))
        facts, texts, segments = (decoded.avg_logprob, no_speech, decoded.temperature), [], []
        for places, start, end in spans:
            texts.append(self._model.tokenizer.decode(own := ids[places.start : places.stop]))
            if text := texts[-1].strip():
                words = words_of(timed[places.start : places.stop])
                segments.append(Segment(text, seconds(start), seconds(end), own, *facts, words))
        return Transcript("".join(texts), segments, language)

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
