"""How Qwen's models want pictures sized, sampled and cut."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import numpy as np
from PIL import Image

from jaxinfer.media.images import DECODING_BYTES
from jaxinfer.media.memory import Memory
from jaxinfer.media.presenting import Prepared, Presenter, Run
from jaxinfer.media.videos import Video
from jaxinfer.models.qwen_vision_config import VisionConfig
from jaxinfer.runtime.work import Frame

_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_FRAMES = 2, 4, 768
_STAMP_TOKENS, _FRAME_TOKENS = 16, 32  # around a frame of video, and the fewest worth showing of it

Grid = tuple[int, int]  # rows and columns of tokens


class QwenPictures(Presenter):
    config: VisionConfig
    kinds = ("image", "video")

    @property
    def tokens(self) -> dict[str, str]:
        pads = {kind: f"<|{kind}_pad|>" for kind in self.kinds}
        return {"start": "<|vision_start|>", "end": "<|vision_end|>"} | pads

    def image(self, image: Image.Image) -> Prepared:
        c = self.config
        grid = _grid(c, image.height, image.width, c.image_pixels, self.most_tokens)
        return Prepared([_frame(c, [image], grid)], "{start}{image}{end}", [_run(grid, [0], [0])])

    def video(self, video: Video, memory: Memory[Prepared]) -> Prepared:
        c, together = self.config, self.config.temporal_patch_size
        most = together * max(2, self.room // (_STAMP_TOKENS + _FRAME_TOKENS))
        numbers = _sampled(c, video.count, video.rate, most)
        spacing = together * video.count / (len(numbers) * video.rate)
        numbers += numbers[-1:] * (-len(numbers) % together)
        groups = [numbers[at : at + together] for at in range(0, len(numbers), together)]
        tokens = max(1, min(self.most_tokens, self.room // len(groups) - _STAMP_TOKENS))
        grid, frames = _video_grid(c, video.height, video.width, len(numbers), tokens), []
        memory.check(len(groups) * math.prod(grid) * c.token_patches * c.patch_values)
        decoding = memory.passing(together * DECODING_BYTES * video.height * video.width)
        with decoding, closing(video.frames(numbers)) as pictures:
            for index in range(len(groups)):
                shown = list(islice(pictures, together))
                if not index:  # it may have been turned upright
                    grid = _video_grid(c, *shown[0].size[::-1], len(numbers), tokens)
                frames.append(_frame(c, shown, grid))
                memory.count(frames[-1].patches)

        each = range(len(frames))
        if c.kind == "qwen2.5":
            times = [int(n * c.tokens_per_second * spacing + 1e-6) for n in each]
            return Prepared(frames, "{start}{video}{end}", [_run(grid, each, times)])
        seconds = ((group[0] / video.rate + group[-1] / video.rate) / 2 for group in groups)
        text = "".join(f"<{at:.1f} seconds>{{start}}{{video}}{{end}}" for at in seconds)
        return Prepared(frames, text, [_run(grid, [n], [0]) for n in each])


def _run(grid: Grid, frames: Sequence[int], times: Sequence[int]) -> Run:
    """A token's positions are its time, its row and its column."""
    nth, row, column = np.indices((len(frames), *grid), np.int32).reshape(3, -1)
    positions = np.array([np.take(times, nth), row, column], np.int32)
    return Run(np.take(frames, nth), row * grid[1] + column, positions)


def _video_grid(c: VisionConfig, height: int, width: int, frames: int, most_tokens: int) -> Grid:
    """For so many frames, a multiple of those in a patch."""
    least, most = (pixels / (frames if c.kind == "qwen3" else 1) for pixels in c.video_pixels)
    if c.kind == "qwen3" and (scale := c.token_side / min(height, width)) > 1:
        height, width = int(height * scale), int(width * scale)
    return _grid(c, height, width, (least, most), most_tokens)


def _grid(c: VisionConfig, height: int, width: int, pixels: Sequence[float], limit: int) -> Grid:
    """The nearest in whole tokens, unless it is too large or too small."""
    side = c.token_side
    least, most = pixels[0], min(pixels[1], limit * side**2)
    grid = [round(size / side) for size in (height, width)]
    if (area := grid[0] * grid[1] * side**2) > most:
        factor = math.sqrt(height * width / most)
        grid = [math.floor(size / factor / side) for size in (height, width)]
    elif area < least:
        factor = math.sqrt(min(least, most) / (height * width))
        grid = [math.ceil(size * factor / side) for size in (height, width)]
    rows, columns = (max(1, min(size, limit)) for size in grid)
    return min(rows, limit // columns), columns


def _sampled(c: VisionConfig, count: int, rate: float, most: int) -> list[int]:
    """Which frames of a video are shown."""
    wanted = min(
        max(int(count / rate * _FRAMES_A_SECOND), _FEWEST_FRAMES), _MOST_FRAMES, count, most
    )
    if c.kind == "qwen3":
        return np.linspace(0, count - 1, wanted).round().astype(int).tolist()
    wanted = max(1, wanted - wanted % c.temporal_patch_size)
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
