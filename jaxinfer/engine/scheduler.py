"""Which tokens run in the next step.

The oldest sequence goes first, and the youngest gives up its pages when they run out. A step is
planned while the one before it still runs, so a sequence's newest token may be known only to the
device.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.engine.pool import BlockTables, PagePool
from jaxinfer.runtime.work import SCORED_TOKENS, Chunk, sampled_token


@dataclass(eq=False)
class Sequence:
    owner: Any
    tokens: list[int]  # the prompt, and what has been read back since
    picked: int  # the first position whose logits are wanted and have not been asked for
    # It draws tokens until it is this long. With None, it waits to be given each next token.
    final_length: int | None
    blocks: BlockTables = field(default_factory=list)
    cached: int = 0  # tokens whose keys are in the cache, or will be after the steps launched
    unread: deque[int] = field(default_factory=deque)  # where in its step each new token will be

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.unread)

    @property
    def is_ready(self) -> bool:
        return self.picked < self.length

    def read(self, token: int) -> None:
        """Takes the oldest token that it drew."""
        self.unread.popleft()
        self.tokens.append(token)


Planned = list[tuple[Sequence, Chunk]]


@dataclass(frozen=True)
class Limits:
    """Of one step."""

    rows: int
    tokens: int
    tokens_beside_replies: int  # a long step holds up every reply that is streaming
    is_static: bool = False  # nothing joins a batch until all of it has ended


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        sequence.blocks = self.pool.empty_tables()
        self.waiting.append(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """A twin on the same pages, of a sequence that waits for its next token."""
        twin = replace(parent, tokens=list(parent.tokens), blocks=self.pool.share(parent.blocks))
        queue = self.running if parent in self.running else self.waiting
        queue.insert(queue.index(parent) + 1, twin)
        return twin

    def remove(self, sequence: Sequence) -> None:
        """Its pages are free at once: the device runs steps in order, so reuse comes later."""
        self.pool.release(sequence.blocks)
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)

    def schedule(self) -> Planned:
        """Plans a step. Every step but the latest must have been read back."""
        limits = self.limits
        if limits.is_static and not self.running:
            while self._admit():
                pass
        is_replying = any(s.cached + 1 == s.length and s.cached for s in self.running)
        budget = limits.tokens_beside_replies if is_replying else limits.tokens
        planned: Planned = []
        index = picks = 0
        while budget and len(planned) < limits.rows:
            if index == len(self.running) and (limits.is_static or not self._admit()):
                break
            sequence, index = self.running[index], index + 1
            if not sequence.is_ready:
                continue
            most_picks = 1 + SCORED_TOKENS + len(planned) - picks
            end = min(sequence.length, sequence.cached + budget, sequence.picked + most_picks)
            if not self._make_room(sequence, end):
                break
            planned.append((sequence, chunk := self._advance(sequence, end, picks)))
            budget -= len(chunk.tokens)
            picks += chunk.picks
            if sequence.cached < len(sequence.tokens):
                break  # so only the youngest is ever partway through its prompt
        for sequence, _ in planned:
            if sequence.length == sequence.final_length:
                self.remove(sequence)
        return planned

    def unblock(self) -> None:
        """For when nothing runs or can: beams then wait for a twin that has been preempted."""
        twin = next(sequence for sequence in self.waiting if sequence.is_ready)
        while not self.pool.can_write(twin.blocks, 0, twin.length):
            self._preempt()
        self._start(twin)

    def _admit(self) -> bool:
        first = next((sequence for sequence in self.waiting if sequence.is_ready), None)
        if first is None or len(self.running) >= self.limits.rows:
            return False
        if fits := self.pool.can_write(first.blocks, 0, first.length):
            self._start(first)
        return fits

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Preempts the youngest until there is room. False if that was `sequence` itself."""
        while not self.pool.can_write(sequence.blocks, sequence.cached, end):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        youngest = self.running.pop()
        self.pool.release(youngest.blocks)
        youngest.cached = 0  # it keeps its tokens, and recomputes their keys when it resumes
        self.waiting.appendleft(youngest)
        self.preemptions += 1
        return youngest

    def _advance(self, sequence: Sequence, end: int, earlier_picks: int) -> Chunk:
        start, picks = sequence.cached, max(0, end - sequence.picked)
        copies = self.pool.prepare(sequence.blocks, start, end)
        sequence.cached, sequence.picked = end, sequence.picked + picks
        tokens = sequence.tokens[start:end]
        if end == sequence.length and sequence.final_length:
            tokens += map(sampled_token, sequence.unread)
            sequence.unread.append(earlier_picks + picks - 1)
        return Chunk(tokens, start, [list(table) for table in sequence.blocks], picks, copies)
