"""A SentencePiece `tokenizer.model`, or Marian's pair of them."""

import re
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models

from jaxinfer.converters.files import read_json, refuse_lfs_pointer
from jaxinfer.converters.tokenizer_settings import TokenizerSettings
from jaxinfer.converters.tokenizers import (
    add_whole_tokens,
    cleaning,
    isolating,
    normalize_first,
    sentencepiece_bpe,
    set_space_prefix,
    unigram,
)
from jaxinfer.errors import ModelError

_SCHEMA: Any = sentencepiece_model_pb2
_Piece = _SCHEMA.ModelProto.SentencePiece
_NEVER = -1e3  # a score for pieces that only the target language has


def _open(path: Path) -> tuple[Any, Any]:
    refuse_lfs_pointer(path)
    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise ModelError(f"{path} is truncated or is not a SentencePiece model") from None
    return processor, _SCHEMA.ModelProto.FromString(processor.serialized_model_proto())


def _cleaning(spec: Any) -> list[Any]:
    return cleaning(spec.precompiled_charsmap, spec.remove_extra_whitespaces)


def read_sentencepiece(
    path: Path, settings: TokenizerSettings, *, adds_own_pieces: bool
) -> tuple[Tokenizer, dict[str, str]]:
    """With its special tokens by name. Its user-defined pieces are never cut or merged: either as
    added tokens, after which a text begins anew, or in the midst of the text."""
    processor, proto = _open(path)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise ModelError(f"{path} is neither a BPE nor a unigram model")

    tokens, scores = [p.piece for p in proto.pieces], [p.score for p in proto.pieces]
    for number, token in settings.listed_tokens().items():  # which may rename a spare piece
        if 0 <= number < len(tokens) and processor.piece_to_id(token.content) == processor.unk_id():
            tokens[number] = token.content
    prefix, unknown = spec.add_dummy_prefix, processor.unk_id()
    tokenizer = sentencepiece_bpe(tokens, scores, unknown, add_space_prefix=prefix)
    if trainer.model_type == trainer.UNIGRAM:
        pieces = list(zip(tokens, scores, strict=True))
        tokenizer.model = models.Unigram(pieces, unknown, trainer.byte_fallback)
    normalize_first(tokenizer, _cleaning(spec))

    types = dict(zip(tokens, (piece.type for piece in proto.pieces), strict=True))
    controls = [t for t in tokens if types[t] in (_Piece.UNKNOWN, _Piece.CONTROL)]
    own = sorted((t for t in tokens if types[t] == _Piece.USER_DEFINED), key=len, reverse=True)
    add_whole_tokens(tokenizer, dict.fromkeys(controls, True))
    if adds_own_pieces or not prefix:
        add_whole_tokens(tokenizer, dict.fromkeys(own, False))
    elif own and isinstance(tokenizer.model, models.BPE):
        tokenizer.pre_tokenizer = isolating("|".join(map(re.escape, own)))
        tokenizer.model.ignore_merges = True
    if prefix and settings.get("legacy", bool) is False:  # then no space follows a special token
        set_space_prefix(tokenizer, "first")
    ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "unk_token": unknown}
    return tokenizer, {name: tokens[number] for name, number in ids.items() if number >= 0}


def read_marian(path: Path, settings: TokenizerSettings) -> Tokenizer:
    """The source's pieces cut a text, and vocab.json numbers those of both languages."""
    proto, ids = _open(path)[1], read_json(path.with_name("vocab.json"))
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    tokens = sorted(ids, key=lambda token: ids[token] if isinstance(ids[token], int) else -1)
    is_shared = [ids[token] for token in tokens] == [*range(len(ids))] and "</s>" in ids
    if settings.get("separate_vocabs", bool) or not is_shared or "<unk>" not in ids:
        raise ModelError(f"{path.parent} needs one vocab.json for both of its languages")
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise ModelError(f"{path} is not a unigram model")
    pieces = [(token, scores.get(token, _NEVER * len(token) ** 2)) for token in tokens]
    tokenizer = unigram(pieces, ids["<unk>"], _cleaning(proto.normalizer_spec))
    whole = (token for token in tokens if re.fullmatch(r"</s>|<unk>|<pad>|>>.+<<", token))
    add_whole_tokens(tokenizer, dict.fromkeys(whole, True))
    return tokenizer
