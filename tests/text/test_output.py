"""Scripted tokens in, deltas out."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models

from jaxinfer.results import Logprob
from jaxinfer.text.output import OutputParser
from jaxinfer.text.reasoning import KNOWN_TAGS, ReasoningSplitter
from jaxinfer.text.tokenizer import _BYTE_OF, Detokenizer, Tokenizer, token_bytes
from jaxinfer.text.tools.parser import ToolParser
from jaxinfer.text.tools.styles.in_json import TaggedJson

LETTER = {byte: letter for letter, byte in _BYTE_OF.items()}


def tokens_of(script):
    script = [piece.encode() if isinstance(piece, str) else piece for piece in script]
    spellings = ["".join(map(LETTER.get, piece)) for piece in script]
    ids = {spelling: id for id, spelling in enumerate(dict.fromkeys(spellings))}
    inner = Inner(models.BPE(ids, []))
    inner.decoder = decoders.ByteLevel()
    tokenizer = Tokenizer(inner.to_str())
    assert [token_bytes(tokenizer, ids[spelling]) for spelling in spellings] == script
    return tokenizer, [ids[spelling] for spelling in spellings]


def run(script, state=None, **stops):
    """The reasoning and the text of each delta, and the stop string."""
    tokenizer, ids = tokens_of(script)
    splitter = state and ReasoningSplitter(KNOWN_TAGS[0], state)
    parser, deltas = OutputParser(Detokenizer(tokenizer), splitter, **stops), []
    for id in ids:
        deltas += [] if parser.is_over else parser.add(id)
    deltas += parser.finish()
    return (
        [d.reasoning for d in deltas if d.reasoning],
        [d.text for d in deltas if d.text],
        parser.stop_string,
    )


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([b"a\xf0\x9f", b"\xa6\x99b"], "a🦙b"),
        ([b"\xf0", b"\x9f", b"\xa6", b"\x99"], "🦙"),
        ([b"a", b"\xf0", b"\x9f"], "a\ufffd"),
    ],
)
def test_a_character_is_never_split(script, expected):
    assert "".join(run(script)[1]) == expected


def test_the_start_of_a_stop_string_is_held_back_and_then_released():
    assert run(["x", "EN", "D", "!", "y"], stops=["END!"]) == ([], ["x"], "END!")
    assert run(["x", "EN"], stops=["END!"]) == ([], ["x", "EN"], None)
    assert run(["axENDy"], stops=["END"]) == ([], ["ax"], "END")


def test_each_kind_of_stop_acts_in_its_own_part():
    script = ["<think>", "Q: a", "</think>", "b", "Q: c"]
    assert run(script, "undecided", stops=["Q:"]) == (["Q: a"], ["b"], "Q:")
    assert run(script, "undecided", reasoning_stops=[" a"]) == (["Q:"], [], " a")
    assert run(["ab</think>", "c"], "reasoning", reasoning_stops=["bc", "c"]) == (
        ["ab"],
        ["c"],
        None,
    )


def test_no_string_stops_a_reply_before_min_tokens():
    assert run("a.b.c", stops=["."], min_tokens=2) == ([], ["a", ".", "b"], ".")


@given(
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_a_reply_ends_where_a_stop_string_is_first_complete(pieces, stops):
    text = "".join(pieces)
    ends = ((end, -len(s)) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s))
    assert "".join(run(pieces, stops=stops)[1]) == text[: sum(min(ends, default=[len(text)]))]


CALL = '<tool_call>{"name": "a", "arguments": {}}</tool_call>'
PARTS = ["<think>", "</think>", CALL, "<tool_call>", "a", "t", "b!", " ", "\n", "é", "🦙", "<"]


@given(st.lists(st.sampled_from(PARTS), min_size=1), st.sets(st.integers(1, 150), min_size=20))
def test_the_texts_logprobs_spell_it_wherever_tokens_end(parts, cuts):
    whole = "".join(parts).encode()
    script = [whole[a:b] for a, b in pairwise([0, *sorted(cuts), None]) if whole[a:b]]
    tokenizer, ids = tokens_of(script)
    splitter = ReasoningSplitter(KNOWN_TAGS[0], "undecided")
    tools = ToolParser(TaggedJson(), [], only_one=False)
    parser, deltas = OutputParser(Detokenizer(tokenizer), splitter, tools, ["ab!"]), []
    for id, piece in zip(ids, script, strict=True):
        deltas += [] if parser.is_over else parser.add(id, Logprob(id, piece, 0))
    deltas += parser.finish()
    listed = [entry for delta in deltas for entry in delta.text_logprobs]
    assert b"".join(entry.bytes for entry in listed).decode() == "".join(d.text for d in deltas)
    assert all(entry.bytes in token_bytes(tokenizer, entry.token_id) for entry in listed)
