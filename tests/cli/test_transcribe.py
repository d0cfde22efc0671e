import gc
import io
import json
import sys

import av
import pytest

import jaxinfer
from jaxinfer.speech.subtitles import SUBTITLES
from tests.support.speech import babble, recorded, save_conformer

pytestmark = pytest.mark.usefixtures("hasty")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_conformer(tmp_path_factory.mktemp("models") / "ctc", "parakeet_ctc")


def cues(text, format):
    """As FFmpeg reads them."""
    with av.open(io.BytesIO(text.encode()), format=format) as file:
        packets = (packet for packet in file.demux() if packet.size)
        return [(bytes(p).decode(), p.pts / 1000, (p.pts + p.duration) / 1000) for p in packets]


def test_each_format(command, model, tmp_path, monkeypatch):
    (file := tmp_path / "A sound.WAV").write_bytes(recorded(babble(30)))
    with jaxinfer.load(model) as llm:
        expected = llm.transcribe(file, timestamps="word")
    spans = [(segment.text, segment.start, segment.end) for segment in expected.segments]
    assert len(spans) > 1
    assert command("transcribe", model, file)[:2] == (0, expected.text + "\n")
    for format, theirs in [("SRT", "srt"), ("vtt", "webvtt")]:
        text = command("transcribe", model, file, "--format", format)[1]
        assert cues(text.replace("&lt;", "<").replace("&gt;", ">"), theirs) == spans
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    out = json.loads(command("transcribe", model, "-", "--format=json", "--words")[1])
    words = [jaxinfer.Word(**word) for segment in out["segments"] for word in segment["words"]]
    assert (out["text"], words) == (expected.text, expected.words)


def test_a_stream_keeps_its_model_open(model):
    with jaxinfer.load(model) as llm:
        expected = llm.transcribe(sound := babble(3)).text
    pieces = jaxinfer.load(model).transcribe_stream(sound)
    gc.collect()
    assert "".join(piece.text for piece in pieces) == expected != ""


def test_a_cue_keeps_its_text_as_text():
    segment = jaxinfer.Segment("a <b>\n\nc --> d", 3599.9996, 3601.5, [], 0.0)
    srt, vtt = (
        "".join(write([jaxinfer.Transcript("", [segment])])) for write in SUBTITLES.values()
    )
    assert cues(srt, "srt") == [("a <b> c -> d", 3600, 3601.5)]
    assert cues(vtt, "webvtt") == [("a &lt;b&gt; c --&gt; d", 3600, 3601.5)]


def test_mistakes(command, model, tiny):
    for arguments, message in [
        (["transcribe", model, model / "config.json", "--format=vtt"], "or is not WAV"),
        (["transcribe", model, "a.wav", "--words"], "needs --format json"),
        (["transcribe", tiny, "a.wav"], "is not a speech model"),
        (["run", model, "--prompt=a"], "use jaxinfer transcribe"),
    ]:
        status, out, err = command(*arguments)
        assert (status, out) == (2, "") and message in err


def test_a_checkpoint_is_inspected_and_compiled(command, model, tmp_path, compiler_work):
    out = tmp_path / "out"
    assert command("convert", model, out)[0] == 0
    assert "Will run: ctc on" in command("inspect", out)[1]
    assert "in chunks of 2 s" in command("compile", out, "--set=speech.chunk=2s")[1]
    compiler_work.clear()
    with jaxinfer.load(out, speech={"chunk": "2s"}) as llm:
        assert llm.transcribe(babble(9)).text
    assert not compiler_work
