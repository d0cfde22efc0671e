"""Any audio as blocks of 16 kHz mono samples, decoded only as they are needed."""

import io
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from jaxinfer.config.speech_options import HIGHEST_RATE, LOWEST_RATE, RATE
from jaxinfer.errors import MediaError, RequestError

log = logging.getLogger(__name__)

Samples = NDArray[np.float32]

# Others, such as playlists, would have FFmpeg open further files or URLs.
_CONTAINERS = "wav,w64,flac,mp3,mov,matroska,ogg,aac,aiff,caf,au,amr,asf,avi,mpeg,mpegts"
_FORMATS = "WAV, FLAC, MP3, M4A, MP4, WebM, Ogg, AAC or AIFF"
_BLOCK_SECONDS = 5
_MOST_CHANNELS, _MOST_PIXELS = 64, 2**24
_SHORTEST_GAP, _MOST_GAPS = 0.1, 3600  # seconds
_LOUDEST = 1e3
_MIRRORED, _HALF_LIFE = -0.5, 2  # a correlation, and the seconds in which a sample's say halves
_TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX|TAG")


class Resampler:
    """For samples as a program has them: arrays, or the bytes of 16-bit little-endian mono."""

    def __init__(self, rate: int | None) -> None:
        self.rate, self._odd_byte = rate or RATE, b""
        self._mixer, self._inner = _Mixer(), av.AudioResampler("flt", "mono", RATE)

    def feed(self, chunk: Any) -> Iterator[Samples]:
        if isinstance(chunk, bytes | bytearray | memoryview):
            data = self._odd_byte + bytes(chunk)
            chunk = np.frombuffer(data, "<i2", len(data) // 2)
            self._odd_byte = data[chunk.nbytes :]
        array, block = _checked(chunk), _BLOCK_SECONDS * self.rate
        for start in range(0, len(array), block):
            samples = self._mixer.mono(array[start : start + block], self.rate)
            if self.rate == RATE:
                yield samples
            else:
                yield from self._convert(_frame(samples, self.rate))

    def finish(self) -> Iterator[Samples]:
        return self._convert(None)

    def _convert(self, frame: Any) -> Iterator[Any]:
        return (out.to_ndarray()[0] for out in self._inner.resample(frame))


def _checked(chunk: Any) -> NDArray[Any]:
    """[samples] or [samples, channels]"""
    try:
        array = np.asarray(chunk)
    except (ValueError, TypeError):
        array = np.asarray(None)
    is_sound = array.dtype.kind == "f" or array.dtype.str in ("<i2", ">i2")
    if not is_sound or array.ndim not in (1, 2):
        raise MediaError("samples must be an array of floats or of int16, with one axis or two")
    if array.ndim == 2 and 0 < len(array) <= 2 < array.shape[1]:
        array = array.T
    if array.ndim == 2 and not 0 < array.shape[1] <= _MOST_CHANNELS:
        raise MediaError(f"samples must be [time, channels], with 1 to {_MOST_CHANNELS} channels")
    return array


class _Mixer:
    """Averages channels. One that mirrors another, as a miswired one does, is turned over first."""

    def __init__(self) -> None:
        self._covariance = np.zeros((0, 0))

    def mono(self, array: NDArray[Any], rate: int) -> Samples:
        if array.dtype.kind == "i":
            array = array * np.float32(2**-15)
        elif not (np.abs(array) <= _LOUDEST).all():
            raise MediaError("the audio has samples that are not numbers, or far outside -1 to 1")
        if array.ndim == 2:
            array = (array * self._signs(array, rate) if array.shape[1] > 1 else array).mean(axis=1)
        return np.ascontiguousarray(array, np.float32)

    def _signs(self, array: NDArray[Any], rate: int) -> Samples:
        """Each channel follows the earlier one that it has lately been most like."""
        centred = array - array.mean(axis=0, dtype=np.float64)
        covariance = np.einsum("ta,tb->ab", centred, centred)
        if covariance.shape == self._covariance.shape:
            covariance += self._covariance * 0.5 ** (len(array) / rate / _HALF_LIFE)
        self._covariance, spread = covariance, np.sqrt(covariance.diagonal()) + 1e-30
        likeness, signs = covariance / np.outer(spread, spread), np.ones(len(spread), np.float32)
        for channel in range(1, len(signs)):
            earlier = likeness[channel, :channel] * signs[:channel]
            if earlier[np.abs(earlier).argmax()] < _MIRRORED:
                signs[channel] = -1
        return signs


def resampled(chunks: Iterable[Any], rate: int | None) -> Iterator[Samples]:
    resampler = Resampler(rate)
    for chunk in chunks:
        yield from resampler.feed(chunk)
    yield from resampler.finish()


def is_file(audio: object) -> bool:
    return isinstance(audio, str | os.PathLike | bytes | bytearray) or hasattr(audio, "read")


def read_audio(audio: Any, rate: int | None) -> Generator[Samples, None, None]:
    """From a path, a file's bytes, an open file, or an array."""
    if not is_file(audio):
        yield from resampled([audio], rate)
        return
    if rate:
        raise RequestError("sample_rate is for bare samples, and a file states its own")
    with ExitStack() as opened:
        if isinstance(audio, str | os.PathLike):
            try:
                audio = opened.enter_context(Path(audio).expanduser().open("rb"))
            except (OSError, ValueError, RuntimeError) as error:
                reason = getattr(error, "strerror", error)
                raise MediaError(f"cannot read {os.fspath(audio):.200}: {reason}") from None
        elif isinstance(audio, bytes | bytearray):
            audio = io.BytesIO(audio)
        try:
            yield from _decoded(opened.enter_context(_open(_Nameless(audio, opened))))
        except (av.FFmpegError, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise MediaError(f"the audio is damaged: {reason}") from None


class _Nameless:
    """FFmpeg would otherwise guess the format from a file's name."""

    def __init__(self, file: Any, opened: ExitStack) -> None:
        is_seekable = getattr(file, "seekable", bool)()
        self._file, self._head = file, b"" if is_seekable else file.read(8)
        if self._head[4:] == b"ftyp":  # an MP4's index may come last
            self._file, is_seekable = opened.enter_context(tempfile.TemporaryFile()), True  # noqa: SIM115
            self._file.write(self.read(8))
            shutil.copyfileobj(file, self._file)
            self._file.seek(0)
        if is_seekable:
            self.seek, self.tell = self._file.seek, self._file.tell

    def read(self, size: int) -> bytes:
        head, self._head = self._head[:size], self._head[size:]
        return head or self._file.read(size)


def _open(source: _Nameless) -> Any:
    # Opening decodes a frame of each stream, and so would unpack a cover of any size.
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(_MOST_PIXELS)}
    try:
        return av.open(source, "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError, TypeError):
        raise MediaError(f"the file is empty or damaged, or is not {_FORMATS} audio") from None


def _decoded(container: Any) -> Iterator[Samples]:
    """A stream may change its rate or its channels as it goes."""
    form, resampler, mixer, block, size = None, av.AudioResampler(), _Mixer(), [], 0
    for frame in chain(_without_gaps(container), [None]):
        made = []
        if form != (form := frame and (frame.sample_rate, frame.layout.name, frame.format.name)):
            made, resampler = resampler.resample(None), av.AudioResampler("flt", rate=RATE)
        for out in filter(None, made + (resampler.resample(frame) if frame else [])):
            block.append(mixer.mono(out.to_ndarray().reshape(out.samples, -1), RATE))
            size += out.samples
        if size >= _BLOCK_SECONDS * RATE or (block and not frame):
            yield np.concatenate(block)
            block, size = [], 0


def _track(container: Any) -> Any:
    """The one that a player would begin with: the default, or else the first."""
    if not (tracks := [track for track in container.streams.audio if track.codec_context]):
        raise MediaError("the file has no sound that can be decoded")
    return max(tracks, key=lambda track: av.stream.Disposition.default in track.disposition)


def _frames(container: Any) -> Iterator[Any]:
    """The last packet may be cut short, as when a recording stops.

    In an MP3, what follows a tag may be its cover, or another file that was joined on.
    """
    fault, has_sound, is_tagged, latest = None, False, False, b""
    for packet in container.demux(_track(container)):
        if container.format.name == "mp3":
            earlier, latest = latest, bytes(packet)
        if fault and (packet.size or not has_sound):
            raise fault
        try:
            for frame in packet.decode():
                if not LOWEST_RATE <= frame.sample_rate <= HIGHEST_RATE:
                    raise MediaError(f"the audio's rate of {frame.sample_rate} Hz is not supported")
                has_sound = True
                yield frame
        except av.InvalidDataError as error:
            is_tagged = is_tagged or bool(latest and _TAG.search(earlier + latest))
            fault = None if is_tagged and has_sound else error


def _without_gaps(container: Any) -> Iterator[Any]:
    """Damage that FFmpeg skips leaves one, but so does a muted call. Silence keeps later times."""
    due, filled, format = math.inf, 0.0, container.format.name
    if container.streams.video and container.start_time is not None:  # the video may come first
        due = container.start_time / av.time_base
    for frame in _frames(container):
        start = due if frame.time is None else frame.time
        if (gap := start - due) > _SHORTEST_GAP:
            if format == "flac" or (filled := filled + gap) > _MOST_GAPS:
                raise MediaError(f"the audio is damaged: {gap:.1f} s are missing at {due:.1f} s")
            if filled == gap:
                log.warning("The audio has gaps, which count as silence, from %.1f s on", due)
            for at in range(0, missing := round(gap * RATE), RATE):
                yield _frame(np.zeros(min(RATE, missing - at), np.float32), RATE)
        due, frame.pts = start + frame.samples / frame.sample_rate, None
        yield frame


def _frame(samples: Samples, rate: int) -> Any:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame
