"""Silero against its ONNX original."""

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.converters.silero import packaged_file, read_silero
from jaxinfer.errors import ModelError
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.encoders.vad import VoiceActivityDetector
from jaxinfer.speech.vad import VoiceActivityFilter
from tests.support.speech import RATE


@pytest.fixture(scope="module")
def detector():
    return VoiceActivityDetector(read_silero(packaged_file()), find_device(0))


def windows_of(sound):
    return sliding_window_view(np.pad(sound, (64, -len(sound) % 512)), 576)[::512]


def chances_by_oracle(sound):
    session, state = onnxruntime.InferenceSession(packaged_file()), np.zeros((2, 1, 128), "f")
    chances = []
    for window in windows_of(sound):
        out, state = session.run(
            None, {"input": window[None], "state": state, "sr": np.array(RATE)}
        )
        chances.append(out.item())
    return np.array(chances)


def test_probabilities(detector, jfk):
    expected = chances_by_oracle(jfk)
    assert expected.min() < 0.1 < 0.9 < expected.max()
    actual, _ = detector.probabilities(windows_of(jfk), detector.fresh)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("threshold", "silence", "padding"), [(0.5, 500, 300), (0.9, 64, 0), (0.2, 0, 96)]
)
def test_the_gate_passes_speech_with_its_margins(detector, jfk, threshold, silence, padding):
    is_kept = np.zeros(len(jfk), bool)
    for start in 512 * np.flatnonzero(chances_by_oracle(jfk) >= threshold):
        is_kept[max(0, start - 16 * padding) : start + 512 + 16 * silence] = True
    assert 0.5 < is_kept.mean() < 1
    tuning = {"silence_duration_ms": silence, "prefix_padding_ms": padding}
    vad = VoiceActivityFilter(detector, SpeechOptions(threshold=threshold, **tuning))
    given = [x for chunk in np.array_split(jfk, 37) for x in vad.feed(chunk)] + [*vad.flush()]
    np.testing.assert_array_equal(np.concatenate([x for x in given if x is not None]), jfk[is_kept])
    places = np.flatnonzero(is_kept)[::1000]
    times = [vad.time(1000 * n / RATE, False) for n in range(len(places))]
    np.testing.assert_allclose(times, places / RATE)


def test_another_file_is_refused(tiny):
    with pytest.raises(ModelError, match="is not Silero's detector"):
        read_silero(tiny / "model.safetensors")
