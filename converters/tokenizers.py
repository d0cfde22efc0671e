"""Building a tokenizer from a bare vocabulary."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxinfer.errors import ModelError


class _Splitting(NamedTuple):
    """How a family of byte-level vocabularies cuts text before merging."""

    names: str  # its values of `tokenizer.ggml.pre`
    patterns: Sequence[str]
    whole_words: bool = False  # a piece that is itself a token skips the merges
    adds_bos: bool = False


def _words(letters: str, digits: str, symbols: str = r"[^\s\p{L}\p{N}]") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|{digits}"
        rf"| ?{symbols}+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(suffix: str, digits: str) -> str:
    """Words that also end where lower case turns to upper."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+{suffix}|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*{suffix}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(r"\p{L}", r"\p{N}{1,3}")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS = [
    _Splitting("gpt-2 phi-2 mpt olmo jais trillion exaone4 gigachat mellum", [_GPT2]),
    _Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b", [r"\p{N}", _GPT2]),
    _Splitting(
        "qwen2 deepseek-r1-qwen megrez stablelm2 hunyuan solar-open", [_words(r"\p{L}", r"\p{N}")]
    ),
    _Splitting("qwen35", [_words(r"[\p{L}\p{M}]", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]")]),
    _Splitting("dbrx smaug-bpe chatglm-bpe", [_LLAMA3]),
    _Splitting("glm4", [_LLAMA3], whole_words=True),
    _Splitting(
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2",
        [_LLAMA3],
        whole_words=True,
        adds_bos=True,
    ),
    _Splitting("tekken", [_cased_words("", r"\p{N}")], whole_words=True, adds_bos=True),
    _Splitting(
        "gpt-4o llama4 minimax-m2", [_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")]
    ),
    _Splitting(
        "deepseek-coder",
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"],
    ),
    _Splitting(
        "deepseek-v3 hunyuan-dense", [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3]
    ),
    _Splitting("falcon", [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    _Splitting("default", [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    _Splitting("bloom poro-chat gpt3-finnish", [_BLOOM]),
    _Splitting("viking", [_BLOOM, r"\p{N}"]),
]
_BY_NAME = {name: splitting for splitting in _SPLITTINGS for name in splitting.names.split()}


def byte_level(name: str, tokens: Sequence[str], merges: Sequence[str]) -> tuple[Tokenizer, bool]:
    """A GPT-2 style tokenizer, and whether its family begins prompts with BOS."""
    if name not in _BY_NAME:
        raise ModelError(
            f"the pre-tokenizer {name!r} is not supported; these are: {', '.join(sorted(_BY_NAME))}"
        )
    splitting = _BY_NAME[name]
    pairs = [tuple(merge.split(" ", 1)) for merge in merges]
    tokenizer = _bpe(tokens, pairs, ignore_merges=splitting.whole_words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def add_whole_tokens(tokenizer: Tokenizer, tokens: Mapping[str, bool]) -> None:
    """Has tokens matched as they are spelt, before any splitting. True marks a control token."""
    tokenizer.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in tokens.items()])
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        # That decoder would take a whole token such as "ü" for the byte that "ü" stands for.
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        respellings = [
            decoders.Replace(Regex(rf"\A{re.escape(t)}\z"), to_bytes.pre_tokenize_str(t)[0][0])
            for t in tokens
            if not t.isascii() and set(t) <= alphabet
        ]
        if respellings:
            tokenizer.decoder = decoders.Sequence([*respellings, decoders.ByteLevel()])


def sentencepiece_bpe(
    tokens: Sequence[str], scores: Sequence[float], unknown: int | None, *, add_space_prefix: bool
) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best-scoring token: that ranks merges."""
    known = set(tokens)
    ranked = sorted(zip(tokens, scores, strict=False), key=lambda pair: -pair[1])
    pairs = [
        (token[:cut], token[cut:])
        for token, _ in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]
    unk_token = None if unknown is None else tokens[unknown]
    tokenizer = _bpe(tokens, pairs, unk_token=unk_token, byte_fallback=True, fuse_unk=True)
    prefix = [normalizers.Prepend("▁")] if add_space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    strip = [decoders.Strip(" ", left=1)] if add_space_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _bpe(tokens: Sequence[str], pairs: Any, **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, pairs, **options))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"the vocabulary is not valid: {error}") from None
