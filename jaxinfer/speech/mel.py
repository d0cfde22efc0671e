"""Log-mel frames [frames, bins], as Whisper and as NeMo's models take them."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from jaxinfer.models.parakeet import Features
from jaxinfer.multimodal.audio import RATE, Samples
from jaxinfer.speech.audio_buffer import AudioBuffer

WHISPER_HOP, _WHISPER_FFT = 160, 400
_LINEAR_MELS, _LOG_STEP = 15, np.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz
_BLOCK, _BANDS, _SWING = 20, 8, 5 / 40  # a change is 5 dB, over 0.2 s of an eighth of the bins


@cache
def _filters(fft: int, bins: int) -> list[tuple[slice, Samples]]:
    """Triangles of equal area, each with the frequencies that it covers."""
    mels = np.linspace(0, _LINEAR_MELS + np.log(RATE / 2000) / _LOG_STEP, bins + 2)
    above = np.exp((mels - _LINEAR_MELS) * _LOG_STEP)
    edges = 1000 * np.where(mels < _LINEAR_MELS, mels / _LINEAR_MELS, above)
    hertz, filters = np.fft.rfftfreq(fft, 1 / RATE), []
    for corners in sliding_window_view(edges, 3):
        band = slice(*np.searchsorted(hertz, corners[::2]))
        weights = np.interp(hertz[band], corners, [0, 2 / (corners[2] - corners[0]), 0])
        filters.append((band, weights.astype(np.float32)))
    return filters


def _energies(samples: Samples, window: NDArray[Any], hop: int, bins: int) -> Samples:
    """Not through BLAS, whose threads would go on spinning beside those of the kernels."""
    frames = sliding_window_view(samples, len(window))[::hop]
    spectra = np.fft.rfft(frames * window.astype(np.float32))
    power = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T)
    bands = [np.einsum("f,ft->t", w, power[band]) for band, w in _filters(len(window), bins)]
    return np.stack(bands, axis=1)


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
