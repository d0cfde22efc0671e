"""The audio routes and the socket, through OpenAI's client."""

import asyncio
import base64
import json
import time

import httpx
import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import jaxinfer
from jaxinfer.config import Settings
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.models import Models
from jaxinfer.serve.openai.audio import speech_model
from jaxinfer.serve.residency import Residency, Slot
from tests.serve.conftest import KEY, serving
from tests.support.speech import (
    JFK,
    RATE,
    babble,
    cues,
    real_whisper,
    recorded,
    save_conformer,
    spoken_words,
)

ITEM = "conversation.item.input_audio_transcription"
WORDS = spoken_words(JFK)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With a key, and room for one request to run and one to wait."""
    settings = ["server.model_id=m", "server.max_request_size=1MiB"]
    settings += ["engine.max_concurrency=1", "engine.max_pending_requests=1"]
    log = tmp_path_factory.mktemp("log") / "log"
    with serving(real_whisper("tiny"), log, *settings, JAXINFER_API_KEY=KEY) as started:
        ready = len(log.read_text())
        yield started
        assert "Compil" not in log.read_text()[ready:]


@pytest.fixture(scope="module")
def ask(server, jfk):
    audio, flac = server.client(KEY).audio, recorded(jfk, "flac", "flac")

    def ask(route="transcriptions", file=flac, **fields):
        return getattr(audio, route).create(**{"model": "m", "file": ("a.wav", file)} | fields)

    return ask


def test_each_format(ask, server):
    out = ask()
    assert (spoken_words(out.text), out.usage.seconds) == (WORDS, 11)
    assert ask(response_format="text", language="en-US", temperature=0) == out.text + "\n"
    for format, theirs, width in [("srt", "srt", None), ("vtt", "webvtt", 20)]:
        limits = {"max_line_width": width}
        shown = cues(ask(model="whisper-1", response_format=format, extra_body=limits), theirs)
        lines = [line for text, *_ in shown for line in text.split("\n")]
        assert spoken_words(" ".join(lines)) == WORDS and max(map(len, lines)) <= (width or 42)
        assert all(end - start <= 7 for _, start, end in shown)
    out = ask(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert (out.language, out.duration) == ("en", 11)
    assert [word.word for word in out.words] == out.text.split()
    assert "".join(segment.text for segment in out.segments).strip() == out.text
    assert "country" in ask("translations", response_format="verbose_json").text
    assert server.metric("audio_seconds_total") >= 66
    assert server.client(KEY).models.retrieve("m").input_modalities == ["audio"]


def test_a_salt_keeps_a_sound_from_other_tenants(ask, server):
    def computed(salt):
        before = server.metric("prefill_tokens_total")
        ask(extra_body={"cache_salt": salt})
        return server.metric("prefill_tokens_total") - before

    assert [computed(salt) > 1500 for salt in "aab"] == [True, False, True]


def test_a_stream_of_text(ask, jfk):
    *deltas, done = ask(file=recorded(np.tile(jfk, 4), "mp3", "libmp3lame"), stream=True)
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == done.text
    assert spoken_words(done.text) == WORDS * 4


def test_a_chunking_strategy_skips_what_is_not_speech(ask, jfk):
    vad = {"type": "server_vad", "threshold": 0.6, "prefix_padding_ms": 200}
    late = recorded(np.r_[np.random.default_rng(0).normal(0, 0.01, 9 * RATE), jfk].astype("f"))
    out = ask(file=late, chunking_strategy=vad, response_format="verbose_json")
    assert out.segments[0].start == pytest.approx(9.1, abs=0.3)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"file": b""}, 400, "empty or damaged"),
        ({"file": b"<html>" * 99, "stream": True}, 400, "or is not WAV"),
        ({"file": bytes(2**20)}, 413, "server.max_request_size"),
        ({"model": "whisper-2"}, 404, "only 'm'"),
        ({"language": "elvish"}, 400, "not one of"),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"include": ["logprobs"]}, 400, "include is not supported"),
        ({"timestamp_granularities": ["word"]}, 400, "needs the response_format verbose_json"),
        ({"extra_body": {"max_duration": 3}}, 400, "needs the response_format srt or vtt"),
        ({"stream": True, "response_format": "srt"}, 400, "stream needs"),
        ({"extra_headers": {"origin": "https://elsewhere.example"}}, 403, "server.cors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(ask, fields, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        ask(**fields)
    assert raised.value.status_code == status


def test_bodies_that_are_no_upload(server):
    url, key = f"{server.url}/v1/audio/transcriptions", {"x-api-key": KEY}
    assert httpx.post(url, files={"file": b"a"}).status_code == 401
    assert httpx.post(url, json={}, headers=key).status_code == 415
    assert "file is needed" in httpx.post(url, files={"sound": b"a"}, headers=key).text
    for kind in ("multipart/form-data", "multipart/form-data; boundary=a"):
        answer = httpx.post(url, content=b"junk", headers=key | {"content-type": kind})
        assert "the form is not valid" in answer.text
    with pytest.raises(openai.BadRequestError, match="only transcribes"):
        server.client(KEY).completions.create(model="m", prompt="a")


def pcm_of(samples):
    return (samples * 32767).astype("<i2").tobytes()


def until(live, kind):
    events = [live.recv()]
    while events[-1].type != kind:
        assert events[-1].type != "error", events[-1]
        events.append(live.recv())
    return events


def test_live_audio_in_utterances(server, ask, jfk):
    wav = recorded(np.r_[jfk, np.zeros(3 * RATE, "f"), jfk[: 2 * RATE + 3000]], rate=24_000)
    pcm, client = wav[wav.index(b"data") + 8 :], server.client(KEY)
    client.websocket_base_url = f"{server.url.replace('http', 'ws')}/v1"
    with client.realtime.connect(
        extra_query={"intent": "transcription"}, model="whisper-1"
    ) as live:
        assert live.recv().session.audio.input.turn_detection is None
        assert spoken_words(ask().text) == WORDS  # a socket that waits holds no place
        with client.realtime.connect(), pytest.raises(InvalidStatus, match="429"):
            client.realtime.connect().enter()
        vad = {"type": "server_vad", "silence_duration_ms": 1500}
        vad["create_response"] = False
        heard = {"turn_detection": vad, "transcription": {"model": "whisper-1", "language": "en"}}
        live.session.update(session={"type": "transcription", "audio": {"input": heard}})
        assert live.recv().session.audio.input.turn_detection.silence_duration_ms == 1500
        live.input_audio_buffer.append(audio=base64.b64encode(pcm[:99_999]).decode())
        live.input_audio_buffer.clear()
        until(live, "input_audio_buffer.cleared")
        for at in range(0, len(pcm), 4801):
            live.input_audio_buffer.append(audio=base64.b64encode(pcm[at : at + 4801]).decode())
        *deltas, committed, first = until(live, f"{ITEM}.completed")
        assert spoken_words(first.transcript) == WORDS
        assert "".join(event.delta for event in deltas) == first.transcript
        assert {event.item_id for event in deltas} == {committed.item_id, first.item_id}
        live.input_audio_buffer.commit()
        *_, committed, second = until(live, f"{ITEM}.completed")
        assert spoken_words(second.transcript) == WORDS[:5]
        assert committed.previous_item_id == first.item_id != second.item_id


def test_the_socket_is_guarded(server):
    url = f"{server.url.replace('http', 'ws')}/v1/realtime"
    protocols = ["realtime", f"openai-insecure-api-key.{KEY}"]
    for suffix, how, status in [
        ("", {}, 401),
        ("", {"subprotocols": ["openai-insecure-api-key.wrong"]}, 401),
        ("", {"subprotocols": protocols, "origin": "https://elsewhere.example"}, 403),
        ("?model=other", {"subprotocols": protocols}, 404),
    ]:
        with pytest.raises(InvalidStatus) as raised:
            connect(url + suffix, proxy=None, **how)
        assert raised.value.response.status_code == status
    with connect(url, subprotocols=protocols, proxy=None) as socket:
        assert (socket.subprotocol, json.loads(socket.recv())["type"]) == (
            "realtime",
            "session.created",
        )
        wrong = {"type": "transcription", "audio": {"input": {"transcription": {"language": "xx"}}}}
        for event, message in [
            ("[", "not a JSON object"),
            ({"type": [[]] * 50_001}, "more than 50000 lists"),
            ({"type": "response.create", "event_id": "e"}, "not supported"),
            ({"type": "input_audio_buffer.append", "audio": "*"}, "audio: Invalid base64"),
            ({"type": "session.update", "session": {"type": "realtime"}}, "session: Invalid"),
            ({"type": "session.update", "session": wrong}, "'xx' is not one of"),
        ]:
            socket.send(event if isinstance(event, str) else json.dumps(event))
            assert message in json.loads(socket.recv())["error"]["message"]


def uploading(server, file):
    url, key = f"{server.url}/v1/audio/transcriptions", {"x-api-key": KEY}
    request = httpx.Request("POST", url, files={"file": file}, headers=key)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return server.connect(
        f"POST {request.url.path} HTTP/1.1\r\n{head}\r\n".encode() + request.read()
    )


def test_clients_that_leave_free_their_places_and_stop_their_work(server, ask, jfk):
    left = 'requests_total{route="/v1/audio/transcriptions",status="499"}'
    steps, before = server.metric("steps_total"), server.metric("audio_seconds_total")
    with uploading(server, recorded(np.tile(jfk, 40), "mp3", "libmp3lame", rate=8000)):
        deadline = time.monotonic() + 120
        while server.metric("steps_total") == steps:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        for count in range(1, 5):  # each takes the one place in the queue, or it would get 429
            uploading(server, recorded(jfk[:RATE])).close()
            server.wait_until(left, count)
    server.wait_until(left, 5)
    assert server.metric("audio_seconds_total") - before < 220  # of 440
    assert spoken_words(ask().text) == WORDS


def test_a_streaming_transducer_answers_before_its_audio_ends(tmp_path):
    folder = save_conformer(tmp_path / "model", "nemotron_asr_streaming")
    pcm = pcm_of(babble(3))
    with jaxinfer.load(folder) as llm:
        expected = llm.transcribe(np.frombuffer(pcm, "<i2")).text
    with serving(folder, tmp_path / "log", "server.idle_timeout=2s") as server:
        assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
        with connect(f"{server.url.replace('http', 'ws')}/v1/realtime", proxy=None) as socket:
            heard = {"input": {"format": {"type": "audio/pcm", "rate": RATE}}}
            session = {"type": "transcription", "audio": heard}
            socket.send(json.dumps({"type": "session.update", "session": session}))
            socket.send(pcm[: 2 * RATE])
            kinds = [json.loads(socket.recv(60))["type"] for _ in range(3)]
            assert kinds == ["session.created", "session.updated", f"{ITEM}.delta"]
            socket.send(pcm[2 * RATE :])
            socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            last = next(event for event in map(json.loads, socket) if "transcript" in event)
            assert json.loads(socket.recv(60))["error"]["code"] == "session_idle"
        with connect(f"{server.url.replace('http', 'ws')}/v1/realtime", proxy=None) as socket:
            socket.recv(60)
            socket.socket.sendall(b"\x02\x80mask" + b"\x00\x80mask" * 2**16)  # empty fragments
            with pytest.raises(ConnectionClosedError, match="65536 fragments"):
                socket.recv(60)
        assert server.metric("prefill_tokens_total") == 39  # frames
    assert (last["transcript"], last["usage"]["seconds"]) == (expected, 3)


@pytest.mark.parametrize(
    ("uses", "meant"),
    [
        ({"chat": "generate", "ears": "transcribe"}, "ears"),
        ({"a": "transcribe", "b": "transcribe"}, "whisper-1"),
        ({"a": "transcribe", "whisper-1": "generate"}, "whisper-1"),
    ],
)
def test_openais_name_stands_only_for_the_one_speech_model(uses, meant):
    slots = [Slot(name, None, use=use) for name, use in uses.items()]
    models = Models(Settings(), Residency(Settings(), slots, 0, Journal(None)))
    assert asyncio.run(speech_model(models, "whisper-1")) == meant
