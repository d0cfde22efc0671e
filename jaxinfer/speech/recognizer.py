"""What the fronts ask of a speech model of any kind."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.multimodal.audio import Samples
from jaxinfer.speech.transcript import Transcript

_FAINTEST = 1e-4  # 80 dB below full scale


class Recognition(Protocol):
    """Of one recording. Its times count only the samples that it was fed."""

    def feed(self, samples: Samples) -> Iterator[Transcript]: ...

    def skip(self, seconds: float) -> Iterator[Transcript]:
        """Another utterance follows, and so much audio before it has been left out."""

    def flush(self) -> Iterator[Transcript]:
        """Transcribes all that it holds. More may follow, as a new utterance."""


class Recognizer(Protocol):
    saved: SpeechOptions  # the model's own defaults

    def begin(self, options: SpeechOptions) -> Recognition:
        """Refuses the options that it cannot honour."""


def is_silent(samples: Samples) -> bool:
    """Models make words up for such audio."""
    return not len(samples) or bool(np.ptp(samples) < 2 * _FAINTEST)
