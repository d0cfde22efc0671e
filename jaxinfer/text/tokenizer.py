"""Encoding text, and decoding tokens whole or as they arrive."""

from collections.abc import Sequence
from functools import cached_property

import tokenizers

from jaxinfer.errors import ModelError, RequestError


class Tokenizer:
    def __init__(self, tokenizer_json: str) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"tokenizer.json is not valid: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or other special token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode at position {error.start}") from None
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        try:
            return self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        except (OverflowError, TypeError):
            raise RequestError("decode takes a list of token ids") from None

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._inner.get_vocab()))


def token_id(tokenizer: Tokenizer, text: str) -> int | None:
    """The token that is spelt so, if there is one."""
    if (number := tokenizer._inner.token_to_id(text)) is not None:
        return number
    return ids[0] if len(ids := tokenizer.encode(text)) == 1 else None


def certainly_exceeds(tokenizer: Tokenizer, text: str, tokens: int) -> bool:
    """Whether `text` is so long that it need not be encoded to know it has more tokens."""
    return len(text) > 16 * tokens and len(text) > tokenizer._longest_token * tokens


class Detokenizer:
    """Turns tokens into text as they arrive, and holds back a character until it is whole."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), shown: Sequence[str] = ()
    ) -> None:
        """Decoders strip a text's first space, so each token is decoded after those before it.

        Special tokens give no text, except those that are spelt as one of `shown`.
        """
        self._spellings = {tokenizer._inner.token_to_id(text): text for text in shown}
        self._tokenizer = tokenizer
        tails = (list(context[-size:]) for size in range(1, 9))  # the shortest of whole characters
        self._window = next((t for t in tails if "\ufffd" not in tokenizer.decode(t)), [])
        self._mark()

    def add(self, token: int) -> str:
        if token in self._spellings:
            return self.flush() + self._spellings[token]
        self._window.append(token)
        return "" if self._decode().endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        if (whole := self._decode()).startswith(self._shown):
            text = whole[len(self._shown) :]
        else:  # a character cut short has spoilt the byte tokens before it too
            text = self._tokenizer.decode(self._window[self._settled :], skip_special_tokens=True)
        if text:
            del self._window[: self._settled]
            self._mark()
        return text

    def _mark(self) -> None:
        self._settled, self._shown = len(self._window), self._decode()

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=True)
