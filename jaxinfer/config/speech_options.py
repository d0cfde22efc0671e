"""What one transcription may set, over the defaults from `[speech]` and `[generation]`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from jaxinfer.config.options import CacheSalt, read_given
from jaxinfer.config.schema import Beams, BlankPenalty, Language, Pause, Section, Settings
from jaxinfer.config.values import Probability, Seed
from jaxinfer.errors import RequestError

LOWEST_RATE, HIGHEST_RATE = 1000, 768_000


RATE = 16_000  # of the samples that every model hears


class SpeechOptions(Section, frozen=True):
    """docs/reference/speech.md says what each means."""

    language: Language = "auto"
    task: Literal["transcribe", "translate"] = "transcribe"
    timestamps: Literal["none", "segment", "word"] = "none"
    prompt: Annotated[str, Meta(max_length=2**14)] = ""
    temperature: Annotated[float, Meta(ge=0, le=1e4)] | None = None
    num_beams: Beams | None = None
    seed: Seed = None
    blank_penalty: BlankPenalty = 0.0
    sample_rate: Annotated[int, Meta(ge=LOWEST_RATE, le=HIGHEST_RATE)] | None = None
    cache_salt: CacheSalt = ""
    vad: bool = False
    threshold: Probability = 0.5
    silence_duration_ms: Pause = 500
    prefix_padding_ms: Pause = 300


class CueLimits(Section, frozen=True):
    """Of each subtitle."""

    max_line_width: Annotated[int, Meta(ge=2, le=1000)] = 42
    max_line_count: Annotated[int, Meta(ge=1, le=10)] = 2
    max_duration: Annotated[float, Meta(ge=0.1, le=3600)] = 7.0  # seconds


def read_cue_limits(**given: Any) -> CueLimits:
    return CueLimits(**read_given(CueLimits, given))


VAD_TUNING = ("threshold", "silence_duration_ms", "prefix_padding_ms")


def read_speech_options(
    given: Mapping[str, Any], settings: Settings, saved: SpeechOptions
) -> SpeechOptions:
    """None leaves an option as configured, or else as saved. Tuning the detector turns it on."""
    speech, generation = settings.speech, settings.generation
    configured = structs.replace(
        saved,
        language=saved.language if speech.language is None else speech.language,
        temperature=generation.sampling.temperature,
        num_beams=generation.search.num_beams,
        seed=generation.sampling.seed,
        blank_penalty=speech.blank_penalty,
        vad=speech.vad.enabled,
        **{name: getattr(speech.vad, name) for name in VAD_TUNING},
    )
    values = read_given(SpeechOptions, given)
    tuned = [name for name in VAD_TUNING if name in values]
    if tuned and not values.setdefault("vad", True):
        raise RequestError(f"{tuned[0]} needs vad")
    return structs.replace(configured, **values)
