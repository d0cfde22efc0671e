"""Voice detection and Whisper."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from websockets.sync.client import connect

import jaxinfer
from benchmarks.cpu import models
from benchmarks.features.comparison import SCALES, Comparison, timed
from benchmarks.serving.server import serving
from jaxinfer.converters.silero import packaged_file
from jaxinfer.multimodal.audio import RATE, Samples, read_audio

_CHUNK = RATE // 50  # 20 ms
_RANDOM = np.random.default_rng(0)


def _hiss(samples: int) -> Samples:
    return _RANDOM.normal(0, 1e-3, samples).astype(np.float32)


def _silero(session: Any, chunks: list[bytes]) -> None:
    """As its own package runs it."""
    held, state = np.zeros(64, np.float32), np.zeros((2, 1, 128), np.float32)
    for chunk in chunks:
        held = np.concatenate([held, np.frombuffer(chunk, np.int16) / np.float32(2**15)])
        if len(held) >= 576:
            given = {"input": held[None, :576], "state": state, "sr": np.array(RATE)}
            (_, state), held = session.run(None, given), held[512:]


def _realtime(url: str, chunks: list[bytes], detection: dict[str, str] | None) -> None:
    audio = {"format": {"type": "audio/pcm", "rate": RATE}, "turn_detection": detection}
    session = {"type": "transcription", "audio": {"input": audio}}
    with connect(f"{url.replace('http', 'ws')}/realtime", compression=None, proxy=None) as socket:
        socket.send(json.dumps({"type": "session.update", "session": session}))
        for chunk in chunks:
            socket.send(chunk)
        socket.send(json.dumps({"type": "input_audio_buffer.clear"}))
        next(event for event in socket if json.loads(event)["type"].endswith("cleared"))


def voice_detection() -> Iterator[Comparison]:
    """With no speech, so that nothing is transcribed."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(packaged_file(), options)
    with jaxinfer.load(models.whisper()) as llm, serving(models.whisper()) as server:
        for seconds in (6 * scale for scale in SCALES):
            pcm = (_hiss(seconds * RATE) * 2**15).astype("<i2").reshape(-1, _CHUNK)
            chunks, size = [row.tobytes() for row in pcm], f"{seconds} s"
            peer = "Silero in onnxruntime", timed(_silero, session, chunks)
            ours = timed(lambda its: list(llm.transcribe_stream(its, vad=True)), chunks)
            yield Comparison("Live voice detection", size, peer[0], ours, peer[1])
            ours = timed(_realtime, server.url, chunks, {"type": "server_vad"})
            yield Comparison("The same in `/v1/realtime`", size, peer[0], ours, peer[1])


def whisper(recording: Path) -> Iterator[Comparison]:
    def transcribe(sound: Samples, **options: Any) -> None:
        llm.transcribe(sound + _hiss(len(sound)), **options)

    speech = np.concatenate(list(read_audio(recording, None)))
    with jaxinfer.load(models.whisper(), model={"quantize": "int8"}) as llm:
        for scale in SCALES:
            sound = np.tile(np.pad(speech, (0, 2 * RATE)), scale)
            plain, size = timed(transcribe, sound, timestamps="segment"), f"{len(sound) // RATE} s"
            ours = timed(transcribe, sound, timestamps="segment", vad=True)
            yield Comparison("Whisper with `vad` and timestamps", size, "no `vad`", ours, plain)
            ours = timed(transcribe, sound, timestamps="word")
            yield Comparison("Whisper's word timestamps", size, "those of segments", ours, plain)
