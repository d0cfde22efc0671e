"""The part of a recording that is still needed."""

import numpy as np

from jaxinfer.multimodal.audio import Samples


class AudioBuffer:
    """Samples go by their numbers in the whole recording."""

    def __init__(self) -> None:
        self._samples: Samples = np.zeros(0, np.float32)
        self.end = 0

    @property
    def start(self) -> int:
        return self.end - len(self._samples)

    def append(self, samples: Samples) -> None:
        self._samples, self.end = np.concatenate([self._samples, samples]), self.end + len(samples)

    def forget_before(self, sample: int) -> None:
        self._samples = self._samples[max(0, sample - self.start) :]

    def read(self, start: int, end: int) -> Samples:
        """With zeros for those that it does not have."""
        out, first = np.zeros(end - start, np.float32), max(start, self.start)
        held = self._samples[first - self.start : max(0, end - self.start)]
        out[first - start :][: len(held)] = held
        return out
