"""What a prompt's images and audio have become by the time that the engine takes it."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy import ndarray


class Frame(NamedTuple):
    """What a tower encodes at once: an image or a crop, a moment of a video, or audio."""

    key: bytes  # of its content and its request's salt
    modality: str
    patches: ndarray
    sizes: tuple[int, ...]  # for the tower's `pack`
    tokens: int
    is_whole: bool = False  # its tokens attend to each other, so no step may end among them


class MultiModalInputs(NamedTuple):
    """The arrays have an entry for each token of the prompt."""

    frames: Sequence[Frame]
    owners: ndarray  # the number of its frame, or -1
    parts: ndarray  # which of that frame's tokens it is
    positions: ndarray  # [axes, tokens]
