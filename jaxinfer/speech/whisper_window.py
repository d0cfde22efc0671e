"""The requests that one window of audio takes. They share its pages, so it is encoded once."""

import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.config import Options
from jaxinfer.engine.encoder_inputs import SourceInputs
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.request import Event, Failed, Finished, Request, Scored, Token
from jaxinfer.frontend.params import beam_params, logit_biases, sampling_params, with_biases
from jaxinfer.sampling.metadata import SamplerOutput
from jaxinfer.sampling.sampler import Sampler
from jaxinfer.speech.alignment import first_frames
from jaxinfer.speech.whisper_tokens import WhisperLogitsProcessor, WhisperTokens

_RETRIES = (0.2, 0.4, 0.6, 0.8, 1.0)  # temperatures
_LOOPING = 2.4  # a ratio of compression, as are OpenAI's
_REPEATING = 4.0  # for text that ends by itself, as a refrain does


def compression_ratio(data: bytes) -> float:
    return len(data) / len(zlib.compress(data))


class Decoded(NamedTuple):
    opening: list[int]
    tokens: list[int]  # without the one that ended them
    avg_logprob: float
    temperature: float
    is_whole: bool


@dataclass(frozen=True)
class Window:
    engine: Engine
    tokens: WhisperTokens
    generation: GenerationDefaults
    mel: NDArray[Any]
    salt: str

    def probe(self) -> tuple[str, float, float]:
        """Its likeliest language, the probability of that, and of its having no speech."""
        tokens = self.tokens
        (output,) = self._scored([tokens.start], 0, "logits")
        logits = np.asarray(output.kept, np.float64)
        language = max(tokens.languages, key=lambda code: logits[tokens.languages[code]])
        chances = np.exp(logits - np.logaddexp.reduce(logits))
        return (
            language,
            float(chances[tokens.languages[language]]),
            float(chances[tokens.no_speech]),
        )

    def decode(self, opening: list[int], options: Options, *, is_timed: bool) -> Decoded:
        """One that goes in circles is tried again, ever hotter."""
        decoded = self._decode(opening, options, is_timed)
        for seed, temperature in enumerate(() if options.temperature else _RETRIES):
            text = np.array([n for n in decoded.tokens if n < self.tokens.end], np.uint16)
            if compression_ratio(text.tobytes()) < (_REPEATING if decoded.is_whole else _LOOPING):
                break
            hotter = {"temperature": temperature, "num_beams": 1, "seed": options.seed or seed}
            decoded = self._decode(opening, structs.replace(options, **hotter), is_timed)
        return decoded

    def align(self, decoded: Decoded, frames: int) -> list[tuple[int, float]]:
        """The frame at which each token ends, and its log-probability."""
        outputs = self._scored(
            decoded.opening + decoded.tokens, len(decoded.opening) - 1, "attention"
        )
        attention = np.stack([np.asarray(output.kept)[:, :frames] for output in outputs[1:]])
        logprobs = (output.ranking.chosen for output in outputs[:-1] if output.ranking)
        frames_of = first_frames(attention, self.tokens.config.median_filter_width)
        return list(zip(frames_of, logprobs, strict=True))

    def _decode(self, opening: list[int], options: Options, is_timed: bool) -> Decoded:
        ends, room = frozenset([self.tokens.end]), self.tokens.config.max_position_embeddings
        sampling = sampling_params(options, self.generation, len(opening))
        biases = logit_biases(options, self.generation, size := self.tokens.config.vocab_size)
        sampling = with_biases(sampling, biases, self.generation, (), size)
        sampler = Sampler(
            sampling, opening, ends, WhisperLogitsProcessor(self.tokens, is_timed=is_timed)
        )
        most, beams = (
            min(options.max_tokens or room, room - len(opening)),
            beam_params(options, ends, self.generation),
        )
        *events, end = self._run(Request(opening, most, sampler, ends, beams, ranks_reply="before"))
        assert isinstance(end, Finished)
        ids = [event.id for event in events if isinstance(event, Token)]
        spoken = [token for token in ids if token not in ends]
        logprob = end.logprob / len(ids)
        return Decoded(opening, spoken, logprob, sampling.temperature, end.reason == "stop")

    def _scored(self, prompt: Sequence[int], first: int, keeps: Any) -> list[SamplerOutput]:
        events = self._run(Request(prompt, 0, scores_from=first, keeps=keeps))
        return [event.output for event in events if isinstance(event, Scored)]

    def _run(self, request: Request) -> list[Event]:
        """Only the last event wakes this thread, which would take a core from the model."""
        events, ended = list[Event](), threading.Event()

        def on_event(event: Event) -> None:
            events.append(event)
            if isinstance(event, Finished | Failed):
                ended.set()

        places = [0] * self.tokens.config.max_source_positions
        encoder_inputs = SourceInputs(
            self.mel, places, keeps_attention=request.keeps == "attention"
        )
        cancel = self.engine.submit(
            replace(request, encoder_inputs=encoder_inputs, cache_salt=self.salt), on_event
        )
        try:
            ended.wait()
        finally:
            cancel()
        if isinstance(last := events[-1], Failed):
            raise last.error
        return events
