"""What the scheduler asks of one step, and the fixed shapes that a step is padded to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from numpy import ndarray

from jaxinfer.multimodal.inputs import Frame

SCORED_TOKENS = 64  # a step computes logits for one token a row, and at most this many more
STEP_DRAFTS = SCORED_TOKENS  # the most that one step verifies
RECENT_TOKENS = 7  # that an n-gram may reach back
GONE = -1  # in a block table, a page that has fallen out of the window
_MEMORY_BOUND = 128  # tokens


class PlaceholderRange(NamedTuple):
    """Some of a frame's tokens, in a chunk."""

    frame: Frame
    parts: ndarray  # which of them
    at: ndarray  # where in the chunk


class Source(NamedTuple):
    """What an encoder-decoder's sequence attends to. Its pages are a chunk's last table."""

    length: int
    values: ndarray | None = None  # for the encoder, unless its work is in those pages already
    keeps_attention: bool = False  # whether results may keep their attention to it


@dataclass(slots=True)  # not frozen, which takes several times as long to make
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]  # some may be `sampled_token(n)`
    position: int  # of the first token
    blocks: Sequence[Sequence[int]]  # the sequence's block table for each cache group
    num_logits: int = 0  # how many of its last tokens need logits
    adapter: int = -1  # its slot
    drafts: int = 0  # how many of its last tokens are guesses. It then leaves recurrent states be
    following: int = 0  # the token after it, if that is part of the prompt
    before: Sequence[int] = ()  # the last `RECENT_TOKENS` tokens before it
    is_long: bool = False  # whether its sequence is past the model's short context
    keeps_hidden_states: bool = False  # of the tokens that need logits
    trailing: int = 0  # tokens after those, which they attend to. The next chunk has them again
    adp_group: int = 0  # with `adp`, the group of ranks that has its cache. A step's are in order
    placeholders: tuple[PlaceholderRange, ...] = ()
    positions: ndarray | None = None  # [axes, tokens] for RoPE, in a prompt with frames
    shift: int = 0  # of those otherwise, as a frame takes fewer positions than tokens
    source: Source | None = None

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def encoded(self) -> int:
        """How many tokens of a source come before it in its step."""
        return self.source.length if self.source and self.source.values is not None else 0

    @property
    def drafted(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - self.drafts :]

    @property
    def logits_positions(self) -> range:
        return range((end := self.end - self.trailing) - self.num_logits, end)


class Copy(NamedTuple):
    """Of a block, before a step. Numbers past the pool's last block are places on the host."""

    source: int
    target: int
    adp_group: int = 0


def sampled_token(index: int) -> int:
    """Stands for a token on the device, which the previous step or a drafter has drawn."""
    return -1 - index


class Bucket(NamedTuple):
    tokens: int
    rows: int  # sequences
    num_logits: int  # tokens whose logits are computed
    verifies: bool = False  # whether its chunks may have drafts
    keeps_hidden_states: bool = False

    def __str__(self) -> str:
        if self.keeps_hidden_states:
            return "hidden states"
        if self.tokens == self.num_logits:
            return f"{'verify' if self.verifies else 'decode'} x{self.rows}"
        return (
            "score"
            if self.num_logits > self.rows and not self.verifies
            else f"prefill {self.tokens}"
        )

    @property
    def scores(self) -> bool:
        return self.num_logits >= self.rows + SCORED_TOKENS

    def holds(self, chunks: Sequence[Chunk]) -> bool:
        return (
            len(chunks) <= self.rows
            and sum(len(chunk.tokens) for chunk in chunks) <= self.tokens
            and sum(chunk.num_logits for chunk in chunks) <= self.num_logits
            and (self.verifies or not any(chunk.drafts for chunk in chunks))
            and (self.scores or not any(c.source and c.source.keeps_attention for c in chunks))
        )


def fourfold(most: int) -> list[int]:
    return sorted({min(4**power, most) for power in range(7)})


def _padded_sizes(most: int, memory_bound: float) -> list[int]:
    """They double as long as the larger is within the bound, and then grow by quarters."""
    doublings = (32 << power for power in range(most.bit_length()))
    parts = ((size, range(4, 5 if 2 * size <= memory_bound else 8)) for size in doublings)
    return sorted({min(size * n // 4, most) for size, quarters in parts for n in quarters})


@dataclass(frozen=True)
class Buckets:
    """The CPU kernels skip padding, so sizes that grow fourfold cost little and compile quickly.

    A GPU computes most of it. So beyond 128 tokens, where arithmetic begins to take longer than
    reading the weights, each size is at most a quarter more than the one before. A mixture of
    experts reads more weights than a token uses, and so gets there later.
    """

    max_tokens: int
    max_rows: int
    draft_tokens: int = 0  # the most of one row
    computes_padding: bool = False
    sparsity: float = 1.0  # all weights that a large step reads, over those that one token does

    @property
    def max_logits(self) -> int:
        return self.max_rows + SCORED_TOKENS

    def drafts(self, rows: int) -> int:
        """The most of a step."""
        return min(rows * self.draft_tokens, STEP_DRAFTS)

    def decoding(self) -> list[Bucket]:
        return [Bucket(n, n, n) for n in fourfold(self.max_rows)]

    def verifying(self) -> list[Bucket]:
        rows = (b.rows for b in self.decoding() if self.draft_tokens and b.rows <= STEP_DRAFTS)
        return [Bucket(n + self.drafts(n), n, n + self.drafts(n), verifies=True) for n in rows]

    def generating(self) -> list[Bucket]:
        """A step takes the first that holds it."""
        rows, drafts = self.max_rows, self.drafts(self.max_rows)
        if not self.computes_padding:
            tokens = sorted({self.max_tokens // 4**power for power in range(3)})
            mixed = [
                Bucket(n, rows, rows + drafts, drafts > 0) for n in tokens if n > rows + drafts
            ]
            return self.decoding() + self.verifying() + mixed
        padded = _padded_sizes(self.max_tokens, _MEMORY_BOUND * self.sparsity)
        sizes = (n for n in padded if n > min(16, rows + drafts))
        mixed = [Bucket(n, min(n, rows), min(n, rows + drafts), drafts > 0) for n in sizes]
        small = [b for b in self.decoding() + self.verifying() if b.tokens <= _MEMORY_BOUND]
        return sorted(dict.fromkeys(small + mixed), key=lambda bucket: bucket.tokens)

    @property
    def _scoring(self) -> Bucket:
        return Bucket(self.max_tokens, self.max_rows, self.max_logits, self.draft_tokens > 0)

    def every(self) -> list[Bucket]:
        return list(dict.fromkeys([*self.generating(), self._scoring]))

    def choose(self, chunks: Sequence[Chunk]) -> Bucket:
        """Only Python asks for hidden states, so their bucket is not among `every` one."""
        if any(chunk.keeps_hidden_states for chunk in chunks):
            return self._scoring._replace(keeps_hidden_states=True)
        return next(bucket for bucket in _every(self) if bucket.holds(chunks))


_every = cache(Buckets.every)
