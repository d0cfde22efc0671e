"""Which tokens run in the next step.

The oldest request goes first, and the youngest gives up its pages when they run out. A step is
planned while the one before it still runs, so a sequence's newest token may be known only to the
device.
"""

from collections import deque
from dataclasses import dataclass, field

from jaxinfer.engine.pool import BlockTables, PagePool
from jaxinfer.engine.request import FinishReason, Request
from jaxinfer.runtime.work import SCORED_TOKENS, Chunk, sampled_token


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and what has been read back since
    blocks: BlockTables
    cached: int = 0  # tokens whose keys are in the cache, or will be after the steps launched
    scored: int = 0  # tokens whose logits have been asked for
    unread: deque[int] = field(default_factory=deque)  # where in its step each new token will be

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.unread)

    @property
    def is_scoring(self) -> bool:
        return self.request.max_tokens == 0

    @property
    def is_fully_scheduled(self) -> bool:
        if self.is_scoring:
            return self.scored == self.length
        return self.length == len(self.request.prompt) + self.request.max_tokens

    def append(self, token: int) -> FinishReason | None:
        """Takes the oldest unread token, and says whether it ends the sequence."""
        self.unread.popleft()
        self.tokens.append(token)
        if token in self.request.stop_token_ids:
            return "stop"
        return "length" if self.is_fully_scheduled and not self.unread else None


class Scheduler:
    def __init__(self, pool: PagePool, max_rows: int, max_tokens: int) -> None:
        self.pool, self.max_rows, self.max_tokens = pool, max_rows, max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, request: Request) -> Sequence:
        self.waiting.append(Sequence(request, list(request.prompt), self.pool.empty_tables()))
        return self.waiting[-1]

    def remove(self, sequence: Sequence) -> None:
        """Its pages are free at once: the device runs steps in order, so reuse comes later."""
        self.pool.release(sequence.blocks)
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)

    def schedule(self) -> list[tuple[Sequence, Chunk]]:
        """Plans a step. Every step but the latest must have been read back."""
        planned: list[tuple[Sequence, Chunk]] = []
        budget, draws = self.max_tokens, 0
        while budget and (len(planned) < len(self.running) or self._admit()):
            sequence = self.running[len(planned)]
            end = min(sequence.length, sequence.cached + budget)
            if sequence.is_scoring:  # after a preemption, it first catches up without logits
                catching_up = sequence.cached < sequence.scored
                end = min(end, sequence.scored + (0 if catching_up else SCORED_TOKENS))
            if not self._make_room(sequence, end):
                break
            chunk = self._advance(sequence, end, draws)
            planned.append((sequence, chunk))
            budget -= len(chunk.tokens)
            draws += chunk.sampling is not None
            if sequence.is_scoring:
                break  # so only the youngest is ever partway through its prompt
        for sequence, _ in planned:
            if sequence.is_fully_scheduled:
                self.remove(sequence)
        return planned

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self.max_rows:
            return False
        if not self.pool.can_grow(self.waiting[0].blocks, self.waiting[0].length):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the youngest until there is room. False if that was `sequence` itself."""
        while not self.pool.can_grow(sequence.blocks, tokens):
            youngest = self.running.pop()
            self.pool.release(youngest.blocks)
            youngest.cached = 0  # it keeps its tokens, and recomputes their keys when it resumes
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        self.pool.grow(sequence.blocks, tokens)
        return True

    def _advance(self, sequence: Sequence, end: int, draws: int) -> Chunk:
        start, sequence.cached = sequence.cached, end
        tokens, blocks = sequence.tokens[start:end], [list(table) for table in sequence.blocks]
        if sequence.is_scoring:
            is_new, sequence.scored = end > sequence.scored, max(end, sequence.scored)
            return Chunk(tokens, start, blocks, scored=is_new)
        if end < sequence.length:
            return Chunk(tokens, start, blocks)
        tokens += map(sampled_token, sequence.unread)
        sequence.unread.append(draws)
        return Chunk(tokens, start, blocks, sequence.request.sampling)
