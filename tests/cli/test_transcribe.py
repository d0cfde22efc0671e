import gc
import io
import json
import shutil
import sys
from pathlib import Path

import pytest

import jaxinfer
from tests.support.speech import babble, cues, recorded, save_conformer

pytestmark = pytest.mark.usefixtures("hasty")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_conformer(tmp_path_factory.mktemp("models") / "ctc", "parakeet_ctc")


def test_each_format(command, model, tmp_path, monkeypatch):
    (file := tmp_path / "A sound.WAV").write_bytes(recorded(babble(30)))
    with jaxinfer.load(model) as llm:
        expected = llm.transcribe(file, timestamps="word")
    assert len(cues(expected.to_srt(), "srt")) > 4
    assert command("transcribe", model, file)[:2] == (0, expected.text + "\n")
    assert command("transcribe", model, file, "--format=SRT")[1] == expected.to_srt()
    flags = "--format=vtt", "--max-line-width=9", "--max-line-count=1", "--max-duration=2"
    narrow = expected.to_vtt(max_line_width=9, max_line_count=1, max_duration=2)
    assert command("transcribe", model, file, *flags)[1] == narrow != expected.to_vtt()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    out = json.loads(command("transcribe", model, "-", "--format=json", "--words")[1])
    words = [jaxinfer.Word(**word) for segment in out["segments"] for word in segment["words"]]
    assert (out["text"], words) == (expected.text, expected.words)


def test_a_folder(command, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    targets = {"a.wav": "a.wav.srt", "a.MP3": "a.MP3.srt", "deep/b.1.wav": "deep/b.1.srt"}
    ((folder := Path("talks")) / "deep").mkdir(parents=True)
    for seed, name in enumerate([*targets, "kept.wav"]):
        (folder / name).write_bytes(recorded(babble(3, seed)))
    for name in ("bad.wav", "._a.wav", "notes.txt", "kept.srt"):
        (folder / name).write_text("mine")
    with jaxinfer.load(model) as llm:
        alone = {
            to: llm.transcribe(folder / n, timestamps="word").to_srt() for n, to in targets.items()
        }

    def written(root):
        return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.srt")}

    asked = "transcribe", model, folder, "--format=srt"
    status, out, err = command(*asked, "gone.wav", folder / "a.wav")
    assert (status, sorted(out.split())) == (2, sorted(str(folder / name) for name in alone))
    assert written(folder) == alone | {"kept.srt": "mine"} and len(set(alone.values())) == 3
    for said in (
        "bad.wav: the file is empty",
        "gone.wav: no such",
        "kept.wav: skipped",
        "2 of the",
    ):
        assert said in err

    (folder / "bad.wav").unlink()
    assert command(*asked)[:2] == (0, "")
    assert command(*asked, "--overwrite")[0] == 0 and written(folder)["kept.srt"] != "mine"
    Path("c.toml").write_text(f'model.path = "{model}"')
    assert (
        command("transcribe", "--config=c.toml", folder, "--format=srt", "--output-dir=o")[0] == 0
    )
    assert written(Path("o")) == written(folder)

    twin = shutil.copy(folder / "kept.wav", folder / "deep")
    status, out, err = command("transcribe", model, folder / "kept.wav", twin, "--output-dir=p")
    assert (status, out) == (2, "p/kept.wav.txt\n") and "is taken by talks/kept.wav" in err


def test_a_stream_keeps_its_model_open(model):
    with jaxinfer.load(model) as llm:
        expected = llm.transcribe(sound := babble(3)).text
    pieces = jaxinfer.load(model).transcribe_stream(sound)
    gc.collect()
    assert "".join(piece.text for piece in pieces) == expected != ""


def test_a_cue_keeps_its_text_as_text():
    segment = jaxinfer.Segment("a <b>\n\nc ---> d", 3599.9996, 3601.5, [], 0.0)
    srt, vtt = (transcript := jaxinfer.Transcript("", [segment])).to_srt(), transcript.to_vtt()
    assert cues(srt, "srt") == [("a <b> c -> d", 3600, 3601.5)]
    assert cues(vtt, "webvtt") == [("a &lt;b&gt; c ---&gt; d", 3600, 3601.5)]


def test_mistakes(command, model, tiny):
    for arguments, message in [
        (["transcribe", model, model / "config.json", "--format=vtt"], "or is not WAV"),
        (["transcribe", model, "a.wav", "--words"], "needs --format json"),
        (["transcribe", model, "a.wav", "--max-duration=3"], "needs --format srt or vtt"),
        (["transcribe", model, "a.wav", "-"], "takes no other FILE"),
        (["transcribe", model, model], "has no audio or video file"),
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
