import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.text.reasoning import KNOWN_TAGS, ReasoningSplitter

TAGS = KNOWN_TAGS[0]


def split(pieces, is_open):
    splitter = ReasoningSplitter(TAGS, "reasoning" if is_open else "undecided")
    deltas = [*map(splitter.add, pieces), splitter.add("", is_last=True)]
    return tuple("".join(texts) for texts in zip(*deltas, strict=True))


@pytest.mark.parametrize(
    ("text", "is_open", "expected"),
    [
        ("a</think>b", True, ("a", "b")),
        ("\n<think>\na b\n</think>\n\nb \n", False, ("a b", "b \n")),
        ("a </thin", True, ("a </thin", "")),
        (" <thin", False, ("", " <thin")),
        ("b <think>a</think>", False, ("", "b <think>a</think>")),
        ("</think>b</think>", True, ("", "b</think>")),
    ],
)
def test_whole_or_letter_by_letter(text, is_open, expected):
    assert split([text], is_open) == split(text, is_open) == expected


@given(st.lists(st.sampled_from([*TAGS, "<", "</", "think", ">", " ", "\n", "a"])), st.booleans())
def test_where_the_pieces_end_changes_nothing(pieces, is_open):
    assert split(pieces, is_open) == split(["".join(pieces)], is_open)
