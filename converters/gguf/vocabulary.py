"""A GGUF's vocabulary as a tokenizer.json, with its template and generation defaults."""

import msgspec
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer

from jaxinfer.checkpoint import GenerationDefaults
from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.text_files import TextAssets
from jaxinfer.converters.tokenizers import add_whole_tokens, byte_level, sentencepiece_bpe
from jaxinfer.errors import ModelError

# Many files name only one end token, so llama.cpp also knows these by their spelling.
_END_TOKENS = {
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
}
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def read_vocabulary(header: Header) -> TextAssets:
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        return TextAssets(_generation(header, []))
    tokens = header.get("tokenizer.ggml.tokens", list[str])
    types = header.get("tokenizer.ggml.token_type", list[int], [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise ModelError(f"{header.path} has {len(tokens)} tokens but {len(types)} token types")

    def token_id(name: str) -> int | None:
        token = header.get(f"tokenizer.ggml.{name}_token_id", int, -1)
        return token if 0 <= token < len(tokens) else None

    tokenizer, adds_bos = _tokenizer(header, kind, tokens, token_id("unknown"))
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    added = {i: t != TokenType.USER_DEFINED for i, t in enumerate(types) if t in whole}
    add_whole_tokens(tokenizer, {tokens[i]: is_control for i, is_control in added.items()})
    if kind == "llama" and header.get("general.architecture", str, "") == "phi3":
        _swallow_following_space(tokenizer)

    ends = [token_id(name) for name in ("eos", "eot", "eom")]
    ends += [token for token in added if tokens[token] in _END_TOKENS]
    named = {f"{ours}_token": token_id(theirs) for ours, theirs in _SPECIAL_KEYS.items()}
    return TextAssets(
        _generation(header, [token for token in dict.fromkeys(ends) if token is not None]),
        tokenizer.to_str(),
        header.get("tokenizer.chat_template", str, None),
        token_id("bos") if header.get("tokenizer.ggml.add_bos_token", bool, adds_bos) else None,
        {name: tokens[token] for name, token in named.items() if token is not None},
        token_id("eos") if header.get("tokenizer.ggml.add_eos_token", bool, False) else None,
    )


def _tokenizer(
    header: Header, kind: str, tokens: list[str], unknown: int | None
) -> tuple[Tokenizer, bool]:
    """Also says whether prompts begin with BOS where the file does not."""
    if kind == "llama":
        scores = header.get("tokenizer.ggml.scores", list[float], [0.0] * len(tokens))
        prefix = header.get("tokenizer.ggml.add_space_prefix", bool, True)
        return sentencepiece_bpe(tokens, scores, unknown, add_space_prefix=prefix), True
    if kind != "gpt2":
        raise ModelError(f"{header.path} has a {kind!r} tokenizer, which is not supported")
    name = header.get("tokenizer.ggml.pre", str)
    return byte_level(name, tokens, header.get("tokenizer.ggml.merges", list[str], []))


def _swallow_following_space(tokenizer: Tokenizer) -> None:
    """Phi-3's added tokens do, which a GGUF has no way to say."""
    tokenizer.add_tokens(
        [
            AddedToken(token.content, special=token.special, normalized=False, rstrip=True)
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.content not in ("<unk>", "<s>", "<|endoftext|>")
        ]
    )


def _generation(header: Header, ends: list[int]) -> GenerationDefaults:
    keys = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    keys |= {key: key for key in ("top_k", "top_p", "min_p")}
    values = {ours: header.metadata.get(f"general.sampling.{k}") for ours, k in keys.items()}
    try:
        return msgspec.convert(values | {"eos_token_ids": ends}, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"{header.path} has sampling settings that are not valid: {error}"
        ) from None
