"""A multimodal processor: it cuts images or audio into frames, and gives their placeholders."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jaxinfer.multimodal.cache import MediaCache
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.videos import Video


class PlaceholderRun(NamedTuple):
    """The tokens that one pad of the text stands for."""

    frames: NDArray[Any]  # the number of each one's frame
    parts: NDArray[Any]  # which of that frame's tokens it is
    positions: NDArray[Any]  # [axes, tokens] from the run's first

    @staticmethod
    def plain(frames: Any, parts: NDArray[Any]) -> "PlaceholderRun":
        return PlaceholderRun(
            np.broadcast_to(frames, parts.shape), parts, np.arange(len(parts))[None]
        )


class ProcessedMedia(NamedTuple):
    frames: list[Frame]
    text: str  # with a processor's `tokens` by their names, in braces
    runs: list[PlaceholderRun]


class MediaProcessor:
    kinds: tuple[str, ...]  # of attachment, for each of which it has a method

    def __init__(self, config: Any, most_tokens: int, room: int) -> None:
        """A frame has up to `most_tokens`, and an attachment may take up to `room`."""
        self.config, self.most_tokens, self.room = config, min(most_tokens, room), room

    @property
    def tokens(self) -> Mapping[str, str | int]:
        """Spellings or ids, by name. Those that are named as a kind are pads."""
        raise NotImplementedError

    def image(self, image: Image.Image) -> ProcessedMedia:
        """Here and below, the frames are given their keys afterwards."""
        raise NotImplementedError

    def video(self, video: Video, cache: MediaCache[ProcessedMedia]) -> ProcessedMedia:
        raise NotImplementedError

    def audio(self, samples: NDArray[np.float32]) -> ProcessedMedia:
        raise NotImplementedError

    @property
    def most_samples(self) -> int:
        raise NotImplementedError

    def among(self, frame: Frame, kinds: Collection[str]) -> Frame:
        """In a prompt that has those kinds of attachment."""
        return frame
