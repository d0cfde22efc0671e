"""tokenizer_config.json and its relatives, against transformers."""

import inspect
import json
import random
import re
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers

import jaxinfer
from jaxinfer.converters.files import read_json
from jaxinfer.converters.splitting import find_splitting
from jaxinfer.converters.text_files import read_text_files
from jaxinfer.converters.tokenizer_files import _CLASSES
from jaxinfer.converters.tokenizer_settings import TokenizerSettings
from jaxinfer.converters.tokenizers import merging_bpe, numbered
from jaxinfer.converters.watching import watching
from jaxinfer.text.chat import ChatFormat
from jaxinfer.text.template import ChatTemplate
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer, added_tokens
from tests.support.tiny import byte_tokenizer, edit_json

# Those that change no id and no text that we give.
HARMLESS = """
    name_or_path processor_class verbose backend files_loaded errors trim_offsets
    model_max_length max_len padding_side truncation_side model_input_names
    tokenizer_padding tokenizer_truncation use_default_system_prompt sp_model_kwargs
    source_lang target_lang language task predict_timestamps normalizer_file
    response_template response_schema chat_control_tokens sanitize_control_tokens extra_ids
"""
# What transformers hands its classes from the other files.
NO_SETTINGS = """
    self kwargs vocab merges merges_file vocab_file tokenizer_file tokenizer_object gguf_file
    source_spm target_spm target_vocab_file unk_id tokenizer model_specific_special_tokens
    post_processor _spm_precompiled_charsmap
"""
READ_WHOLE = "added_tokens_decoder chat_template extra_special_tokens additional_special_tokens"

WORDS = ["the", "model", " the model", "Hello", "I'm", "1234"]
WORDS += [" ", "  ", "\n", ".", "é", "e\u0301", "🦙"]
NEW = ["<|tool|>", "<new>", "[X]", "wordy", "two words", "<pad>"]
CORPUS = ["the model is the model that Hello I'm 1234 , . wordy\n"] * 20 + ["a text and é one"]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """The folders of a SentencePiece model and a byte-level one, each in both of its forms."""
    root = tmp_path_factory.mktemp("vocabularies")
    for name in ("pieces", "pieces.json", "bytes", "bytes.json"):
        (root / name).mkdir()
    with (root / "pieces" / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            user_defined_symbols=["<own>"],
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    llama = transformers.LlamaTokenizer.from_pretrained(root / "pieces", add_bos_token=True)
    older = llama.backend_tokenizer  # as Llama 2 was published
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    older.normalizer, older.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    older.save(str(root / "pieces.json" / "tokenizer.json"))

    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "</s>", "<unk>", "<|endoftext|>"]
    trained.train_from_iterator(CORPUS, 320, show_progress=False, special_tokens=special)
    trained.save_model(str(root / "bytes"))
    trained.save(str(root / "bytes.json" / "tokenizer.json"))
    return root


