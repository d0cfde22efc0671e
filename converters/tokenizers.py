"""Building a tokenizer from a bare vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from jaxinfer.converters.splitting import Splitting
from jaxinfer.errors import ModelError

Vocabulary = Mapping[str, int]

BERT_FRAMES = "cls $A sep", "cls $A sep $B:1 sep:1"
ROBERTA_FRAMES = "cls $A sep", "cls $A sep sep $B sep"


def numbered(tokens: Sequence[str]) -> Vocabulary:
    return {token: i for i, token in enumerate(tokens)}


def merging_bpe(
    vocabulary: Vocabulary, merges: Sequence[str], splitting: Splitting, unknown: str | None = None
) -> Tokenizer:
    """From its merges in order, each as two tokens and a space between them."""
    pairs = [(merge[:cut], merge[cut + 1 :]) for merge in merges for cut in [merge.find(" ", 1)]]
    options: dict[str, Any] = {"ignore_merges": splitting.whole_words}
    if splitting.spelling != "bytes":
        options |= {"byte_fallback": True, "unk_token": unknown}
    tokenizer = _bpe(vocabulary, pairs, **options)
    cleaning, cuts = list(splitting.cleaning), list[Any](map(isolating, splitting.patterns))
    if splitting.spelling == "bytes":
        cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        tokenizer.decoder = decoders.ByteLevel()
    elif splitting.spelling == "metaspace":
        cleaning.append(normalizers.Replace(" ", "▁"))
        cuts += [pre_tokenizers.Metaspace()] * splitting.opens_words
        tokenizer.decoder = _metaspace_decoder(strips=splitting.opens_words)
    else:
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    normalize_first(tokenizer, cleaning)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    return tokenizer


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
    tokenizer = _bpe(
        numbered(tokens), pairs, unk_token=unk_token, byte_fallback=True, fuse_unk=True
    )
    prefix = [normalizers.Prepend("▁")] if add_space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = _metaspace_decoder(strips=add_space_prefix)
    return tokenizer


def wordpiece(vocabulary: Vocabulary, unknown: str, **options: Any) -> Tokenizer:
    """BERT's. `options` are for its normalizer."""
    if unknown not in vocabulary:
        raise ModelError(f"the vocabulary is not valid: it lacks {unknown}")
    tokenizer = Tokenizer(models.WordPiece(dict(vocabulary), unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(**options)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
    )
    return tokenizer


def cleaning(charsmap: bytes, trims_spaces: bool) -> list[Any]:
    """SentencePiece's normalizers."""
    steps: list[Any] = [normalizers.Precompiled(charsmap)] if charsmap else []
    return steps + [normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), "")] * trims_spaces


def unigram(
    pieces: list[tuple[str, float]], unknown: int | None, steps: list[Any], scheme: str = "always"
) -> Tokenizer:
    tokenizer = Tokenizer(models.Unigram(pieces, unknown, False))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def frame_texts(tokenizer: Tokenizer, single: str, pair: str, ids: Mapping[str, int]) -> None:
    """Sets the tokens around a text, and around a pair. `ids` has those that the templates name."""
    special = [
        {"id": n, "ids": [id], "tokens": [tokenizer.id_to_token(id)]} for n, id in ids.items()
    ]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)


def set_space_prefix(tokenizer: Tokenizer, scheme: str) -> None:
    """Has ▁ put before every run of text between added tokens, only the first, or never."""
    kept = [step for step in steps_of(tokenizer.normalizer) if '"▁"' not in repr(step)]
    cuts = [
        s for s in steps_of(tokenizer.pre_tokenizer) if not isinstance(s, pre_tokenizers.Metaspace)
    ]
    prefixing = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.normalizer = normalizers.Sequence(kept)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([prefixing, *cuts])
    tokenizer.decoder = _metaspace_decoder(strips=scheme != "never")


def add_whole_tokens(tokenizer: Tokenizer, tokens: Mapping[str, bool]) -> None:
    """Has tokens matched as they are spelt, before any splitting. True marks a control token."""
    tokenizer.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in tokens.items()])


def normalize_first(tokenizer: Tokenizer, steps: Sequence[Any]) -> None:
    if steps:
        tokenizer.normalizer = normalizers.Sequence([*steps, *steps_of(tokenizer.normalizer)])


def isolating(pattern: str) -> pre_tokenizers.Split:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def steps_of(stage: Any) -> list[Any]:
    """Of a normalizer or a pre-tokenizer, which may be a sequence of them or none."""
    if isinstance(stage, normalizers.Sequence | pre_tokenizers.Sequence):
        parts: Any = stage  # the library's stubs do not say that it can be iterated
        return [step for part in parts for step in steps_of(part)]
    return [] if stage is None else [stage]


def _metaspace_decoder(*, strips: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strips)


def parsed(tokenizer_json: str) -> Tokenizer:
    """One that a converter has made, to look tokens up in."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _bpe(vocabulary: Vocabulary, pairs: Any, **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(dict(vocabulary), pairs, **options))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"the vocabulary is not valid: {error}") from None
