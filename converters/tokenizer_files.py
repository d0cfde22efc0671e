"""A folder's tokenizer, as transformers makes it from a vocabulary and tokenizer_config.json.

transformers' classes rebuild the rules in a tokenizer.json, and lose some that way. Here those
rules stay, and the settings act on them. test_tokenizer_settings.py lists the harmless.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from jaxinfer.converters.files import MERGES, needs_merges, read_json, read_text
from jaxinfer.converters.sentencepiece_model import read_marian, read_sentencepiece
from jaxinfer.converters.splitting import find_splitting
from jaxinfer.converters.tiktoken_model import read_tiktoken
from jaxinfer.converters.tokenizer_settings import TokenizerSettings
from jaxinfer.converters.tokenizers import (
    BERT_FRAMES,
    ROBERTA_FRAMES,
    frame_texts,
    isolating,
    merging_bpe,
    numbered,
    set_space_prefix,
    steps_of,
    wordpiece,
)
from jaxinfer.converters.watching import is_there
from jaxinfer.errors import ModelError


@dataclass(frozen=True)
class _Class:
    """What one of transformers' tokenizer classes assumes."""

    model_types: str = ""  # that have it if their files name no class
    tokens: dict[str, str] = field(default_factory=dict)
    splitting: str | None = None  # of a byte-level one
    composes: bool = False  # characters, as NFC does
    trims: bool = False  # the spaces around a text, as SentencePiece does and some files forget
    adds_own_pieces: bool = True  # a tokenizer.model's user-defined pieces become added tokens


_END = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], _END)
_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], _END)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"cls_token": "<s>", "sep_token": "</s>"}
_ROBERTA_TOKENS |= {"pad_token": "<pad>", "mask_token": "<mask>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}

_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}

_BERT = _Class("bert distilbert nomic_bert", _BERT_TOKENS)
_OTHER, _LLAMA = _Class(adds_own_pieces=False), _Class("", _LLAMA_TOKENS)
_ROBERTA = _Class("bart roberta", _ROBERTA_TOKENS, "gpt-2")
_CLASSES = {
    "LlamaTokenizer": _LLAMA,
    "GemmaTokenizer": _Class("gemma3 gemma3_text", _GEMMA_TOKENS),
    "GPT2Tokenizer": _Class("gpt2", _GPT2_TOKENS, "gpt-2"),
    "WhisperTokenizer": _Class("whisper", _GPT2_TOKENS, "gpt-2"),
    "RobertaTokenizer": _ROBERTA,
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "BartTokenizer": _ROBERTA,
    "T5Tokenizer": _Class("t5", trims=True, adds_own_pieces=False),
    "XLMRobertaTokenizer": _Class("xlm-roberta", trims=True, adds_own_pieces=False),
    "Qwen2Tokenizer": _Class(
        "qwen2 qwen3 qwen3_moe qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_next",
        _QWEN_TOKENS,
        "qwen2",
        True,
    ),
    "Qwen3_5Tokenizer": _Class(
        "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text qwen4_exp "
        "qwen4 qwen4_text qwen4_moe qwen4_moe_text",
        _QWEN_TOKENS,
        "qwen35",
        True,
    ),
}
# For these model types, transformers passes over the class that the files name.
_OVERRULED = {"mistral", "phi3", "qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"}
# `fix_mistral_regex` is idle for all others, whose fine-tunes may have saved it all the same.
_MISTRALS = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")

# What `clean_up_tokenization_spaces` replaces in a decoded text.
_TIDIED = {f" {end}": end for end in ".?!,"} | {" ' ": "'"}
_TIDIED |= {f" {end}": end for end in ("n't", "'m", "'s", "'ve", "'re")}


