"""A SentencePiece `tokenizer.model`, with what tokenizer_config.json adds to it."""

from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from jaxinfer.converters.files import read_json, refuse_lfs_pointer
from jaxinfer.converters.tokenizers import add_whole_tokens, sentencepiece_bpe
from jaxinfer.errors import ModelError

_FLAGS = ("lstrip", "rstrip", "single_word", "special")


def read_sentencepiece(path: Path, settings: dict[str, Any]) -> Tokenizer:
    refuse_lfs_pointer(path)
    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise ModelError(f"{path} is truncated or is not a SentencePiece model") from None
    schema: Any = sentencepiece_model_pb2
    proto = schema.ModelProto.FromString(processor.serialized_model_proto())
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise ModelError(f"{path} is neither a BPE nor a unigram model")

    tokens, scores = [p.piece for p in proto.pieces], [p.score for p in proto.pieces]
    prefix, unknown = spec.add_dummy_prefix, processor.unk_id()
    tokenizer = sentencepiece_bpe(tokens, scores, unknown, add_space_prefix=prefix)
    if trainer.model_type == trainer.UNIGRAM:
        pieces = list(zip(tokens, scores, strict=True))
        tokenizer.model = models.Unigram(pieces, unknown, trainer.byte_fallback)

    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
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
