"""Sound files as people have them."""

import io
from types import SimpleNamespace

import av
import numpy as np
import pytest

from jaxinfer.multimodal.audio import read_audio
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


def as_matroska(tracks, default=None):
    """Each track is [time, channels]."""
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        layouts = [{1: "mono", 2: "stereo"}[track.shape[1]] for track in tracks]
        streams = [container.add_stream("pcm_f32le", RATE, layout=layout) for layout in layouts]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        for stream, track, layout in zip(streams, tracks, layouts, strict=True):
            frame = av.AudioFrame.from_ndarray(track.reshape(1, -1), "flt", layout)
            frame.sample_rate = RATE
            container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("default", [None, 0, 1])
def test_the_default_track_is_heard(default):
    tracks = [SOUND[:RATE, None], SOUND[-RATE:, None]]
    np.testing.assert_array_equal(heard(as_matroska(tracks, default)), tracks[default or 0][:, 0])


def test_a_channel_that_mirrors_another_is_turned_over():
    other, silent = babble(8, seed=1), np.zeros_like(SOUND)
    for channels, expected in [
        ([SOUND, -SOUND], SOUND),
        ([SOUND, -SOUND / 2], 0.75 * SOUND),
        ([SOUND, other], (SOUND + other) / 2),
        ([SOUND + 0.5, SOUND - 0.5], SOUND),
        ([silent, SOUND, -SOUND, -SOUND], 0.75 * SOUND),
    ]:
        sound = np.stack(channels, axis=1)
        np.testing.assert_allclose(heard(sound), expected, atol=1e-6)
        if len(channels) == 2:
            np.testing.assert_allclose(heard(as_matroska([sound])), expected, atol=1e-6)
