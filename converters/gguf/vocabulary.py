"""A GGUF's vocabulary as a tokenizer.json, with its template and generation defaults."""

from typing import Any, Literal

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, normalizers

from jaxinfer.converters.chat_templates import one_template
from jaxinfer.converters.gguf.ends import end_tokens
from jaxinfer.converters.gguf.generation import read_generation
from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.splitting import find_splitting
from jaxinfer.converters.text_files import TextAssets
from jaxinfer.converters.tokenizers import (
    add_whole_tokens,
    cleaning,
    merging_bpe,
    normalize_first,
    numbered,
    sentencepiece_bpe,
    set_space_prefix,
    unigram,
    wordpiece,
)
from jaxinfer.errors import ModelError

_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPECIAL_KEYS |= {"sep": "seperator", "mask": "mask"}  # as the format spells it
_USUAL_IDS = {  # by the kind of tokenizer, where the file names none
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"unknown": 2, "eos": 1},
}
_NORMALIZERS: dict[str, list[Any]] = {
    "nfc": [normalizers.NFC()],
    "strip_accents": [normalizers.NFD(), normalizers.StripAccents()],
    "lowercase": [normalizers.Lowercase()],
}


def read_vocabulary(header: Header) -> TextAssets:
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        return TextAssets(read_generation(header, []))
    tokens = header.get("tokenizer.ggml.tokens", list[str])
    types = header.get("tokenizer.ggml.token_type", list[int], [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise ModelError(f"{header.path} has {len(tokens)} tokens but {len(types)} token types")

    def token_id(name: str) -> int | None:
        usual = _USUAL_IDS.get(kind, {}).get(name, -1)
        token = header.get(f"tokenizer.ggml.{name}_token_id", int, usual)
        return token if 0 <= token < len(tokens) else None

    if kind == "bert":
        tokens = list(map(_as_wordpiece, tokens, types))
    tokenizer, adds_bos = _tokenizer(header, kind, tokens, token_id("unknown"))
    if kind != "bert":
        _prepare_text(header, tokenizer)
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    added = {tokens[i]: i for i, t in enumerate(types) if t in whole}
    add_whole_tokens(tokenizer, {t: types[i] != TokenType.USER_DEFINED for t, i in added.items()})
    if kind == "llama" and header.get("general.architecture", str, "") == "phi3":
        _swallow_following_space(tokenizer)

    pre_tokenizer = header.get("tokenizer.ggml.pre", str, "")
    ends = end_tokens(added, token_id, pre_tokenizer)
    adds_bos = header.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    adds_bos |= "gemma4" in (kind, pre_tokenizer)  # whose first files wrongly say that it does not
    named = {f"{ours}_token": token_id(theirs) for ours, theirs in _SPECIAL_KEYS.items()}
    templates = (header.get(f"tokenizer.chat_template{n}", str, None) for n in ("", ".tool_use"))
    return TextAssets(
        read_generation(header, ends),
        tokenizer.to_str(),
        one_template(*templates),
        token_id("bos") if adds_bos else None,
        {name: tokens[token] for name, token in named.items() if token is not None},
        token_id("eos") if header.get("tokenizer.ggml.add_eos_token", bool, kind == "t5") else None,
    )


def _tokenizer(
    header: Header, kind: str, tokens: list[str], unknown: int | None
) -> tuple[Tokenizer, bool]:
    """Also says whether prompts begin with BOS where the file does not."""
    if kind == "llama":
        scores = header.get("tokenizer.ggml.scores", list[float], [0.0] * len(tokens))
        prefix = header.get("tokenizer.ggml.add_space_prefix", bool, True)
        return sentencepiece_bpe(tokens, scores, unknown, add_space_prefix=prefix), True
    if kind == "bert":
        lowers = header.get("tokenizer.ggml.normalizer.lowercase", bool, True)
        strips = header.get("tokenizer.ggml.normalizer.strip_accents", bool, lowers)
        stand_in = "[UNK]" if unknown is None else tokens[unknown]
        return wordpiece(numbered(tokens), stand_in, lowercase=lowers, strip_accents=strips), True
    if kind == "t5":
        return _unigram(header, tokens, unknown), False
    if kind not in ("gpt2", "gemma4"):
        raise ModelError(f"{header.path} has a {kind!r} tokenizer, which is not supported")
    splitting = find_splitting(header.get("tokenizer.ggml.pre", str) if kind == "gpt2" else kind)
    merges = header.get("tokenizer.ggml.merges", list[str], [])
    spelt = None if unknown is None else tokens[unknown]
    return merging_bpe(numbered(tokens), merges, splitting, spelt), splitting.adds_bos


def _as_wordpiece(token: str, kind: int) -> str:
    """A GGUF marks the start of a word, and WordPiece its continuation."""
    if kind == TokenType.CONTROL or (token[:1] == "[" and token[-1] == "]" and token[2:]):
        return token
    return token[1:] if token.startswith("▁") else f"##{token}"


def _unigram(header: Header, tokens: list[str], unknown: int | None) -> Tokenizer:
    scores = header.get("tokenizer.ggml.scores", list[float])
    charsmap = bytes(
        n % 256 for n in header.get("tokenizer.ggml.precompiled_charsmap", list[int], [])
    )
    trims = header.get("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    prefix = header.get("tokenizer.ggml.add_space_prefix", bool, False)
    try:
        pieces = list(zip(tokens, scores, strict=True))
        return unigram(pieces, unknown, cleaning(charsmap, trims), "always" if prefix else "never")
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"{header.path}: the vocabulary is not valid: {error}") from None


def _prepare_text(header: Header, tokenizer: Tokenizer) -> None:
    """With the steps that the file has kept of the model's own tokenizer."""
    schemes = Literal["always", "first", "never"]
    scheme = header.get("tokenizer.ggml.metaspace.prepend_scheme", schemes, "always")
    if scheme != "always" and "▁" in repr(tokenizer.decoder):
        set_space_prefix(tokenizer, scheme)
    asked = [n for n in _NORMALIZERS if header.get(f"tokenizer.ggml.normalizer.{n}", bool, False)]
    normalize_first(tokenizer, [step for name in asked for step in _NORMALIZERS[name]])


def _swallow_following_space(tokenizer: Tokenizer) -> None:
    """Phi-3's added tokens do, which a GGUF has no way to say."""
    tokenizer.add_tokens(
        [
            AddedToken(token.content, special=token.special, normalized=False, rstrip=True)
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.content not in ("<unk>", "<s>", "<|endoftext|>")
        ]
    )
