"""The real Whisper, against transformers."""

import functools
import io
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from msgspec import structs

import jaxinfer
from jaxinfer.multimodal.audio import read_audio
from jaxinfer.speech.features import steady_frames, whisper_mel
from jaxinfer.speech.whisper_window import Window
from tests.support.speech import JFK, RATE, babble, real_whisper, recorded, spoken_words

WORDS = spoken_words(JFK)


@pytest.fixture(scope="module")
def whisper():
    with jaxinfer.load(real_whisper("tiny"), engine={"precision": "exact"}) as llm:
        yield llm


@functools.cache
def oracle(size):
    kind, folder = transformers.WhisperForConditionalGeneration, real_whisper(size)
    model = kind.from_pretrained(folder, attn_implementation="eager").eval()
    return model, transformers.WhisperProcessor.from_pretrained(folder)


@torch.no_grad()
def generate(sound, size="tiny", **options):
    model, processor = oracle(size)
    inputs = processor(sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    return model.generate(**inputs, **options)


def text_of(ids):
    return oracle("tiny")[1].decode(ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"language": "de"}, {"language": "fr", "task": "translate"}],
    ids=str,
)
def test_the_text_is_transformers(whisper, data, jfk, options):
    out = whisper.transcribe(data / "audio" / "jfk.wav", **options)
    assert out.text == text_of(generate(jfk, **options)[0])
    assert (out.language, out.duration) == (options.get("language", "en"), 11)


@pytest.mark.exhaustive(when=lambda precision: precision == "exact")
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_whisper_base(data, jfk, precision):
    with jaxinfer.load("openai/whisper-base", engine={"precision": precision}) as llm:
        assert llm.transcribe(data / "audio" / "jfk.wav").text == text_of(generate(jfk, "base")[0])


def test_a_prompt(whisper, jfk):
    prompt = "AND SO, MY FRIENDS, ASK NOT."
    ids = oracle("tiny")[1].get_prompt_ids(prompt, return_tensors="pt")
    expected = text_of(generate(jfk, prompt_ids=ids)[0])
    assert whisper.transcribe(jfk, prompt=prompt).text == expected != whisper.transcribe(jfk).text


def test_segments_and_words_are_timed_as_by_transformers(whisper, jfk):
    sound = np.r_[jfk, np.zeros(RATE, "f"), jfk[: 8 * RATE]]
    options = {"return_timestamps": True, "return_token_timestamps": True, "return_segments": True}
    (expected,) = generate(sound, **options)["segments"]
    out = whisper.transcribe(sound, timestamps="word")
    assert len(expected) > 1
    assert [s.text for s in out.segments] == [text_of(s["tokens"]) for s in expected]
    spans = [(float(s["start"]), float(s["end"])) for s in expected]
    np.testing.assert_allclose([(s.start, s.end) for s in out.segments], spans)
    assert [word.text for word in out.words] == out.text.split()
    ends = []
    for segment in expected:
        ids, times = segment["tokens"].tolist(), segment["token_timestamps"].tolist()
        pieces = [
            (whisper.tokenizer.decode([i]), t) for i, t in zip(ids, times, strict=True) if i < 50257
        ]
        following = [text for text, _ in pieces[1:]] + [" "]
        ends += [t for (_, t), text in zip(pieces, following, strict=True) if text[0] == " "]
    moved = [w.text for w, end in zip(out.words, ends, strict=True) if abs(w.end - end) > 1e-3]
    assert moved == ["not", "you", "country.", "not", "you."]  # which run on into a pause there


def assert_orderly(out):
    times = []
    for segment in out.segments:
        assert all(word.start < word.end for word in segment.words)
        times += [segment.start, *(t for w in segment.words for t in (w.start, w.end)), segment.end]
    assert times == sorted(times) and times[-1] <= out.duration


@pytest.mark.exhaustive(when=lambda level: level > 0)
@pytest.mark.parametrize("level", [0, 0.005], ids=["silence", "hiss"])
def test_no_word_spans_a_pause(whisper, jfk, level):
    pause = np.random.default_rng(0).normal(0, level, 6 * RATE)
    out = whisper.transcribe(np.r_[jfk, pause, jfk], timestamps="word")
    assert spoken_words(out.text) == WORDS * 2
    assert_orderly(out)
    for start, end in [(2.3, 3.1), (4.5, 5.3), (11.1, 17.2), (19.3, 20.1), (21.5, 22.3)]:
        assert not [word for word in out.words if word.start < end and word.end > start]


def test_a_segment_gives_way_to_words_that_it_misses(whisper, data):
    (faint,) = read_audio(data / "audio" / "common_voice_en_59751.mp3", None)
    pause = np.random.default_rng(0).normal(0, 2e-3, 4 * RATE)
    assert_orderly(whisper.transcribe(np.r_[faint, pause, faint], timestamps="word"))


