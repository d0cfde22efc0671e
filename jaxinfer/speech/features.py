"""Log-mel frames [frames, bins], as Whisper and as NeMo's models take them."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from jaxinfer.models.parakeet import Features
from jaxinfer.multimodal.audio import Samples
from jaxinfer.multimodal.mel import mel_spectrogram
from jaxinfer.speech.audio_buffer import AudioBuffer

WHISPER_HOP, _WHISPER_FFT = 160, 400
_BLOCK, _BANDS, _SWING = 20, 8, 5 / 40  # a change is 5 dB, over 0.2 s of an eighth of the bins


def _energies(samples: Samples, window: NDArray[Any], hop: int, bins: int) -> Samples:
    frames = sliding_window_view(samples, len(window))[::hop]
    return mel_spectrogram(frames * window.astype(np.float32), len(window), bins, "slaney")


def whisper_mel(window: Samples, bins: int) -> Samples:
    padded, hann = np.pad(window, _WHISPER_FFT // 2, "reflect"), np.hanning(_WHISPER_FFT + 1)[:-1]
    logs = np.log10(np.maximum(_energies(padded, hann, WHISPER_HOP, bins)[:-1], 1e-10))
    return np.maximum(logs, logs.max() - 8) / 4 + 1


def steady_frames(mel: Samples) -> int:
    """How long Whisper's frames go on as they begin, as silence, hum and hiss do."""
    blocks = mel[: len(mel) - len(mel) % _BLOCK].reshape(-1, _BLOCK, mel.shape[1]).mean(axis=1)
    bands = np.stack([band.mean(axis=1) for band in np.array_split(blocks, _BANDS, 1)], axis=1)
    swings = np.maximum.accumulate(bands) - np.minimum.accumulate(bands)
    changes = np.flatnonzero(swings.max(axis=1) > _SWING)
    return int(changes[0]) * _BLOCK if len(changes) else len(mel)


def nemo_samples(frames: range, features: Features) -> range:
    """Those that the frames depend on."""
    first = frames[0] * features.hop_length - features.n_fft // 2
    return range(first - 1, first + (len(frames) - 1) * features.hop_length + features.n_fft)


def nemo_mel(audio: AudioBuffer, frames: range, features: Features, bins: int) -> Samples:
    span = nemo_samples(frames, features)
    samples = audio.read(span.start, span.stop)
    emphasized = samples[1:] - np.float32(features.preemphasis) * samples[:-1]
    emphasized[max(0, audio.end - span[1]) :] = 0
    spare = features.n_fft - features.win_length
    hann = np.pad(np.hanning(features.win_length), (spare // 2, spare - spare // 2))
    return np.log(_energies(emphasized, hann, features.hop_length, bins) + features.log_eps)


def normalized(mel: Samples, features: Features) -> Samples:
    """Each bin by itself."""
    spread = mel.std(axis=0, dtype=np.float64, ddof=len(mel) > 1) + features.norm_eps
    return ((mel - mel.mean(axis=0, dtype=np.float64)) / spread).astype(np.float32)
