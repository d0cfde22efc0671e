"""Gemma's image and audio processors."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from jaxinfer.errors import MediaError
from jaxinfer.models.gemma4_audio import MOST_TOKENS
from jaxinfer.models.gemma4_unified import PixelsConfig, SamplesConfig
from jaxinfer.models.gemma4_vision import GemmaVisionConfig
from jaxinfer.models.siglip import SiglipConfig
from jaxinfer.multimodal.images import patches_of
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.mel import mel_spectrogram
from jaxinfer.multimodal.processor import MediaProcessor, PlaceholderRun, ProcessedMedia

_WINDOW, _HOP, _FFT = 320, 160, 512  # samples
_TOKEN_FRAMES = 4


class GemmaImageProcessor(MediaProcessor):
    config: GemmaVisionConfig | PixelsConfig
    kinds = ("image",)

    @property
    def tokens(self) -> dict[str, int]:
        c = self.config
        return {"start": c.boi_token_id, "image": c.image_token_id, "end": c.eoi_token_id}

    def image(self, image: Image.Image) -> ProcessedMedia:
        """It is made as large as the tokens allow, whatever its own size."""
        c, most = self.config, min(self.config.max_soft_tokens, self.most_tokens)
        (width, height), side, pooled = image.size, c.patch_size, c.pooling_kernel_size
        factor = math.sqrt(most * (side * pooled) ** 2 / (height * width))
        rows, columns = (math.floor(factor * n / (side * pooled)) for n in (height, width))
        if not rows * columns:
            rows, columns = (max(1, min(n, most)) for n in (height // width, width // height))
        size = columns * side * pooled, rows * side * pooled
        pixels = np.asarray(image.resize(size, Image.Resampling.BICUBIC))
        patches = pixels.reshape(rows, pooled, side, columns, pooled, side * 3)
        patches = patches.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * side**2)
        frame = Frame(
            b"",
            "vision",
            patches,
            (rows, columns),
            rows * columns,
            bool(c.use_bidirectional_attention),
        )
        return ProcessedMedia(
            [frame], "{start}{image}{end}", [PlaceholderRun.plain(0, np.arange(frame.tokens))]
        )


class GemmaAudioProcessor(MediaProcessor):
    config: Any  # of either of its towers for audio
    kinds = ("audio",)

    @property
    def tokens(self) -> dict[str, int]:
        c = self.config
        return {"start": c.boa_token_id, "audio": c.audio_token_id, "end": c.eoa_token_index}

    @property
    def most_samples(self) -> int:
        return self.room * _TOKEN_FRAMES * _HOP

    def audio(self, samples: NDArray[np.float32]) -> ProcessedMedia:
        """One that is longer than the model takes becomes several of equal length."""
        if len(samples) < _WINDOW:
            raise MediaError("it is shorter than 20 ms")
        frames = self._frames(samples)
        runs = [PlaceholderRun.plain(n, np.arange(frame.tokens)) for n, frame in enumerate(frames)]
        return ProcessedMedia(frames, "{start}{audio}{end}" * len(frames), runs)

    def _frames(self, samples: NDArray[np.float32]) -> list[Frame]:
        clips = np.array_split(samples, -(-len(samples) // (MOST_TOKENS * _TOKEN_FRAMES * _HOP)))
        mels = map(self._mel, clips)
        return [Frame(b"", "audio", mel, (), -(-len(mel) // _TOKEN_FRAMES)) for mel in mels]

    def _mel(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        frames = sliding_window_view(np.pad(samples[:-1], (_WINDOW // 2, 0)), _WINDOW)[::_HOP]
        windowed = frames * np.hanning(_WINDOW + 1)[:-1]
        return np.log(mel_spectrogram(windowed, _FFT, self.config.mel_bins, "htk", power=1) + 1e-3)


class GemmaSamplesProcessor(GemmaAudioProcessor):
    config: SamplesConfig

    def _frames(self, samples: NDArray[np.float32]) -> list[Frame]:
        width = self.config.audio_embed_dim
        runs = np.pad(samples, (0, -len(samples) % width)).reshape(-1, width)
        clips = np.array_split(runs, -(-len(runs) // MOST_TOKENS))
        return [Frame(b"", "audio", clip, (), len(clip)) for clip in clips]


class Gemma3Processor(MediaProcessor):
    config: SiglipConfig
    kinds = ("image",)

    @property
    def tokens(self) -> dict[str, str]:
        """A GGUF lacks the token that transformers pads with, and no embedding of a pad is used."""
        return {"start": "<start_of_image>", "image": "<pad>", "end": "<end_of_image>"}

    def image(self, image: Image.Image) -> ProcessedMedia:
        c, tokens = self.config, self.config.side**2
        patches = patches_of(image.resize((c.image_size,) * 2, c.resample), c.patch_size)
        frame, run = (
            Frame(b"", "vision", patches, (), tokens, True),
            PlaceholderRun.plain(0, np.arange(tokens)),
        )
        return ProcessedMedia([frame], "\n\n{start}{image}{end}\n\n", [run])
