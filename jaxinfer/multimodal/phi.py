"""Phi-4-multimodal's image and audio processors."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from jaxinfer.errors import MediaError
from jaxinfer.models.phi4_audio import MEL_BINS, MOST_TOKENS, TOKEN_FRAMES, PhiAudioConfig
from jaxinfer.models.phi4_vision import PhiVisionConfig
from jaxinfer.models.processors import normalized
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.mel import mel_spectrogram
from jaxinfer.multimodal.processor import MediaProcessor, PlaceholderRun, ProcessedMedia

_WINDOW, _HOP, _FFT = 400, 160, 512  # samples


class PhiImageProcessor(MediaProcessor):
    """The image is shown in square crops, row by row across all of them, and then as one."""

    config: PhiVisionConfig
    kinds = ("image",)

    @property
    def tokens(self) -> dict[str, int]:
        return {"image": self.config.image_token_id}

    def image(self, image: Image.Image) -> ProcessedMedia:
        c, size, half = self.config, self.config.image_size, self.config.side // 2
        most = max(1, min(c.dynamic_hd, (self.room - 1) // (half * (half + 1)) - 1))
        crops = _crops(*image.size, size, most)
        sheet = Image.new("RGB", (crops[0] * size, crops[1] * size), "white")
        scale = min(sheet.width / image.width, sheet.height / image.height)
        shown = [
            whole if whole / own == scale else max(1, int(own * scale))
            for whole, own in zip(sheet.size, image.size, strict=True)
        ]
        sheet.paste(image.resize((shown[0], shown[1]), Image.Resampling.BILINEAR))
        pixels = normalized(np.asarray(sheet), np.array(c.image_mean), np.array(c.image_std))
        columns, rows = (-(-n // c.patch_size) for n in shown)

        frames = [self._frame(_shrunk(_shrunk(pixels, size, 0), size, 1), c.side, c.side)]
        across = -(-columns // c.side)
        for y, x in np.ndindex(-(-rows // c.side), across):
            crop = pixels[y * size :][:size, x * size :][:, :size]
            frames.append(self._frame(crop, rows - y * c.side, columns - x * c.side))
        (y, row), (x, column) = (
            divmod(n, half) for n in np.indices((-(-rows // 2), -(-columns // 2)))
        )
        tiled = np.stack([1 + y * across + x, row * half + column], axis=-1)
        whole = np.stack([np.zeros((half, half), int), np.arange(half**2).reshape(half, -1)], -1)
        tokens = np.vstack(
            [_with_ends(tiled, half**2), [(0, half**2 + 1)], _with_ends(whole, half**2)]
        )
        return ProcessedMedia(frames, "{image}", [PlaceholderRun.plain(*tokens.T)])

    def _frame(self, pixels: NDArray[Any], rows: int, columns: int) -> Frame:
        side, size = self.config.side, self.config.patch_size
        patches = pixels.reshape(side, size, side, size, 3).transpose(0, 2, 4, 1, 3)
        real = min(rows, side), min(columns, side)
        return Frame(b"", "vision", patches.reshape(side**2, -1), real, side**2 // 4 + 2)


def _crops(width: int, height: int, size: int, most: int) -> tuple[int, int]:
    """Across and down: enough to cover it, or else those that are nearest to its shape."""
    across, down = -(-width // size), -(-height // size)
    if across * down <= most:
        return across, down
    every = [(x, y) for x in range(1, most + 1) for y in range(1, most // x + 1)]
    nearest = min(abs(width / height - x / y) for x, y in every)
    first, *larger = ((x, y) for x, y in every if abs(width / height - x / y) == nearest)
    return max([first, *((x, y) for x, y in larger if 2 * width * height > x * y * size**2)])


def _shrunk(pixels: NDArray[Any], size: int, axis: int) -> NDArray[np.float32]:
    """Bicubic, and as the model was trained: without the smoothing that Pillow would add."""
    centres = (np.arange(size) + 0.5) * pixels.shape[axis] / size - 0.5
    near = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
    x = np.abs(centres - near)
    shares = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    taps = np.moveaxis(pixels, axis, 0)[near.clip(0, pixels.shape[axis] - 1)]
    return np.moveaxis((taps * shares.astype(np.float32)[..., None, None]).sum(axis=0), 0, axis)


def _with_ends(grid: NDArray[Any], end: int) -> NDArray[Any]:
    """From [rows, columns, (frame, part)] to a list in which that part follows each row."""
    return np.hstack([grid, np.broadcast_to([0, end], (len(grid), 1, 2))]).reshape(-1, 2)


class PhiAudioProcessor(MediaProcessor):
    config: PhiAudioConfig
    kinds = ("audio",)

    @property
    def tokens(self) -> dict[str, int]:
        return {"audio": self.config.audio_token_id}

    @property
    def most_samples(self) -> int:
        return self.room * TOKEN_FRAMES * _HOP

    def audio(self, samples: NDArray[np.float32]) -> ProcessedMedia:
        """If it takes several frames, the last is filled with zeros, which are attended to."""
        if len(samples) < _WINDOW:
            raise MediaError("it is shorter than 25 ms")
        windows, frames = sliding_window_view(samples, _WINDOW)[::_HOP], []
        tokens, span = -(-len(windows) // TOKEN_FRAMES), MOST_TOKENS * TOKEN_FRAMES
        for start in range(0, len(windows), span):
            lead, count = min(start, TOKEN_FRAMES), min(tokens, MOST_TOKENS)
            mel = _mel(windows[start - lead : start + span])
            frames.append(Frame(b"", "audio", mel, (lead, count, 0), count))
        return ProcessedMedia(
            frames, "{audio}", [PlaceholderRun.plain(*divmod(np.arange(tokens), MOST_TOKENS))]
        )

    def among(self, frame: Frame, kinds: Collection[str]) -> Frame:
        if "image" not in kinds:
            return frame
        return frame._replace(key=frame.key[::-1], sizes=(*frame.sizes[:2], 1))


def _mel(windows: NDArray[Any]) -> NDArray[np.float32]:
    emphasized = (windows - 0.97 * np.hstack([windows[:, :1], windows[:, :-1]])) * 2**15
    mel = mel_spectrogram(emphasized * np.hamming(_WINDOW), _FFT, MEL_BINS, "kaldi", top_hertz=7690)
    return np.log(np.maximum(mel, 1))
