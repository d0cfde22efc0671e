"""Turning a prompt's attachments into frames, on a pool of threads."""

import hashlib
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from jaxinfer.config.schema import Media
from jaxinfer.errors import MediaError
from jaxinfer.multimodal import images, sources
from jaxinfer.multimodal.audio import RATE, read_audio
from jaxinfer.multimodal.cache import MediaCache
from jaxinfer.multimodal.gemma import (
    Gemma3Processor,
    GemmaAudioProcessor,
    GemmaImageProcessor,
    GemmaSamplesProcessor,
)
from jaxinfer.multimodal.phi import PhiAudioProcessor, PhiImageProcessor
from jaxinfer.multimodal.pixtral import PixtralProcessor
from jaxinfer.multimodal.processor import MediaProcessor, ProcessedMedia
from jaxinfer.multimodal.qwen import QwenVisionProcessor
from jaxinfer.multimodal.smolvlm import SmolProcessor
from jaxinfer.multimodal.videos import Video
from jaxinfer.platform.machine import usable_cores
from jaxinfer.text.messages import Attachment

MAX_ATTACHMENTS = 256
MAX_DECODED_PIXELS = 2**37  # of a prompt's videos. It is 36 minutes of 1080p, at 30 frames a second
_LOADING = threading.Lock()  # a caller's image reads its file on first use, and may be given twice


_PROCESSORS: dict[str, type[MediaProcessor]] = {
    "qwen2.5": QwenVisionProcessor,
    "qwen3": QwenVisionProcessor,
    "gemma4 vision": GemmaImageProcessor,
    "gemma4 audio": GemmaAudioProcessor,
    "gemma4 pixels": GemmaImageProcessor,
    "gemma4 samples": GemmaSamplesProcessor,
    "gemma3": Gemma3Processor,
    "idefics3": SmolProcessor,
    "pixtral": PixtralProcessor,
    "phi4 vision": PhiImageProcessor,
    "phi4 audio": PhiAudioProcessor,
}


def _key(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


class MediaLoader:
    def __init__(
        self, towers: Sequence[tuple[Any, int]], settings: Media, room: int, secret: bytes = b""
    ) -> None:
        """Takes each tower's config and the most tokens of its frames."""
        each = (_PROCESSORS[config.kind](config, most, room) for config, most in towers)
        self.processors = {
            kind: media_processor for media_processor in each for kind in media_processor.kinds
        }
        self._hosts = settings.allowed_hosts
        self._cache = MediaCache[ProcessedMedia](settings.cache_capacity, settings.live_capacity)
        threads = settings.preprocess_threads or min(16, usable_cores())
        self._threads = ThreadPoolExecutor(threads, "media")
        self._secret = secret or secrets.token_bytes(16)  # so nobody can search for like keys

    def prepare(self, attachments: Sequence[Attachment], salt: str = "") -> list[ProcessedMedia]:
        """The salt is in each frame's key, so no cache here or on a device is shared across it."""
        if len(attachments) > MAX_ATTACHMENTS:
            message = f"a prompt may have {MAX_ATTACHMENTS} images, videos and sounds"
            raise MediaError(message, "media_budget_exceeded")
        scope = _key(self._secret, salt.encode(errors="surrogatepass"))
        return list(self._threads.map(partial(self._named, scope=scope, decoded=[]), attachments))

    def _named(self, attachment: Attachment, scope: bytes, decoded: list[int]) -> ProcessedMedia:
        """`decoded` has the pixels of the prompt's videos so far."""
        try:
            with images.decoding(attachment.kind):
                return self._prepare(attachment, scope, decoded)
        except MediaError as error:
            message, code = f"the {attachment.kind} in {attachment.where}: {error}", error.code
        raise MediaError(message, code)  # here, so that no traceback holds on to its pixels

    def _prepare(self, attachment: Attachment, scope: bytes, decoded: list[int]) -> ProcessedMedia:
        kind, source, _ = attachment
        if kind == "image" and isinstance(source, Image.Image):
            images.check_size(source.height, source.width)
            with _LOADING:
                source.load()
            image = images.as_shown(source)
            key = _key(scope, repr(image.size).encode(), image.tobytes())
            return self._cache.find(key) or self._image(key, image)
        if kind == "audio" and isinstance(source, np.ndarray):
            key = _key(scope, repr((source.shape, source.dtype)).encode(), source.tobytes())
            return self._cache.find(key) or self._audio(key, source)
        data = sources.read(source, self._hosts)
        if found := self._cache.find(key := _key(scope, kind.encode(), data)):
            return found
        with self._cache.passing(len(data)):
            if kind == "video":
                return self._video(key, data, decoded)
            if kind == "audio":
                return self._audio(key, data)
            return self._image(key, images.open_image(data))

    def _image(self, key: bytes, image: Image.Image) -> ProcessedMedia:
        with self._cache.passing(images.DECODING_BYTES * image.height * image.width):
            return self._cached(
                key, self._counted(self.processors["image"].image(images.as_shown(image)))
            )

    def _video(self, key: bytes, data: bytes, decoded: list[int]) -> ProcessedMedia:
        decoded.append((video := Video(data)).pixels)
        if sum(decoded) > MAX_DECODED_PIXELS:
            raise MediaError("it is too long to decode", "media_budget_exceeded")
        return self._cached(key, self.processors["video"].video(video, self._cache))

    def _audio(self, key: bytes, source: Any) -> ProcessedMedia:
        media_processor, blocks, length = self.processors["audio"], [np.zeros(0, np.float32)], 0
        with closing(read_audio(source, None)) as decoded:
            for block in decoded:
                blocks.append(block)
                if (length := length + len(block)) > media_processor.most_samples:
                    most = f"{media_processor.most_samples / RATE:.0f} s"
                    message = f"it is longer than the {most} that engine.max_context has room for"
                    raise MediaError(message, "media_budget_exceeded")
        return self._cached(key, self._counted(media_processor.audio(np.concatenate(blocks))))

    def _counted(self, prepared: ProcessedMedia) -> ProcessedMedia:
        for frame in prepared.frames:
            self._cache.count(frame.patches)
        return prepared

    def _cached(self, key: bytes, prepared: ProcessedMedia) -> ProcessedMedia:
        frames = [f._replace(key=_key(key, b"%d" % n)) for n, f in enumerate(prepared.frames)]
        prepared = prepared._replace(frames=frames)
        self._cache.keep(key, prepared, sum(frame.patches.nbytes for frame in frames))
        return prepared
