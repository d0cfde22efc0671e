"""Some frames of a video, decoded one at a time."""

import io
import math
import struct
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any

import av
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageOps

from jaxinfer.errors import MediaError
from jaxinfer.media.images import MAX_PIXELS, check_size

MAX_FRAMES = 2**18

# Others, such as playlists, would have FFmpeg open further files or URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,ogg"


def _open(data: bytes) -> Any:
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(MAX_PIXELS)}
    container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    if not container.streams.video:
        container.close()
        raise MediaError("it has no pictures")
    return container


def _upright(frame: Any) -> Image.Image:
    image = frame.to_image()
    # `frame.side_data` would make a cycle, which keeps the frame until the next collection.
    if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    if a * d < b * c:
        image = ImageOps.flip(image)
    return image.rotate(round(math.degrees(math.atan2(-b, a))), expand=True)


class Video:
    def __init__(self, data: bytes) -> None:
        """Reads its sizes, and counts its frames without decoding them."""
        with _open(data) as container:
            stream = container.streams.video[0]
            self.height, self.width = stream.height, stream.width
            check_size(self.height, self.width)
            packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
            self.count = sum(1 for _ in islice(packets, MAX_FRAMES + 1))
            self.rate = float(stream.average_rate or stream.guessed_rate or 24)
        if self.count > MAX_FRAMES:
            raise MediaError("it is too long to decode", "media_budget_exceeded")
        if not self.count:
            raise MediaError("it has no pictures")
        self._data = data

    def frames(self, numbers: Sequence[int]) -> Generator[Image.Image, None, None]:
        """Upright. The numbers must not fall."""
        with _open(self._data) as container:
            most = (self.height + 128) * (self.width + 128)  # a stream could grow as it goes
            container.streams.video[0].codec_context.options = {"max_pixels": str(most)}
            decoded, at, frame = container.decode(video=0), -1, None
            for number in numbers:
                for frame in islice(decoded, number - at):  # noqa: B007
                    at += 1
                if frame is None or at < number - 2:  # a stream may begin with unusable frames
                    raise MediaError("it is damaged: it has fewer frames than it says")
                yield _upright(frame)