@pytest.mark.exhaustive(when=lambda timestamps: timestamps == "word")
@pytest.mark.parametrize("timestamps", ["none", "word"])
def test_text_that_runs_out_of_tokens_is_decoded_in_parts(jfk, whisper, timestamps, monkeypatch):
    recognizer = whisper._loaded.transcriber._recognizer
    monkeypatch.setattr(recognizer, "defaults", structs.replace(recognizer.defaults, max_tokens=16))
    out = whisper.transcribe(jfk, timestamps=timestamps)
    assert spoken_words(out.text) == WORDS
    assert len(out.segments) > 1
    assert_orderly(out)


def test_a_channel_may_be_inverted(whisper, jfk):
    assert spoken_words(whisper.transcribe(np.c_[jfk, -jfk]).text) == WORDS


def test_worker_processes_hear_the_same(whisper, jfk):
    spread = {"parallel": {"tp": 2}, "nodes": [{"id": 0}]}
    engine = {"precision": "exact", "max_concurrency": 2}
    with jaxinfer.load(real_whisper("tiny"), engine=engine, distributed=spread) as llm:
        theirs, ours = (m.transcribe(jfk, timestamps="word", num_beams=2) for m in (llm, whisper))
    assert [(w.text, w.start, w.end) for w in theirs.words] == [
        (w.text, w.start, w.end) for w in ours.words
    ]
    assert spoken_words(theirs.text) == WORDS