def read_tokenizer(
    settings: TokenizerSettings, config_json: dict[str, Any]
) -> tuple[Tokenizer, dict[str, str]] | None:
    """With its special tokens by name, if the folder has one."""
    kind = _class_of(settings, config_json)
    if (found := _vocabulary(settings, kind)) is None:
        return None
    tokenizer, usual = found
    if kind is _LLAMA and _byte_levels(tokenizer):  # DeepSeek's name that class, wrongly
        kind = _OTHER
    usual |= {
        n: token for n, token in kind.tokens.items() if tokenizer.token_to_id(token) is not None
    }
    _cut_as_set(tokenizer, settings, kind)
    if kind.trims and isinstance(marking := tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        words = pre_tokenizers.WhitespaceSplit()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, marking])
    if settings.get("fix_mistral_regex", bool) and config_json.get("model_type") in _MISTRALS:
        _mend_mistral(tokenizer)
    named = settings.named_tokens(usual)
    sizes = nested if isinstance(nested := config_json.get("text_config"), dict) else config_json
    _add_tokens(tokenizer, settings, named, sizes.get("vocab_size"))
    spellings = {name: token.content for name, token in named.items()}
    if not (settings.folder / "tokenizer.json").exists():
        if kind is not _LLAMA and not kind.splitting:
            _match_in_raw_text(tokenizer)
        _frame(tokenizer, settings, kind, spellings)
    return _tidying(tokenizer, settings), spellings


def _class_of(settings: TokenizerSettings, config_json: dict[str, Any]) -> _Class:
    model_type = str(config_json.get("model_type"))
    name = settings.get("tokenizer_class", str) or config_json.get("tokenizer_class")
    if name and model_type not in _OVERRULED:
        return _CLASSES.get(str(name).removesuffix("Fast"), _OTHER)
    return next((c for c in _CLASSES.values() if model_type in c.model_types.split()), _OTHER)


def _vocabulary(
    settings: TokenizerSettings, kind: _Class
) -> tuple[Tokenizer, dict[str, str]] | None:
    """Before the settings act, and with the special tokens that its own file names."""
    folder = settings.folder
    if is_there(path := folder / "tokenizer.json"):
        text = read_text(path)
        try:
            return Tokenizer.from_str(text), {}
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"{path} is not valid: {error}") from None
    if is_there(path := folder / "source.spm"):
        return read_marian(path, settings), {"eos_token": "</s>"}
    if is_there(path := folder / "tokenizer.model"):
        return read_sentencepiece(path, settings, adds_own_pieces=kind.adds_own_pieces)
    if is_there(path := folder / "tiktoken.model"):
        return read_tiktoken(path, settings), {}
    if needs_merges(folder) and is_there(folder / MERGES):
        return _from_merges(folder, kind), {}
    if kind is _BERT and is_there(path := folder / "vocab.txt"):
        tokens = numbered(read_text(path).removesuffix("\n").split("\n"))
        return wordpiece(tokens, settings.named_tokens(_BERT_TOKENS)["unk_token"].content), {}
    return None


def _from_merges(folder: Path, kind: _Class) -> Tokenizer:
    if kind.splitting is None:
        known = ", ".join(name for name, known in _CLASSES.items() if known.splitting)
        raise ModelError(
            f"{folder} has vocab.json and merges.txt, which do not say how text is split: "
            f"add its tokenizer.json, or set tokenizer_class to one of {known}"
        )
    lines = read_text(folder / MERGES).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    tokenizer = merging_bpe(
        read_json(folder / "vocab.json"), merges, find_splitting(kind.splitting)
    )
    if kind.splitting == "gpt-2":  # whose space prefix must come before the splitting
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _cut_as_set(tokenizer: Tokenizer, settings: TokenizerSettings, kind: _Class) -> None:
    if settings.get("split_special_tokens", bool):
        raise settings.refusal("split_special_tokens")
    prefixes = settings.get("add_prefix_space", bool)
    if kind is _LLAMA:
        if prefixes is None:
            prefixes = tokenizer.encode("a", add_special_tokens=False).tokens[:1] != ["a"]
        scheme = "always" if settings.get("legacy", bool) else "first"
        set_space_prefix(tokenizer, scheme if prefixes else "never")
    elif kind is _BERT and isinstance(cleaning := tokenizer.normalizer, normalizers.BertNormalizer):
        cleaning.lowercase = settings.get("do_lower_case", bool, cleaning.lowercase)
        cleaning.strip_accents = settings.get("strip_accents", bool, cleaning.strip_accents)
        splits = cleaning.handle_chinese_chars
        cleaning.handle_chinese_chars = settings.get("tokenize_chinese_chars", bool, splits)
    elif kind.splitting and prefixes is not None:
        for step in _byte_levels(tokenizer):
            step.add_prefix_space = prefixes