def arrange(vocabularies, folder, form, model_type, **settings):
    shutil.copytree(vocabularies / form, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def read(folder):
    return read_text_files(folder, json.loads((folder / "config.json").read_text()))


def assert_agrees(folder, texts):
    theirs, assets = transformers.AutoTokenizer.from_pretrained(folder), read(folder)
    ours = Tokenizer(assets.tokenizer_json)
    for number, token in theirs.added_tokens_decoder.items():
        assert repr(added_tokens(ours).get(number)) == repr(token)
    for text in texts:
        framed = [assets.bos_token_id, *(ids := ours.encode(text)), assets.closing_token_id]
        assert [token for token in framed if token is not None] == theirs.encode(text), repr(text)
        for skips in (False, True):
            expected = theirs.decode(ids, skip_special_tokens=skips)
            assert ours.decode(ids, skip_special_tokens=skips) == expected, repr(text)
    assert theirs.special_tokens_map.items() <= assets.special_tokens.items()


def vary(rng, folder, form, is_qwen2):
    """Lists new tokens in one of the ways that transformers has had, and flips switches."""

    def entry(content, **fixed):
        flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
        return {"content": content} | {flag: rng.random() < 0.3 for flag in flags} | fixed

    switches = ["legacy", "add_prefix_space", "add_eos_token", "clean_up_tokenization_spaces"]
    settings = {key: rng.random() < 0.5 for key in switches if rng.random() < 0.6}
    settings |= {"add_bos_token": rng.random() < 0.5, "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {
        "unk_token": "<unk>",
        "mask_token": "<unk>",
        "pad_token": rng.choice(["<unk>", *NEW]),
    }
    first = 320 if "pieces" in form else len(json.loads((folder.parent / "vocab.json").read_text()))
    saved = read_json(folder / "tokenizer.json", optional=True).get("added_tokens", [])
    present = {token.pop("id"): token for token in saved}
    listed = dict(enumerate(rng.sample(NEW, rng.randrange(4)), first))
    extra = rng.sample(NEW, rng.randrange(3))
    if is_qwen2:  # whose class resets the flags of special tokens, against what the files say
        extra, settings["pad_token"] = [t for t in extra if t not in listed.values()], "<unk>"
    if rng.random() < 0.6:
        settings["added_tokens_decoder"] = present | {n: entry(text) for n, text in listed.items()}
    else:
        edit_json(folder / "added_tokens.json", **{text: n for n, text in listed.items()})
        if rng.random() < 0.5 and not is_qwen2:
            role = "sep_token" if form == "pieces" else "eos_token"
            edit_json(
                folder / "special_tokens_map.json",
                **{role: entry(rng.choice(NEW[:3]), normalized=False)},
            )
    if rng.random() < 0.3:
        settings["extra_special_tokens"] = {f"own{n}_token": text for n, text in enumerate(extra)}
    else:
        settings[rng.choice(["extra_special_tokens", "additional_special_tokens"])] = extra
    edit_json(folder / "tokenizer_config.json", **settings)


@pytest.mark.parametrize(
    ("form", "model_type", "name"),
    [
        ("pieces", "llama", "LlamaTokenizer"),
        ("pieces", "llama", None),
        ("pieces", "phi3", "LlamaTokenizer"),
        ("pieces.json", "llama", "LlamaTokenizerFast"),
        ("pieces.json", "mistral", "LlamaTokenizer"),
        ("bytes", "gpt2", None),
        ("bytes", "llama", "GPT2Tokenizer"),
        ("bytes", "bart", None),
        ("bytes", "qwen2", "GPT2Tokenizer"),
        ("bytes.json", "gpt2", None),
        ("bytes.json", "llama", "PreTrainedTokenizerFast"),
        ("bytes.json", "llama", "LlamaTokenizerFast"),
    ],
)
def test_random_settings_give_the_ids_of_transformers(
    vocabularies, tmp_path, form, model_type, name
):
    shutil.copy(vocabularies / "bytes" / "vocab.json", tmp_path)
    for seed in range(12):
        rng, folder = random.Random(f"{form}{model_type}{seed}"), tmp_path / str(seed)
        vary(
            rng,
            arrange(vocabularies, folder, form, model_type, tokenizer_class=name),
            form,
            model_type == "qwen2",
        )
        pieces = [*WORDS, *NEW, "<s>", "</s>", "<|endoftext|>"]
        if (form, name) != ("pieces", "LlamaTokenizer"):  # which may lose the model's own pieces
            pieces.append("<own>")
        assert_agrees(folder, ["".join(rng.choices(pieces, k=6)) for _ in range(30)])


def test_every_setting_of_transformers_is_read_or_harmless(vocabularies, tmp_path, monkeypatch):
    asked, get = set(), TokenizerSettings.get
    monkeypatch.setattr(TokenizerSettings, "get", lambda s, k, *a: asked.add(k) or get(s, k, *a))
    (bert := tmp_path / "bert").mkdir()
    edit_json(bert / "config.json", model_type="bert")
    (bert / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    read(bert)
    tidies = {"clean_up_tokenization_spaces": True}
    read(folder := arrange(vocabularies, tmp_path, "pieces", "llama", **tidies))
    (folder / "tokenizer.model").rename(folder / "source.spm")
    edit_json(folder / "vocab.json", **{"</s>": 0})
    with pytest.raises(jaxinfer.Error, match="for both of its languages"):
        read(folder)

    names = [*_CLASSES, "MarianTokenizer", "TokenizersBackend", "PreTrainedTokenizerBase"]
    theirs = set()
    for constructor in (getattr(transformers, name).__init__ for name in names):
        theirs |= inspect.signature(constructor).parameters.keys()
        theirs |= {
            *re.findall(r'kwargs\.(?:pop|get)\(\s*"([a-z]\w+)"', inspect.getsource(constructor))
        }
    named = {key for key in theirs if key.endswith("_token") and not key.startswith("add_")}
    assert (
        theirs - named - asked - {*f"args {HARMLESS} {NO_SETTINGS} {READ_WHOLE}".split()} == set()
    )


@pytest.mark.parametrize(
    "key",
    [
        "split_special_tokens",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    ],
)
def test_a_setting_that_cannot_act_is_refused_by_name(vocabularies, tmp_path, key):
    settings = {key: True, "clean_up_tokenization_spaces": True}
    with pytest.raises(jaxinfer.Error, match=f"sets {key}, which"):
        read(arrange(vocabularies, tmp_path, "bytes.json", "gpt2", **settings))


@pytest.mark.parametrize(("model_type", "tokens"), [("mistral", 2), ("llama", 1)])
def test_only_a_mistral_takes_its_mended_splitting(tmp_path, model_type, tokens):
    pieces = ["a", "B", "aB", *map(str, range(100_000))]  # transformers mends no smaller one
    inner = merging_bpe(numbered(pieces), ["a B"], find_splitting("llama-bpe"))
    inner.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", model_type=model_type, transformers_version="4.57.3")
    settings = {"fix_mistral_regex": True, "tokenizer_class": "PreTrainedTokenizerFast"}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    ids = Tokenizer(read(tmp_path).tokenizer_json).encode("aB")
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path).encode("aB")
    assert len(ids) == tokens


def test_two_bare_files_are_a_tokenizer(vocabularies, tmp_path):
    (arrange(vocabularies, tmp_path, "bytes", "gpt2") / "tokenizer_config.json").unlink()
    assert_agrees(tmp_path, ["the model<|endoftext|> Hello é"])
    with watching() as watch:
        read(tmp_path)
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    assert watch.changed() == tmp_path / "merges.txt"
    edit_json(tmp_path / "config.json", model_type="llama")
    with pytest.raises(jaxinfer.Error, match="set tokenizer_class"):
        read(tmp_path)


def test_a_listed_token_may_rename_a_piece(vocabularies, tmp_path):
    listed = {3: {"content": "<|im_start|>", "special": True}}
    arrange(
        vocabularies, tmp_path, "pieces", "llama", added_tokens_decoder=listed, add_bos_token=True
    )
    assert_agrees(tmp_path, ["the<|im_start|>model"])


def test_a_unigram_model_cleans_up_spaces(tmp_path):
    trained = tokenizers.SentencePieceUnigramTokenizer()
    trained.train_from_iterator(CORPUS, 40, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", model_type="llama")
    edit_json(tmp_path / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    assert_agrees(tmp_path, ["I 'm the model , the ' model ."])


def test_a_token_without_a_row_in_the_model_stays_text(vocabularies, tmp_path):
    arrange(vocabularies, tmp_path, "pieces", "llama", pad_token="[PAD]", sep_token="[SEP]")
    edit_json(tmp_path / "config.json", vocab_size=321)
    ours = Tokenizer(read(tmp_path).tokenizer_json)
    assert ours.encode("[SEP]") == [320] and max(ours.encode("[PAD]")) < 320


@pytest.mark.parametrize("word", ["Zürichberg", "ü", "ću", "<é>"])
def test_an_added_token_decodes_as_it_is_spelt(word):
    inner = byte_tokenizer()
    inner.add_tokens([word, "Ċ"])  # which is also how the vocabulary spells a line break
    ours, text = Tokenizer(inner.to_str()), f"在 {word}</s>\n{word}🦙"
    ids = ours.encode(text)
    assert ours.decode(ids) == text
    streamed = "".join(map(Detokenizer(ours).add, ids))
    assert streamed == ours.decode(ids, skip_special_tokens=True) == text.replace("</s>", "")


@pytest.mark.parametrize("as_files", [False, True])
def test_tools_get_the_template_for_tools(vocabularies, data, tmp_path, as_files):
    for_tools = (
        data / "templates/more/NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use.jinja"
    ).read_text()
    plain = "\n{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}  \n"
    both = [{"name": "default", "template": plain}, {"name": "tool_use", "template": for_tools}]
    arrange(vocabularies, tmp_path, "bytes.json", "gpt2", chat_template=None if as_files else both)
    if as_files:
        (tmp_path / "chat_template.jinja").write_text(plain)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(for_tools)
    theirs, assets = transformers.AutoTokenizer.from_pretrained(tmp_path), read(tmp_path)
    ours = ChatTemplate(assets.chat_template, assets.special_tokens)
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}}
    tool = {"name": "count", "description": "Counts", "parameters": parameters}
    messages = [{"role": "user", "content": "Hi"}]
    for tools in (None, [{"type": "function", "function": tool}]):
        options = {"tools": tools, "add_generation_prompt": True}
        assert ours.render(messages, **options) == theirs.apply_chat_template(
            messages, tokenize=False, **options
        )
    assert (
        "<tool_call>"
        in ChatFormat(ours, Tokenizer(assets.tokenizer_json), None)._capabilities.sample_call
    )
