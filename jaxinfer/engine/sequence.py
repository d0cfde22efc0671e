"""A run of tokens that the scheduler takes through the model."""

import hashlib
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.engine.encoder_inputs import TEXT, EncoderInputs
from jaxinfer.engine.kv_cache.block_pool import BlockTables
from jaxinfer.engine.shared_prefixes import SharedPrefix


@dataclass(eq=False)
class Sequence:
    owner: Any
    tokens: list[int]  # the prompt, and what has been read back since
    next_logits: int  # the first position whose logits are wanted and have not been asked for
    # It draws tokens until it is this long. With None, it waits to be given each next token.
    final_length: int | None
    scope: bytes = b""  # it shares contexts only with sequences of the same
    snapshots: list[int] = field(default_factory=list)  # sorted lengths that others may want
    adapter: int = -1
    encoder_inputs: EncoderInputs = TEXT
    shared: tuple[SharedPrefix, ...] = ()
    is_blind: bool = False  # whether each draw can be asked for before the last is known
    keeps_hidden_states: bool = False

    blocks: BlockTables = field(default_factory=list)
    num_computed_tokens: int = 0  # in the KV cache, or so after the steps that are launched
    is_long: bool = False  # whether those are the keys of a sequence past the short context
    num_cached_tokens: int | None = None  # how many were there when it first started
    unread: deque[int] = field(default_factory=deque)  # where in its step each new token will be
    is_withheld: bool = False  # whether each next token waits for something outside the engine
    has_searched_disk: bool = False  # since it last started
    digests: list[bytes] = field(default_factory=list)
    drawn_at: int = -1  # where in its step the newest token was, once it has read one
    plain_steps: int = 0  # how many of its latest decoded, with no lookahead

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.unread)

    @property
    def is_ready(self) -> bool:
        return self.next_logits < self.length

    @property
    def is_decoding(self) -> bool:
        return 0 < self.num_computed_tokens == self.length - 1

    @property
    def is_read(self) -> bool:
        return not self.unread

    @property
    def has_drawn(self) -> bool:
        return bool(self.unread) or self.drawn_at >= 0

    def skip_scored(self) -> None:
        """It needs no logits for the shared prefixes whose scores are known."""
        known = (prefix.length for prefix in self.shared if prefix.scores is not None)
        self.next_logits = max([self.next_logits, *known])

    def read(self, token: int) -> None:
        """Takes the oldest token that it drew."""
        self.drawn_at = self.unread.popleft()
        self.tokens.append(token)

    def confirm(self) -> None:
        """The newest token was also the next lookahead, so its step has run it and drawn again."""
        self.num_computed_tokens += 1
        self.next_logits += 1
        self.unread.append(self.drawn_at + 1)

    def content(self, start: int, end: int) -> list[int]:
        """Its tokens, as far as they decide what may be reused."""
        return self.encoder_inputs.marked(self.tokens, start, end)

    def history(self, page: int, page_tokens: int) -> bytes:
        """A digest of its scope and its tokens before that page."""
        digests = self.digests
        while (known := len(digests)) <= page:
            tokens = array("q", self.content(max(0, known - 1) * page_tokens, known * page_tokens))
            root = b"long" if self.is_long else b"root"
            data = b"page" + digests[-1] + tokens.tobytes() if known else root + self.scope
            digests.append(hashlib.sha256(data).digest())
        return digests[page]
