"""A tokenizer as llguidance needs it: each token's bytes, and tokens that spell a text exactly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import llguidance

from jaxinfer.errors import RequestError
from jaxinfer.text.tokenizer import Tokenizer, added_tokens, token_bytes

_LEAD = "\x02"  # takes the space that SentencePiece puts before a text, and merges with nothing
_LONGEST_TOKEN = 256  # bytes
_SAMPLE = "the words of a text"


class Vocabulary:
    """Has the interface of `llguidance.TokenizerWrapper`."""

    is_tokenizer_wrapper, bos_token_id = True, None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> None:
        if not ends:
            raise RequestError("a constraint needs a model with an end-of-sequence token")
        self._tokenizer, self.eos_token_id = tokenizer, ends[0]
        added = added_tokens(tokenizer)
        spelt = [token_bytes(tokenizer, id) for id in range(max(size, max(added, default=0) + 1))]
        self.tokens = [spelling or b"<[%d]>" % id for id, spelling in enumerate(spelt)]
        tags = (id for id, t in added.items() if t.special or t.content[0] + t.content[-1] == "<>")
        self._controls = {*tags, *ends, *(id for id, spelling in enumerate(spelt) if not spelling)}
        self.special_token_ids = sorted(self._controls)
        self.with_quotes = [id for id, spelling in enumerate(spelt) if b'"' in spelling]

        ids = [id for id in tokenizer.encode(_SAMPLE) if id not in self._controls]
        if b"".join(spelt[id] for id in ids).strip() != tokenizer.decode(ids).strip().encode():
            raise RequestError("constraints cannot use this tokenizer: its decoder joins words")
        self.compiled = llguidance.LLTokenizer(cast(Any, self), None, list(ends))

    def beginning(self, text: bytes) -> Iterator[int]:
        """The tokens with which it may begin."""
        for length in range(1, min(len(text), _LONGEST_TOKEN) + 1):
            yield from self._spelling.get(text[:length], ())

    @cached_property
    def _spelling(self) -> dict[bytes, list[int]]:
        tokens = defaultdict(list)
        for id, spelling in enumerate(self.tokens):
            tokens[spelling].append(id)
        return tokens

    def __call__(self, text: str) -> list[int]:
        """The tokenizer's own tokens, unless it would change the text or find a control token."""
        ids, rest = self._tokenizer.encode(_LEAD + text), text.encode()
        start = len(ids)
        while rest and start and (id := ids[start - 1]) not in self._controls:
            if not rest.endswith(self.tokens[id]):
                break
            rest, start = rest.removesuffix(self.tokens[id]), start - 1
        return self.compiled.greedy_tokenize(text) if rest else ids[start:]
