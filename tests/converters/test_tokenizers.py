import pytest
import sentencepiece
import tokenizers

import jaxinfer
from jaxinfer.converters.conversion import read_source
from jaxinfer.text.tokenizer import Tokenizer
from tests.conftest import ROOT
from tests.support.tiny import byte_tokenizer, edit_json

TEXTS = ["Hello  world", " leading and trailing ", "tabs\tand\nlines", "ﬁne Ünïcode 🦙 1234", ""]
LLAMA = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def train(folder, **options):
    (folder / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "docs" / "architecture.md",
        model_prefix=folder / "tokenizer",
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    "options", [LLAMA, LLAMA | {"add_dummy_prefix": False}, {}], ids=["llama", "bare", "unigram"]
)
def test_a_tokenizer_model_gives_the_ids_of_sentencepiece(tiny_copy, options):
    theirs, bundle = train(tiny_copy, **options), read_source(str(tiny_copy))
    ours = Tokenizer(bundle.tokenizer_json)
    for text in [*TEXTS, "The model stays loaded until another is named."]:
        assert ours.encode(text) == theirs.encode(text), repr(text)
        assert ours.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text))
    assert bundle.info.bos_token_id == theirs.bos_id()
    assert theirs.eos_id() in bundle.info.generation.eos_token_ids


def test_its_config_adds_tokens_and_switches_bos_off(tiny_copy):
    theirs = train(tiny_copy, **LLAMA)
    added = {"600": {"content": "<|turn|>", "rstrip": True, "special": True}}
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=added, add_bos_token=False)
    bundle = read_source(str(tiny_copy))
    assert Tokenizer(bundle.tokenizer_json).encode("<|turn|>\nmodel") == [
        600,
        *theirs.encode("model"),
    ]
    assert bundle.info.bos_token_id is None

    (tiny_copy / "tokenizer.model").write_bytes((tiny_copy / "tokenizer.model").read_bytes()[:999])
    with pytest.raises(jaxinfer.Error, match=r"tokenizer\.model is truncated"):
        read_source(str(tiny_copy))


def test_whitespace_flags_of_added_tokens_hold(tiny_copy):
    theirs, text = byte_tokenizer(), "a<|end|>\n word"
    theirs.add_special_tokens([tokenizers.AddedToken("<|end|>", rstrip=True)])
    theirs.save(str(tiny_copy / "tokenizer.json"))
    ids = Tokenizer(read_source(str(tiny_copy)).tokenizer_json).encode(text)
    assert ids == theirs.encode(text).ids == theirs.encode("a<|end|>word").ids
