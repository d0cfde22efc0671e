"""Mel spectrograms, for speech models and audio towers alike."""

from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from jaxinfer.multimodal.audio import RATE, Samples

# Slaney's filters have equal areas, and HTK's equal peaks. Kaldi has HTK's scale and peaks, but its
# triangles are straight in mels and not in hertz.
MelScale = Literal["slaney", "htk", "kaldi"]

_LINEAR_MELS, _LOG_STEP = 15, np.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz


def mel_spectrogram(
    frames: NDArray[Any],
    fft: int,
    bins: int,
    scale: MelScale,
    *,
    top_hertz: float = RATE / 2,
    power: Literal[1, 2] = 2,
) -> Samples:
    """From windowed [frames, samples] to [frames, bins], of magnitudes to that power.

    Not through BLAS, whose threads would go on spinning beside those of the kernels.
    """
    spectra = np.fft.rfft(frames, fft)
    levels = spectra.real**2 + spectra.imag**2 if power == 2 else np.abs(spectra)
    levels = np.ascontiguousarray(levels.T, np.float32)
    filters = _filters(fft, bins, scale, top_hertz)
    return np.stack([np.einsum("f,ft->t", w, levels[band]) for band, w in filters], axis=1)


@cache
def _filters(fft: int, bins: int, scale: MelScale, top_hertz: float) -> list[tuple[slice, Samples]]:
    """Triangles, each with the frequencies that it covers."""
    frequencies, edges = np.fft.rfftfreq(fft, 1 / RATE), _edges(bins + 2, scale, top_hertz)
    if scale == "kaldi":
        frequencies, edges = np.log1p(frequencies / 700), np.log1p(edges / 700)
    filters = []
    for corners in sliding_window_view(edges, 3):
        band = slice(*np.searchsorted(frequencies, corners[::2]))
        peak = 2 / (corners[2] - corners[0]) if scale == "slaney" else 1
        weights = np.interp(frequencies[band], corners, [0, peak, 0])
        filters.append((band, weights.astype(np.float32)))
    return filters


def _edges(count: int, scale: MelScale, top_hertz: float) -> NDArray[np.float64]:
    """In hertz, evenly spaced in mels."""
    if scale != "slaney":
        return 700 * np.expm1(np.linspace(0, np.log1p(top_hertz / 700), count))
    mels = np.linspace(0, _LINEAR_MELS + np.log(top_hertz / 1000) / _LOG_STEP, count)
    above = np.exp((mels - _LINEAR_MELS) * _LOG_STEP)
    return 1000 * np.where(mels < _LINEAR_MELS, mels / _LINEAR_MELS, above)
