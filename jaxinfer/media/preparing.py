"""Turning a prompt's attachments into frames, on a pool of threads."""

import hashlib
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from PIL import Image

from jaxinfer.config.schema import Media
from jaxinfer.errors import MediaError
from jaxinfer.machine import usable_cores
from jaxinfer.media import images, patches, sources
from jaxinfer.media.memory import Memory
from jaxinfer.models.qwen_vision import VisionConfig
from jaxinfer.runtime.work import Frame
from jaxinfer.text.messages import Attachment

MAX_ATTACHMENTS = 256
MAX_DECODED_PIXELS = 2**37  # of a prompt's videos. It is 36 minutes of 1080p, at 30 frames a second
_STAMP_TOKENS, _FRAME_TOKENS = 16, 32  # around a frame of video, and the fewest worth showing of it
_DECODING_BYTES = 12  # for each pixel: the image, and two copies of it on the way to RGB
_LOADING = threading.Lock()  # a caller's image reads its file on first use, and may be given twice


class Prepared(NamedTuple):
    frames: list[Frame]
    seconds: list[float]  # of each, if it is a video
    spacing: float = 0  # seconds from one to the next, on average


class Preparer:
    def __init__(self, config: VisionConfig, settings: Media, most_tokens: int, room: int) -> None:
        """A frame has up to `most_tokens`, and an attachment is shrunk to take up to `room`."""
        self.config, self._hosts = config, settings.allowed_hosts
        self._most_tokens, self._room = min(most_tokens, room), room
        self._memory = Memory[Prepared](settings.cache_capacity, settings.live_capacity)
        threads = settings.preprocess_threads or min(16, usable_cores())
        self._threads = ThreadPoolExecutor(threads, "media")
        self._secret = secrets.token_bytes(16)  # so that nobody can search for keys that are alike

    def prepare(self, attachments: Sequence[Attachment]) -> list[Prepared]:
        if len(attachments) > MAX_ATTACHMENTS:
            message = f"a prompt may have {MAX_ATTACHMENTS} images and videos"
            raise MediaError(message, "media_budget_exceeded")
        return list(self._threads.map(partial(self._named, decoded=[]), attachments))

    def _named(self, attachment: Attachment, decoded: list[int]) -> Prepared:
        """`decoded` has the pixels of the prompt's videos so far."""
        try:
            with images.decoding(attachment.kind):
                return self._prepare(attachment, decoded)
        except MediaError as error:
            message, code = f"the {attachment.kind} in {attachment.where}: {error}", error.code
        raise MediaError(message, code)  # here, so that no traceback holds on to its pixels

    def _prepare(self, attachment: Attachment, decoded: list[int]) -> Prepared:
        kind, source, _ = attachment
        if kind == "image" and isinstance(source, Image.Image):
            images.check_size(source.height, source.width)
            with _LOADING:
                source.load()
            image = images.as_shown(source)
            key = self._key(repr(image.size).encode(), image.tobytes())
            return self._memory.find(key) or self._image(key, image)
        data = sources.read(source, self._hosts)
        if found := self._memory.find(key := self._key(kind.encode(), data)):
            return found
        with self._memory.passing(len(data)):
            if kind == "video":
                return self._video(key, data, decoded)
            return self._image(key, images.open_image(data))

    def _key(self, kind: bytes, data: bytes) -> bytes:
        return hashlib.sha256(self._secret + hashlib.sha256(data).digest() + kind).digest()

    def _image(self, key: bytes, image: Image.Image) -> Prepared:
        with self._memory.passing(_DECODING_BYTES * image.height * image.width):
            image = images.as_shown(image)
            grid = patches.image_grid(self.config, image.height, image.width, self._most_tokens)
            return self._kept(key, Prepared([self._frame(key, [image], grid)], []))

    def _video(self, key: bytes, data: bytes, decoded: list[int]) -> Prepared:
        from jaxinfer.media.videos import Video  # FFmpeg is slow to load

        video, c, together = Video(data), self.config, self.config.temporal_patch_size
        decoded.append(video.pixels)
        if sum(decoded) > MAX_DECODED_PIXELS:
            raise MediaError("it is too long to decode", "media_budget_exceeded")
        most = together * max(2, self._room // (_STAMP_TOKENS + _FRAME_TOKENS))
        numbers = patches.sampled(c, video.count, video.rate, most)
        spacing = together * video.count / (len(numbers) * video.rate)
        numbers += numbers[-1:] * (-len(numbers) % together)
        groups = [numbers[at : at + together] for at in range(0, len(numbers), together)]
        tokens = max(1, min(self._most_tokens, self._room // len(groups) - _STAMP_TOKENS))
        frames: list[Frame] = []
        each = patches.video_grid(c, video.height, video.width, len(numbers), tokens)
        self._memory.check(len(groups) * each[0] * each[1] * c.token_patches * c.patch_values)
        decoding = self._memory.passing(together * _DECODING_BYTES * video.height * video.width)
        with decoding, closing(video.frames(numbers)) as pictures:
            for index in range(len(groups)):
                shown = list(islice(pictures, together))
                if not index:  # it may have been turned upright
                    grid = patches.video_grid(c, *shown[0].size[::-1], len(numbers), tokens)
                frames.append(self._frame(self._key(b"%d" % index, key), shown, grid))
        seconds = [(group[0] / video.rate + group[-1] / video.rate) / 2 for group in groups]
        return self._kept(key, Prepared(frames, seconds, spacing))

    def _frame(self, key: bytes, shown: Sequence[Image.Image], grid: patches.Grid) -> Frame:
        self._memory.count(cut := patches.cut(self.config, shown, grid))
        return Frame(key, cut, *grid)

    def _kept(self, key: bytes, prepared: Prepared) -> Prepared:
        self._memory.keep(key, prepared, sum(frame.patches.nbytes for frame in prepared.frames))
        return prepared
