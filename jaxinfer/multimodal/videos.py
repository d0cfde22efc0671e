"""Some frames of a video, decoded one at a time."""

import io
import math
import struct
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from numpy.typing import NDArray
from PIL import Image, ImageOps

from jaxinfer.errors import MediaError
from jaxinfer.multimodal.images import MAX_PIXELS, check_size

MAX_FRAMES = 2**18
_DRIFT, _EVEN_RATE = 0.1, 30.0  # seconds from a steady rate, and frames a second in its place

# Others, such as playlists, would have FFmpeg open further files or URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,ogg"


def _open(data: bytes) -> Any:
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(MAX_PIXELS)}
    container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    if not container.streams.video:
        container.close()
        raise MediaError("it has no pictures")
    return container


def _upright(frame: Any, size: tuple[int, int]) -> Image.Image:
    image = frame.to_image().resize(size)
    # `frame.side_data` would make a cycle, which keeps the frame until the next collection.
    if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    if a * d < b * c:
        image = ImageOps.flip(image)
    return image.rotate(round(math.degrees(math.atan2(-b, a))), expand=True)


def _display_size(stream: Any) -> tuple[int, int]:
    """With square pixels, and no more of them."""
    aspect = min(max(float(stream.sample_aspect_ratio or 1), 1 / 4), 4)
    width, height = stream.width * min(aspect, 1), stream.height / max(aspect, 1)
    return math.ceil(width), math.ceil(height)


def _seconds(stamps: list[tuple[int | None, int | None]], unit: Any) -> NDArray[Any] | None:
    """When each frame is shown. There is no telling if the clock is missing, or is set back."""
    shown, decoded = np.array(stamps, float).T
    if np.isnan(shown).any() or (np.diff(decoded) < 0).any():
        return None
    return (np.sort(shown) - shown.min()) * float(unit)


class Video:
    """It has `count` frames at a steady `rate`. A file with an uneven one is sampled to be so."""

    def __init__(self, data: bytes) -> None:
        """Reads its sizes and times without decoding it."""
        with _open(data) as container:
            stream = container.streams.video[0]
            self.height, self.width = stream.height, stream.width
            check_size(self.height, self.width)
            packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
            stamps = [(packet.pts, packet.dts) for packet in islice(packets, MAX_FRAMES + 1)]
            if len(stamps) > MAX_FRAMES:
                raise MediaError("it is too long to decode", "media_budget_exceeded")
            if not stamps:
                raise MediaError("it has no pictures")
            self.rate = float(stream.average_rate or stream.guessed_rate or 24)
            self._size, seconds = _display_size(stream), _seconds(stamps, stream.time_base)
        self._data, self.count, self._uneven = data, len(stamps), None
        self.pixels = self.count * self.height * self.width
        if seconds is not None and abs(seconds - np.arange(self.count) / self.rate).max() > _DRIFT:
            self._uneven, self.rate = seconds, _EVEN_RATE
            self.count = math.ceil(seconds[-1] * _EVEN_RATE) + 1

    def frames(self, numbers: Sequence[int]) -> Generator[Image.Image, None, None]:
        """Upright. The numbers must not fall."""
        if self._uneven is not None:
            numbers = (
                self._uneven.searchsorted(np.divide(numbers, self.rate), "right") - 1
            ).tolist()
        with _open(self._data) as container:
            # A stream could grow as it goes. MPEG decoders count 280 rows of scratch as a picture.
            most = (max(self.height, 280) + 128) * (self.width + 256)
            container.streams.video[0].codec_context.options = {"max_pixels": str(most)}
            decoded, at, frame = container.decode(video=0), -1, None
            for number in numbers:
                for frame in islice(decoded, number - at):  # noqa: B007
                    at += 1
                if frame is None or at < number - 2:  # a stream may begin with unusable frames
                    raise MediaError("it is damaged: it has fewer frames than it says")
                yield _upright(frame, self._size)