@pytest.mark.parametrize(
    "how",
    [
        ("flac", "flac", 44_100, "stereo"),
        ("mp3", "libmp3lame", 22_050, "mono"),
        ("ipod", "aac", 48_000, "stereo"),
        ("webm", "libopus", 48_000, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
    ],
    ids=lambda how: how[1],
)
def test_any_format_rate_and_channels(whisper, jfk, how):
    assert spoken_words(whisper.transcribe(recorded(jfk, *how)).text) == WORDS


def test_minutes_lose_nothing_at_the_edges_of_windows(whisper, jfk):
    rng = np.random.default_rng(0)
    takes = [np.r_[jfk, rng.normal(0, 1e-3, rng.integers(RATE, 3 * RATE))] for _ in range(10)]
    starts = np.cumsum([0, *map(len, takes[:-1])]) / RATE
    out = whisper.transcribe(np.concatenate(takes), timestamps="word")
    assert spoken_words(out.text) == WORDS * 10
    fellows = [word.start for word in out.words if word.text == "fellow"]
    assert fellows == pytest.approx(starts + 1.25, abs=0.3)
    assert_orderly(out)


@pytest.mark.parametrize("lead", ["silence", "hiss", "tones"])
def test_speech_that_begins_late_in_a_window_is_whole(whisper, jfk, lead):
    level = {"silence": 0, "hiss": 0.01, "tones": 0.05}[lead]
    noise = babble(28) if lead == "tones" else np.random.default_rng(0).normal(size=28 * RATE)
    out = whisper.transcribe(np.r_[level * noise, jfk])
    assert (spoken_words(out.text), out.language) == (WORDS, "en")
    assert out.segments[0].start > (24 if lead == "tones" else 27)


def test_faint_speech_is_not_taken_for_steady_noise(jfk):
    hiss = np.random.default_rng(0).normal(0, 2 * jfk.std(), len(jfk))
    hum = np.sin(2 * np.pi * 50 * np.arange(len(jfk)) / RATE)
    for noise, speech in [(hiss, jfk), (hum, jfk / 50)]:
        assert steady_frames(whisper_mel(noise.astype("f"), 80)[5:-5]) == 1090
        assert steady_frames(whisper_mel((noise + speech).astype("f"), 80)[5:]) <= 80


def test_a_stream_gives_what_the_whole_does(whisper, jfk):
    pcm, fed = (np.tile(jfk, 4) * 2**15).astype("<i2").tobytes(), []
    chunks = (fed.append(at) or pcm[at : at + 9999] for at in range(0, len(pcm), 9999))
    pieces = [(piece, fed[-1]) for piece in whisper.transcribe_stream(chunks)]
    assert pieces[0][1] < 2 * 31 * RATE
    assert "".join(piece.text for piece, _ in pieces) == whisper.transcribe(np.tile(jfk, 4)).text


def test_requests_share_batches(whisper, jfk):
    sounds = [jfk[: seconds * RATE] for seconds in (3, 8, 11)]
    with ThreadPoolExecutor(3) as threads:
        together = [out.text for out in threads.map(whisper.transcribe, sounds)]
    assert together == [text_of(generate(sound)[0]) for sound in sounds]


def test_memory_does_not_grow_with_the_audio(whisper, jfk):
    def peak(minutes):
        quiet = itertools.repeat(np.zeros(RATE, "f"), 60 * minutes)
        tracemalloc.start()
        try:
            list(whisper.transcribe_stream(itertools.chain([jfk], quiet)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30) < 1.2 * peak(1)


def test_no_speech_gives_no_text(whisper):
    for quiet in (np.zeros(0, "f"), np.zeros(70 * RATE, np.int16), recorded(np.zeros(RATE, "f"))):
        assert (out := whisper.transcribe(quiet)).text == "" and not out.segments
    noise = np.random.default_rng(0).normal(0, 0.05, 5 * RATE)
    assert whisper.transcribe(noise, vad=True).text == ""


@pytest.mark.parametrize(("seconds", "level"), [(1, 1e-4), (1, 3e-4), (0.3, 1e-4)])
def test_a_moment_of_faint_noise_gives_no_text(whisper, seconds, level):
    noise = np.random.default_rng(0).normal(0, level, int(seconds * RATE))
    assert whisper.transcribe(noise).text == ""
    assert whisper.transcribe(np.r_[np.zeros(RATE // 2), noise], timestamps="word").text == ""


def test_nor_does_that_left_after_the_last_window(whisper, jfk):
    noise = np.random.default_rng(0).normal(0, 1e-4, 20 * RATE)
    sound = np.r_[jfk, noise[: 8 * RATE], jfk[: int(10.6 * RATE)], noise[:RATE]]
    assert spoken_words(whisper.transcribe(sound).text) == WORDS * 2


def test_one_short_word_is_still_heard(whisper, jfk):
    assert spoken_words(whisper.transcribe(jfk[int(3.9 * RATE) : int(4.5 * RATE)] / 100).text) == [
        "not"
    ]


def test_the_detector_skips_pauses_and_keeps_the_times(whisper, jfk):
    noise = np.random.default_rng(0).normal(0, 0.003, 50 * RATE)
    out = whisper.transcribe(np.r_[noise, jfk, noise, jfk], vad=True, timestamps="word")
    assert spoken_words(out.text) == WORDS * 2
    fellows = [word.start for word in out.words if word.text == "fellow"]
    assert fellows == pytest.approx([51.25, 112.25], abs=0.3)
    assert max(segment.end - segment.start for segment in out.segments) < 12


def test_utterances_share_a_window_but_no_segment(whisper, jfk, monkeypatch):
    ends, windows = [2.4, 4.6, 7.8], []
    pause = np.random.default_rng(0).normal(0, 0.003, 5 * RATE)
    parts = np.split(jfk, [round(RATE * end) for end in ends])
    monkeypatch.setattr(Window, "probe", lambda w, real=Window.probe: windows.append(w) or real(w))
    out = whisper.transcribe(
        np.concatenate([x for part in parts for x in (part, pause)]), vad=True, timestamps="segment"
    )
    assert len(windows) == 1
    assert [len(spoken_words(segment.text)) for segment in out.segments] == [5, 2, 7, 8]
    assert (spoken_words(out.text), out.words) == (WORDS, [])
    for n, (start, end) in enumerate(zip([0, *ends], [*ends, 11], strict=True)):
        segment = out.segments[n]
        assert (segment.start - 5 * n, segment.end - 5 * n) == pytest.approx((start, end), abs=0.8)


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (b"", {}, "empty or damaged"),
        (b"not audio at all" * 100, {}, "or is not WAV"),
        (io.BytesIO(b"#EXTM3U\n#EXTINF:1,\nsound.wav\n"), {}, "or is not WAV"),
        ("missing.wav", {}, "cannot read missing.wav"),
        (np.full(9, np.nan), {}, "not numbers"),
        (np.zeros((9, 9, 9)), {}, "one axis or two"),
        (np.zeros(9), {"language": "xx"}, "'xx' is not one of en, zh"),
        (np.zeros(9), {"timestamp": "word"}, "timestamps"),
        (np.zeros(9), {"blank_penalty": 1}, "for CTC and transducer"),
        (np.zeros(9), {"vad": False, "threshold": 0.1}, "threshold needs vad"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(whisper, audio, options, message):
    with pytest.raises(jaxinfer.Error, match=message):
        whisper.transcribe(audio, **options)


def test_a_file_damaged_in_its_middle_is_refused_and_a_cut_one_is_not(whisper, jfk, caplog):
    flac = recorded(jfk, "flac", "flac")
    assert spoken_words(whisper.transcribe(flac[: len(flac) * 4 // 5]).text)[:13] == WORDS[:13]

    def damaged(data):
        return data[: len(data) // 2] + b"\xff" * 3000 + data[len(data) // 2 + 3000 :]

    for data in (flac, recorded(jfk, "mp3", "libmp3lame")):
        with pytest.raises(jaxinfer.Error, match="damaged"):
            whisper.transcribe(damaged(data))
    out = whisper.transcribe(damaged(recorded(jfk, "ogg", "libopus", 48_000)))
    assert out.duration == pytest.approx(11, abs=0.05)
    assert "The audio has gaps" in caplog.text
