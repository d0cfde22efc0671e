"""`truncate_prompt_tokens`: what is kept of a prompt that is too long."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxinfer.text.tokenizer import Tokenizer, certainly_exceeds

Side = Literal["left", "right"]

_MARGIN = 64  # tokens, within which a text that has been cut may be divided otherwise


class Truncation(NamedTuple):
    tokens: int  # that are kept
    side: Side  # that is cut off

    def of_text(self, text: str, tokenizer: Tokenizer) -> str:
        """A part that has those tokens and more, so that a huge text is not encoded whole."""
        size = len(text)
        while certainly_exceeds(tokenizer, size // 2, self.tokens + _MARGIN):
            size //= 2
        return text[:size] if self.side == "right" else text[len(text) - size :]

    def of_ids(self, ids: Sequence[int], bos: int | None, closing: int | None) -> list[int]:
        """As in transformers, the special tokens around a text stay, if there is room for more."""
        if len(ids) <= self.tokens:
            return [*ids]
        head = [bos] if bos is not None and ids[0] == bos else []
        tail = [closing] if closing is not None and ids[-1] == closing else []
        if self.tokens <= len(head) + len(tail):
            head = tail = []
        inner, room = ids[len(head) : len(ids) - len(tail)], self.tokens - len(head) - len(tail)
        return [*head, *(inner[:room] if self.side == "right" else inner[-room:]), *tail]
