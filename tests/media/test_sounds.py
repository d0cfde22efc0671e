"""Sound files as people have them."""

import io
from types import SimpleNamespace

import av
import numpy as np
import pytest

from jaxinfer.media.audio import read_audio
from tests.support.speech import RATE, babble, recorded

SOUND = babble(8)


def heard(file):
    return np.concatenate(list(read_audio(file, None)))


def test_mp3s_that_were_joined_or_given_a_cover():
    mp3, cover = recorded(SOUND, "mp3", "libmp3lame"), np.random.default_rng(0).bytes(60_000)
    assert len(heard(mp3 + mp3)) / RATE == pytest.approx(16, abs=0.3)
    np.testing.assert_array_equal(heard(mp3 + b"APETAGEX" + cover)[: len(SOUND)], heard(mp3))


@pytest.mark.parametrize("how", [("ipod", "aac"), ("flac", "flac"), ("wav", "pcm_s16le")], ids=str)
def test_a_pipe_gives_what_a_file_does(how):
    data = recorded(SOUND, *how)
    np.testing.assert_array_equal(heard(SimpleNamespace(read=io.BytesIO(data).read)), heard(data))


def test_times_count_from_a_videos_first_picture():
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        video, audio = container.add_stream("ffv1", 1), container.add_stream("pcm_s16le", RATE)
        video.width, video.height, audio.layout = 16, 16, "mono"
        frame = av.AudioFrame.from_ndarray(SOUND[None, :RATE], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 3 * RATE
        for stream, first in [(video, av.VideoFrame(16, 16)), (audio, frame)]:
            container.mux(stream.encode(first) + stream.encode(None))
    expected = np.r_[np.zeros(3 * RATE), SOUND[:RATE]]
    np.testing.assert_allclose(heard(file.getvalue()), expected, atol=1e-4)
