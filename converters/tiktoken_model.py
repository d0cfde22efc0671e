"""Kimi's `tiktoken.model`: a token's bytes in base64 and its rank, on each line."""

import base64
from pathlib import Path

from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from jaxinfer.converters.files import read_text
from jaxinfer.converters.splitting import find_splitting
from jaxinfer.converters.tokenizer_settings import TokenizerSettings
from jaxinfer.converters.tokenizers import merging_bpe
from jaxinfer.errors import ModelError

_SPARE_TOKENS = 256  # follow the ranks, and the settings name some of them


def read_tiktoken(path: Path, settings: TokenizerSettings) -> Tokenizer:
    """Any two tokens that spell a third may merge, in the order of that one's rank."""
    if settings.get("tokenizer_class", str) != "TikTokenTokenizer":
        raise ModelError(f"{path} does not say how text is split: add its tokenizer.json")
    letters = bytes_to_unicode()
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line)
        ranks = {base64.b64decode(x).decode("latin-1").translate(letters): int(n) for x, n in lines}
    except ValueError as error:
        raise ModelError(f"{path} is not valid: {error}") from None
    halves = (
        (x[:n], x[n:]) for x in sorted(ranks, key=ranks.__getitem__) for n in range(1, len(x))
    )
    merges = [f"{left} {right}" for left, right in halves if left in ranks and right in ranks]
    listed, spare = settings.listed_tokens(), range(len(ranks), len(ranks) + _SPARE_TOKENS)
    ranks |= {listed[n].content if n in listed else f"<|reserved_token_{n}|>": n for n in spare}
    tokenizer = merging_bpe(ranks, merges, find_splitting("kimi-k2"))
    tokenizer.model.ignore_merges = True
    return tokenizer
