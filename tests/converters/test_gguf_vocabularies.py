"""A GGUF's tokenizer and end tokens, against llama.cpp's own program."""

import json
import random
import re
import subprocess

import gguf
import pytest
import tokenizers
from gguf import TokenType

from jaxinfer.converters.gguf.header import read_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.converters.splitting import SPLITTINGS
from jaxinfer.text.tokenizer import Tokenizer
from tests.support.gguf_files import finish, llama_tokenize, llama_tool

TEXTS = [
    "Hello  world, it's   I'LL be   \n\n  there!!\r\n\tok ",
    "a 1 22 333 4444 1234567 x86 $5+x=3.14 `q` (a/b)/\n/ ^_^...\n",
    "naïve Привет мир, 你好，世界。こんにちは 한국어 ไทย 🦙🦙 ½ —“x”" + " " * 21 + "end",
    "camelCase HTTPServer IMGIMGABZ <sentinel:12>",
    " e\u0301a",
]
# Where llama.cpp only approximates the model's rule, the texts on which it departs from that.
APPROXIMATED = {"kimi-k2": [3, 4], "tiny_aya": [1, 3], "cohere2moe": [1, 3], "afmoe": [1, 3]}
APPROXIMATED |= {n: [4] for n, its in SPLITTINGS.items() if re.search("tekken|4o|ink", its.names)}
APPROXIMATED |= {"pixtral": [0, 1, 3, 4]}  # which older builds cut as llama3
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def save_vocabulary(path, pre, tokens, merges, added, **keys):
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*tokens, *added])
    kinds = [TokenType.BYTE if token in BYTES else TokenType.NORMAL for token in tokens]
    writer.add_token_types(kinds + [TokenType.CONTROL] * len(added))
    writer.add_token_merges(merges)
    for key, value in ({"eos_token_id": len(tokens)} | keys).items():
        (writer.add_bool if isinstance(value, bool) else writer.add_uint32)(
            f"tokenizer.ggml.{key}", value
        )
    finish(writer)
    return path


def telling_vocabulary(is_bytes):
    """Merges that join whole texts, so that any cut shows in the ids."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    texts = [text.replace(" ", "▁") for text in TEXTS]
    if is_bytes:
        trained.pre_tokenizer, texts = (
            tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False),
            TEXTS,
        )
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if is_bytes else []
    trained.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(trained.to_str())["model"]["vocab"]
    parts = {
        t[i:j] for t in learnt for i in range(len(t)) for j in range(i + 1, min(i + 4, len(t)) + 1)
    }
    tokens = sorted({*alphabet, *parts}, key=lambda token: (len(token), token))
    merges = [f"{t[:cut]} {t[cut:]}" for t in tokens for cut in range(1, len(t))]
    return tokens + BYTES * (not is_bytes), merges


@pytest.fixture(scope="module")
def vocabularies():
    return {is_bytes: telling_vocabulary(is_bytes) for is_bytes in (False, True)}


@pytest.mark.parametrize("name", SPLITTINGS)
def test_each_pre_tokenizer_cuts_as_llama_cpp_does(vocabularies, tmp_path, name):
    vocabulary = vocabularies[SPLITTINGS[name].spelling == "bytes"]
    path = save_vocabulary(tmp_path / "a.gguf", name, *vocabulary, ["<cut>"])
    text = "<cut>".join(t for i, t in enumerate(TEXTS) if i not in APPROXIMATED.get(name, []))
    ours = Tokenizer(read_vocabulary(read_header(path)).tokenizer_json)
    ids = ours.encode(text)
    assert ours.decode(ids) == text or name in ("soprano", "mmbert")  # which change the text
    try:
        expected, _ = llama_tokenize(path, text)
    except subprocess.CalledProcessError as error:
        assert b"unknown pre-tokenizer" in error.stderr
        pytest.skip(f"this llama.cpp is older than {name}")
    assert [ours.decode([token]) for token in ids] == [ours.decode([token]) for token in expected]
    assert ids == expected


@pytest.mark.parametrize("name", ["gemma4", "llama3"])
def test_only_gemma_4_begins_with_bos_though_its_file_says_otherwise(vocabularies, tmp_path, name):
    tokens, merges = vocabularies[SPLITTINGS[name].spelling == "bytes"]
    keys = {"bos_token_id": len(tokens) + 1, "add_bos_token": False}
    path = save_vocabulary(tmp_path / "a.gguf", name, tokens, merges, ["<eos>", "<bos>"], **keys)
    *before, _ = json.loads(llama_tool("llama-tokenize", "-m", path, "--ids", "-p", "a").stdout)
    assert [read_vocabulary(read_header(path)).bos_token_id] == (before or [None])


ENDS = """
    <eos> </s> <turn|> <reponame> <|tool_response> <|end|> <|return|> <|call|> <|calls|> <|flush|>
    <|fim_pad|> <|file_sep|> <|im_end|> <|endoftext|> <|eot_id|> <|eom_id|> <|end_of_text|> <EOT>
    _<EOT> [EOT] [EOS] <end_of_turn> <end_of_utterance> <\uff5cend▁of▁sentence\uff5c>
    <|im_start|> <|fim_prefix|> <|user|> <pad>
"""


@pytest.mark.parametrize("seed", range(8))
def test_the_end_tokens_are_those_of_llama_cpp(vocabularies, tmp_path, seed):
    rng, (tokens, merges) = random.Random(seed), vocabularies[True]
    added = ["<own end>", "<other>", *(token for token in ENDS.split() if rng.random() < 0.6)]
    roles = rng.sample(["eot", "eom", "fim_pad", "fim_rep", "fim_sep", "fim_pre", "padding"], 1)
    keys = {f"{role}_token_id": len(tokens) + 1 for role in roles}
    path = save_vocabulary(tmp_path / "a.gguf", "gpt-2", tokens, merges, added, **keys)
    theirs = re.findall(r"EOG token += (\d+)", llama_tokenize(path, "a")[1])
    assert set(read_vocabulary(read_header(path)).generation.eos_token_ids) == set(map(int, theirs))


def test_an_ordinary_token_is_no_end_however_it_is_spelt(tmp_path):
    path = save_vocabulary(tmp_path / "a.gguf", "gpt-2", ["a", "</s>", "aa"], ["a a"], ["<end>"])
    assert read_vocabulary(read_header(path)).generation.eos_token_ids == (3,)


@pytest.mark.parametrize(("eos", "ends"), [(2, (2, 3)), (6, (6, 2, 3))])
def test_a_tag_of_html_is_no_end_unless_the_file_names_it(tmp_path, eos, ends):
    gemma = ["<eos>", "<end_of_turn>", "</strong>", "<s>", "</s>"]
    path = tmp_path / "a.gguf"
    save_vocabulary(path, "gpt-2", ["a", "aa"], ["a a"], gemma, eos_token_id=eos)
    assert read_vocabulary(read_header(path)).generation.eos_token_ids == ends
