"""Kimi's kind of tokenizer, made of GPT-2's ranks, against the tiktoken library."""

import base64
import json

import pytest
import tiktoken
from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from jaxinfer.converters.conversion import read_source
from tests.conftest import downloaded
from tests.support.tiny import edit_json

# How Kimi K2 splits a text.
_UPPER, _LOWER = (
    rf"[{its}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for its in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{{L}}\p{{N}}]?{}{}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PARTS = [
    r"[\p{Han}]+",
    _WORD.format(f"{_UPPER}*", f"{_LOWER}+"),
    _WORD.format(f"{_UPPER}+", f"{_LOWER}*"),
]
_PARTS += [r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]


@pytest.mark.exhaustive
def test_it_cuts_text_as_tiktoken_does(tiny_copy, data):
    values = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = json.loads((downloaded("openai-community/gpt2") / "vocab.json").read_text())
    ranks = {bytes(map(values.get, token)): n for token, n in vocabulary.items() if n < 50_256}
    lines = (b"%s %d\n" % (base64.b64encode(token), n) for token, n in ranks.items())
    (tiny_copy / "tiktoken.model").write_bytes(b"".join(lines))
    (tiny_copy / "tokenizer.json").unlink()
    settings = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]"}
    settings["added_tokens_decoder"] = {"50257": {"content": "[EOS]", "special": True}}
    edit_json(tiny_copy / "tokenizer_config.json", "bos_token", **settings)
    text = (data / "text" / "tinyshakespeare-head.txt").read_text()[
        :20_000
    ] + " 你好World's 12345[EOS]é"
    theirs = tiktoken.Encoding(
        "", pat_str="|".join(_PARTS), mergeable_ranks=ranks, special_tokens={"[EOS]": 50_257}
    )
    ours = Tokenizer.from_str(read_source(str(tiny_copy)).tokenizer_json)
    assert ours.encode(text, add_special_tokens=False).ids == theirs.encode(
        text, allowed_special="all"
    )
