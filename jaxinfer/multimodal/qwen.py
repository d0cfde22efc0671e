"""Qwen's image and video processor: resizing, sampling frames and cutting patches."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import numpy as np
from PIL import Image

from jaxinfer.errors import MediaError
from jaxinfer.models.qwen_vision_config import VisionConfig
from jaxinfer.multimodal.cache import MediaCache
from jaxinfer.multimodal.images import DECODING_BYTES
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.processor import MediaProcessor, PlaceholderRun, ProcessedMedia
from jaxinfer.multimodal.videos import Video

_STAMP_TOKENS, _FRAME_TOKENS = 16, 32  # around a frame of video, and the fewest worth showing of it

Grid = tuple[int, int]  # rows and columns of tokens


class QwenVisionProcessor(MediaProcessor):
    config: VisionConfig
    kinds = ("image", "video")

    @property
    def tokens(self) -> dict[str, str]:
        pads = {kind: f"<|{kind}_pad|>" for kind in self.kinds}
        return {"start": "<|vision_start|>", "end": "<|vision_end|>"} | pads

    def image(self, image: Image.Image) -> ProcessedMedia:
        c = self.config
        height, width = c.image_size or (image.height, image.width)
        pixels = (1, math.inf) if c.image_size else c.image_pixels
        grid = _grid(c, height, width, pixels, self.most_tokens)
        return ProcessedMedia(
            [_frame(c, [image], grid)], "{start}{image}{end}", [_run(grid, [0], [0])]
        )

    def video(self, video: Video, cache: MediaCache[ProcessedMedia]) -> ProcessedMedia:
        c, together = self.config, self.config.temporal_patch_size
        if c.video_refusal:
            raise MediaError(f"the model's video processor is not supported with {c.video_refusal}")
        most = together * max(2, self.room // (_STAMP_TOKENS + _FRAME_TOKENS))
        numbers = _sampled(c, video.count, video.rate, most)
        spacing = together * video.count / ((count := len(numbers)) * video.rate)
        numbers += numbers[-1:] * (-len(numbers) % together)
        groups = [numbers[at : at + together] for at in range(0, len(numbers), together)]
        tokens = max(1, min(self.most_tokens, self.room // len(groups) - _STAMP_TOKENS))
        grid, frames = _video_grid(c, video.height, video.width, count, tokens), []
        cache.check(len(groups) * math.prod(grid) * c.token_patches * c.patch_values)
        decoding = cache.passing(together * DECODING_BYTES * video.height * video.width)
        with decoding, closing(video.frames(numbers)) as pictures:
            for index in range(len(groups)):
                shown = list(islice(pictures, together))
                if not index:  # it may have been turned upright
                    grid = _video_grid(c, *shown[0].size[::-1], count, tokens)
                frames.append(_frame(c, shown, grid))
                cache.count(frames[-1].patches)

        each = range(len(frames))
        if c.kind == "qwen2.5":
            times = [int(n * c.tokens_per_second * spacing + 1e-6) for n in each]
            return ProcessedMedia(frames, "{start}{video}{end}", [_run(grid, each, times)])
        seconds = ((group[0] / video.rate + group[-1] / video.rate) / 2 for group in groups)
        text = "".join(f"<{at:.1f} seconds>{{start}}{{video}}{{end}}" for at in seconds)
        return ProcessedMedia(frames, text, [_run(grid, [n], [0]) for n in each])


def _run(grid: Grid, frames: Sequence[int], times: Sequence[int]) -> PlaceholderRun:
    """A token's positions are its time, its row and its column."""
    nth, row, column = np.indices((len(frames), *grid), np.int32).reshape(3, -1)
    positions = np.array([np.take(times, nth), row, column], np.int32)
    return PlaceholderRun(np.take(frames, nth), row * grid[1] + column, positions)


def _video_grid(c: VisionConfig, height: int, width: int, frames: int, most_tokens: int) -> Grid:
    """Qwen2.5's range of pixels is that of a frame, and Qwen3's that of all together."""
    (least, most), together = c.video_pixels, c.temporal_patch_size
    cap, floor = c.max_video_tokens * c.token_side**2, int(1.05 * least)
    if c.kind == "qwen2.5":
        if c.cap_pixels_per_frame:
            most = max(min(most, int(0.9 * cap) * together // frames), floor)
        return _grid(c, height, width, (least, most), most_tokens)
    if c.cap_pixels_per_frame:
        most = frames * max(min(cap, most // frames), floor)
    if (scale := c.token_side / min(height, width)) > 1:
        height, width = int(height * scale), int(width * scale)
    frames += -frames % together
    return _grid(c, height, width, (least / frames, most / frames), most_tokens)


def _grid(c: VisionConfig, height: int, width: int, pixels: Sequence[float], limit: int) -> Grid:
    """The nearest in whole tokens, unless it is too large or too small."""
    side = c.token_side
    least, most = (min(bound, limit * side**2) for bound in pixels)
    grid = [round(size / side) for size in (height, width)]
    if (area := grid[0] * grid[1] * side**2) > most:
        factor = math.sqrt(height * width / most)
        grid = [math.floor(size / factor / side) for size in (height, width)]
    elif area < least:
        factor = math.sqrt(least / (height * width))
        grid = [math.ceil(size * factor / side) for size in (height, width)]
    rows, columns = (max(1, min(size, limit)) for size in grid)
    return min(rows, limit // columns), columns


def _sampled(c: VisionConfig, count: int, rate: float, most: int) -> list[int]:
    """Which frames of a video are shown."""
    together = c.temporal_patch_size
    wanted = min(max(int(count / rate * c.fps), c.min_frames), c.max_frames, count)
    if c.kind == "qwen3":
        wanted = min(c.num_frames or wanted, most)
        return np.linspace(0, count - 1, wanted).round().astype(int).tolist()
    if c.num_frames:
        wanted = min(round(c.num_frames / together) * together, count)
    wanted = max(1, min(wanted, most) // together * together)
    return [n * count // wanted for n in range(wanted)]


def _frame(c: VisionConfig, images: Sequence[Image.Image], grid: Grid) -> Frame:
    """Its patches go token by token. A single image is repeated."""
    (rows, columns), merge, side = grid, c.spatial_merge_size, c.patch_size
    size = columns * c.token_side, rows * c.token_side
    resized = np.stack(
        [np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images]
    )
    pixels = resized.reshape(-1, rows, merge, side, columns, merge, side, 3)
    pixels = np.broadcast_to(pixels, (c.temporal_patch_size, *pixels.shape[1:]))
    patches = pixels.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, c.patch_values)
    return Frame(b"", "vision", patches, grid, rows * columns)