def _mend_mistral(tokenizer: Tokenizer) -> None:
    """Some were published with Llama 3's rule for splitting."""
    cuts = steps_of(tokenizer.pre_tokenizer)
    if cuts and isinstance(cuts[0], pre_tokenizers.Split):
        mended = map(isolating, find_splitting("tekken").patterns)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*mended, *cuts[1:]])


def _byte_levels(tokenizer: Tokenizer) -> list[pre_tokenizers.ByteLevel]:
    return [s for s in steps_of(tokenizer.pre_tokenizer) if isinstance(s, pre_tokenizers.ByteLevel)]


def _add_tokens(
    tokenizer: Tokenizer, settings: TokenizerSettings, named: dict[str, AddedToken], rows: Any
) -> None:
    """Each new one takes the next id. One for which the model has no row stays plain text."""
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    spellings = {token.content for token in named.values()}
    wanted = {}
    for token in settings.listed_tokens().values():
        if repr(token) != repr(present.get(token.content)):
            token.special = token.special or token.content in spellings
            wanted[token.content] = token
    known = {*present, *wanted}
    special = [*named.values(), *settings.extra_tokens()]
    wanted |= {token.content: token for token in special if token.content not in known}
    new = [spelling for spelling in wanted if tokenizer.token_to_id(spelling) is None]
    size = tokenizer.get_vocab_size()
    rowless = set(new[rows - size :] if isinstance(rows, int) and rows >= size else [])
    tokenizer.add_tokens([token for text, token in wanted.items() if text not in rowless])


def _match_in_raw_text(tokenizer: Tokenizer) -> None:
    """SentencePiece's normalizer would put a space before each added token's spelling too."""
    added: list[Any] = [t.__getstate__() for t in tokenizer.get_added_tokens_decoder().values()]
    tokenizer.add_tokens([AddedToken(**fields | {"normalized": False}) for fields in added])


def _frame(
    tokenizer: Tokenizer, settings: TokenizerSettings, kind: _Class, spellings: dict[str, str]
) -> None:
    """Sets the tokens around a text, which only a tokenizer.json has a place for."""
    is_marian = (settings.folder / "source.spm").exists()
    before = "bos_token" * settings.get("add_bos_token", bool, not (kind.splitting or is_marian))
    after = "eos_token" * settings.get("add_eos_token", bool, is_marian)
    if kind in (_ROBERTA, _BERT):
        found = {n: tokenizer.token_to_id(spellings.get(f"{n}_token", "")) for n in ("cls", "sep")}
        if (ends := {name: id for name, id in found.items() if id is not None}) == found:
            return frame_texts(tokenizer, *(BERT_FRAMES if kind is _BERT else ROBERTA_FRAMES), ends)
        before, after = "cls_token", "sep_token"
    ids = {
        name: token
        for name in (before, after)
        if name in spellings and (token := tokenizer.token_to_id(spellings[name])) is not None
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        [name for name in (before, "$A", after) if name in (*ids, "$A")],
        special_tokens=[{"id": n, "ids": [i], "tokens": [spellings[n]]} for n, i in ids.items()],
    )


def _tidying(tokenizer: Tokenizer, settings: TokenizerSettings) -> Tokenizer:
    if not settings.get("clean_up_tokenization_spaces", bool):
        return tokenizer
    insisting = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    if isinstance(tokenizer.model, models.BPE):
        if settings.get(insisting, bool):
            raise settings.refusal(insisting)
        return tokenizer
    description = json.loads(tokenizer.to_str())
    if decoder := description["decoder"]:
        tidying = [
            {"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in _TIDIED.items()
        ]
        steps = [*decoder.get("decoders", [decoder]), {"type": "Fuse"}, *tidying]
        description["decoder"] = {"type": "Sequence", "decoders": steps}
    return Tokenizer.from_str(json.dumps(description))
