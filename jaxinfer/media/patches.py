"""How Qwen's models want pictures sized, sampled and cut."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jaxinfer.models.qwen_vision import VisionConfig

_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_FRAMES = 2, 4, 768

Grid = tuple[int, int]  # rows and columns of tokens


def image_grid(c: VisionConfig, height: int, width: int, most_tokens: int) -> Grid:
    return _grid(c, height, width, c.image_pixels, most_tokens)


def video_grid(c: VisionConfig, height: int, width: int, frames: int, most_tokens: int) -> Grid:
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


def sampled(c: VisionConfig, count: int, rate: float, most: int) -> list[int]:
    """Which frames of a video are shown."""
    wanted = min(
        max(int(count / rate * _FRAMES_A_SECOND), _FEWEST_FRAMES), _MOST_FRAMES, count, most
    )
    if c.kind == "qwen3":
        return np.linspace(0, count - 1, wanted).round().astype(int).tolist()
    wanted = max(1, wanted - wanted % c.temporal_patch_size)
    return [n * count // wanted for n in range(wanted)]


def cut(c: VisionConfig, images: Sequence[Image.Image], grid: Grid) -> NDArray[Any]:
    """[patches, bytes], token by token, of the images of one frame. A single one is repeated."""
    (rows, columns), merge, side = grid, c.spatial_merge_size, c.patch_size
    size = columns * c.token_side, rows * c.token_side
    resized = np.stack(
        [np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images]
    )
    pixels = resized.reshape(-1, rows, merge, side, columns, merge, side, 3)
    pixels = np.broadcast_to(pixels, (c.temporal_patch_size, *pixels.shape[1:]))
    return pixels.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, c.patch_values)
