"""Subtitles, as FFmpeg reads them."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer
from jaxinfer import Segment, Transcript, Word
from tests.support.speech import JFK, RATE, cues, real_whisper, spoken_words


def segment(text, start=0.0, each=0.3, spaced=True):
    parts = text.split() if spaced else list(text)
    words = [Word(w, start + n * each, start + (n + 1) * each, 1) for n, w in enumerate(parts)]
    return Segment(text, 0, words[-1].end + 5, [], 0, words=words)


def texts(*segments, **limits):
    return [text for text, *_ in cues(Transcript("", list(segments)).to_srt(**limits), "srt")]


def test_cuts_prefer_punctuation():
    said = (
        "When the harbour froze over in the winter of that year, the ferries stayed in port for "
        "six weeks. Ask Dr. Lee about it."
    )
    assert texts(segment(said)) == [
        "When the harbour froze over\nin the winter of that year,",
        "the ferries stayed in port for six weeks.",
        "Ask Dr. Lee about it.",
    ]
    assert texts(segment("Well then, nobody has seen the key since May")) == [
        "Well then,\nnobody has seen the key since May"
    ]


def test_segments_join_within_a_sentence_but_not_across_silence():
    assert texts(segment("It was"), segment("late.", 0.6)) == ["It was late."]
    assert texts(segment("It was"), segment("late.", 3)) == ["It was", "late."]


def test_a_script_without_spaces_gets_none_and_is_twice_as_wide():
    said = "今天天气很好，我们一起去公园散步吧。"
    assert texts(segment(said, spaced=False), max_line_width=24) == [
        "今天天气很好，\n我们一起去公园散步吧。"
    ]


def test_a_short_cue_stays_for_a_second_but_not_past_the_end():
    out = Transcript("", [segment("Yes.", 2), segment("No.", 9)], duration=9.5)
    assert cues(out.to_vtt(), "webvtt") == [("Yes.", 2, 3), ("No.", 9, 9.5)]


def test_without_word_times_they_are_estimated_with_a_warning(caplog):
    out = cues(Transcript("", [Segment("word " * 40, 0, 20, [], 0)]).to_srt(), "srt")
    assert (len(out), out[0][1], out[-1][2]) == (3, 0, 20) and "estimated" in caplog.text


def test_nothing_and_mistakes():
    assert (Transcript().to_srt(), Transcript().to_vtt()) == ("", "WEBVTT\n\n")
    for limits in ({"max_line_width": 0}, {"max_duration": float("nan")}, {"width": 9}):
        with pytest.raises(jaxinfer.Error, match=next(iter(limits))):
            Transcript().to_srt(**limits)


SPOKEN = st.tuples(
    st.sampled_from(["a", "of", "then,", "stop.", "harbour", "extraordinary", "x" * 99]),
    st.sampled_from([0, 0, 0, 0.1, 0.5, 4]),
    st.sampled_from([0.02, 0.2, 0.5, 9]),
)


@given(
    st.lists(SPOKEN, min_size=1, max_size=40),
    st.integers(8, 60),
    st.integers(1, 3),
    st.integers(1, 8),
)
def test_every_limit_holds_and_no_word_is_lost(spoken, width, count, longest):
    words, now = [], 0
    for text, gap, length in spoken:
        words.append(Word(text, now + gap, now := now + gap + length, 1))
    said = " ".join(word.text for word in words)
    transcript = Transcript(said, [Segment(said, 0, now, [], 0, words=words)])
    out = cues(
        transcript.to_srt(max_line_width=width, max_line_count=count, max_duration=longest), "srt"
    )
    assert "".join("".join(text.split()) for text, *_ in out) == said.replace(" ", "")
    assert out[0][1] == pytest.approx(words[0].start)
    for text, start, end in out:
        assert len(lines := text.split("\n")) <= count and max(map(len, lines)) <= width
        assert 0 < end - start <= longest + 0.002
    assert all(a[2] <= b[1] for a, b in pairwise(out))


@pytest.mark.exhaustive
def test_real_cues_begin_when_the_speech_does(jfk):
    """Kennedy begins 0.3 s into the recording."""
    with jaxinfer.load(real_whisper("tiny")) as llm:
        for lead in (1, 4):
            silence = np.zeros(lead * RATE, "f")
            transcript = llm.transcribe(np.r_[silence, jfk], timestamps="word")
            out = cues(transcript.to_srt(), "srt")
            assert out[0][1] == pytest.approx(lead + 0.3, abs=0.35)
            assert spoken_words(" ".join(text for text, *_ in out)) == spoken_words(JFK)
            assert all(end - start <= 7 for _, start, end in out)
