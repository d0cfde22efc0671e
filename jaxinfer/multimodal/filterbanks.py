"""Triangular filters that are evenly spaced on the HTK mel scale."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from jaxinfer.config.speech_options import RATE

FFT, HOP = 512, 160


@cache
def _filters(bins: int, top: float, straight_in_mels: bool) -> NDArray[np.float32]:
    hertz, edges = np.fft.rfftfreq(FFT, 1 / RATE), np.linspace(0, np.log1p(top / 700), bins + 2)
    at, edges = (
        (np.log1p(hertz / 700), edges) if straight_in_mels else (hertz, 700 * np.expm1(edges))
    )
    triangles = [np.interp(at, corners, [0, 1, 0]) for corners in sliding_window_view(edges, 3)]
    return np.array(triangles, np.float32)


def spectra(frames: NDArray[Any]) -> NDArray[np.float32]:
    return np.abs(np.fft.rfft(frames, FFT)).astype(np.float32)


def filtered(values: NDArray[Any], bins: int, top: float, *, straight_in_mels: bool) -> Any:
    """Not through BLAS, whose threads would go on spinning beside those of the kernels."""
    return np.einsum("tf,bf->tb", values, _filters(bins, top, straight_in_mels))
