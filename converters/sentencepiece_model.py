"""A SentencePiece `tokenizer.model`, with what tokenizer_config.json adds to it."""

import re
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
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

from jaxinfer.converters.files import read_json, refuse_lfs_pointer
from jaxinfer.converters.tokenizers import add_whole_tokens, sentencepiece_bpe
from jaxinfer.errors import ModelError

_FLAGS = ("lstrip", "rstrip", "single_word", "special")
_NEVER = -1e3  # a score for pieces that only the target language has


def _open(path: Path) -> tuple[Any, Any]:
    refuse_lfs_pointer(path)
    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise ModelError(f"{path} is truncated or is not a SentencePiece model") from None
    schema: Any = sentencepiece_model_pb2
    return processor, schema.ModelProto.FromString(processor.serialized_model_proto())


def _cleaning(spec: Any) -> list[Any]:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    return steps


def read_sentencepiece(path: Path, settings: dict[str, Any]) -> Tokenizer:
    processor, proto = _open(path)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise ModelError(f"{path} is neither a BPE nor a unigram model")

    tokens, scores = [p.piece for p in proto.pieces], [p.score for p in proto.pieces]
    prefix, unknown = spec.add_dummy_prefix, processor.unk_id()
    tokenizer = sentencepiece_bpe(tokens, scores, unknown, add_space_prefix=prefix)
    if trainer.model_type == trainer.UNIGRAM:
        pieces = list(zip(tokens, scores, strict=True))
        tokenizer.model = models.Unigram(pieces, unknown, trainer.byte_fallback)

    steps = _cleaning(spec)
    if prefix and settings.get("legacy") is False:  # then no space follows a special token
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)

    whole = [p for p in proto.pieces if p.type in (p.UNKNOWN, p.CONTROL, p.USER_DEFINED)]
    add_whole_tokens(tokenizer, {p.piece: p.type != p.USER_DEFINED for p in whole})
    _add_listed_tokens(tokenizer, path.parent, settings)
    bos, eos = processor.bos_id(), processor.eos_id()
    before = [bos] if settings.get("add_bos_token", True) and bos >= 0 else []
    after = [eos] if settings.get("add_eos_token") and eos >= 0 else []
    tokenizer.post_processor = processors.TemplateProcessing(
        [*(tokens[i] for i in before), "$A", *(tokens[i] for i in after)],
        special_tokens=[(tokens[i], i) for i in {*before, *after}],
    )
    return tokenizer


def read_marian(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """The source's pieces cut a text, and vocab.json numbers those of both languages."""
    proto, ids = _open(path)[1], read_json(path.with_name("vocab.json"))
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    tokens = sorted(ids, key=lambda token: ids[token] if isinstance(ids[token], int) else -1)
    is_shared = [ids[token] for token in tokens] == [*range(len(ids))] and "</s>" in ids
    if settings.get("separate_vocabs") or not is_shared or "<unk>" not in ids:
        raise ModelError(f"{path.parent} needs one vocab.json for both of its languages")
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise ModelError(f"{path} is not a unigram model")
    pieces = [(token, scores.get(token, _NEVER * len(token) ** 2)) for token in tokens]
    tokenizer = Tokenizer(models.Unigram(pieces, ids["<unk>"], False))
    tokenizer.normalizer = normalizers.Sequence(_cleaning(proto.normalizer_spec))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    whole = (token for token in tokens if re.fullmatch(r"</s>|<unk>|<pad>|>>.+<<", token))
    add_whole_tokens(tokenizer, dict.fromkeys(whole, True))
    closing = [("</s>", ids["</s>"])]
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=closing)
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    older = read_json(folder / "added_tokens.json", optional=True)
    try:
        listed = {int(number): {"content": text} for text, number in older.items()}
        listed |= {int(n): entry for n, entry in settings.get("added_tokens_decoder", {}).items()}
        for number, entry in sorted(listed.items()):
            flags = {flag: bool(entry.get(flag)) for flag in _FLAGS}
            tokenizer.add_tokens([AddedToken(entry["content"], normalized=False, **flags)])
            if tokenizer.token_to_id(entry["content"]) != number:
                raise ValueError(f"{entry['content']!r} cannot have the id {number}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the added tokens in {folder} are not valid: {error}") from None
