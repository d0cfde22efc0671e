"""Continuous batching with chunked prefill: which tokens run in the next step.

The oldest sequence goes first, and the youngest is preempted when the pages run out. A step is
planned while the one before it still runs, so a newest token may be known only to the device.
Lookahead tokens get pages too, but become part of their sequence only as each is confirmed.
"""

import secrets
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.prefix_cache import Hit, PrefixCache
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.shared_prefixes import Leaders
from jaxinfer.runtime.chunks import GONE, RECENT_TOKENS, SCORED_TOKENS, Chunk, sampled_token

Planned = list[tuple[Sequence, Chunk]]

_STEPS_A_FURTHER = 2  # so many without drafts earn one, as it cannot have any


@dataclass(frozen=True)
class Limits:
    """Of one step."""

    rows: int
    tokens: int
    tokens_beside_replies: int  # a long step holds up every reply that is streaming
    is_static: bool = False  # nothing joins a batch until all of it has ended
    scored: int = SCORED_TOKENS  # rows of logits beyond one for each sequence
    short_context: int | None = None  # the model's
    further_tokens: int = 0  # of the decode steps that may be launched along with it


class Scheduler:
    def __init__(
        self, pool: BlockPool, prefix_cache: PrefixCache, limits: Limits, *, reuses: bool
    ) -> None:
        """Unless it `reuses` prefixes, only a preempted sequence's context is kept, for itself."""
        self.pool, self.prefix_cache, self.limits, self._reuses = pool, prefix_cache, limits, reuses
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._planned: Planned = []  # the latest step
        self._refused: tuple[Sequence, int] | None = None  # and the blocks that were too few
        self._leaders = Leaders()

    def add(self, sequence: Sequence) -> None:
        sequence.blocks = self.pool.empty_tables()
        if not self._reuses:
            sequence.scope, sequence.snapshots, sequence.shared = secrets.token_bytes(16), [], ()
        self.waiting.append(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """A twin on the same pages, of a sequence that waits for its next token."""
        self._settle(parent)
        blocks = [list(table) for table in parent.blocks]
        self.pool.use(block for table in blocks for block in table)
        twin = replace(
            parent, tokens=list(parent.tokens), blocks=blocks, digests=list(parent.digests)
        )
        queue = self.running if parent in self.running else self.waiting
        queue.insert(queue.index(parent) + 1, twin)
        return twin

    def remove(self, sequence: Sequence) -> None:
        """Its pages are free at once: the device runs steps in order, so reuse comes later."""
        self._vacate(sequence, keeps=self._reuses and sequence.final_length is not None)
        self._dequeue(sequence)

    def withhold(self, sequence: Sequence) -> int:
        """Takes back its newest token, whose logits in the latest step have gone unused.

        From now on it waits to be given each token, beginning with that one.
        """
        self._vacate(sequence, keeps=True)
        self._dequeue(sequence)
        self.waiting.appendleft(sequence)
        sequence.unread.clear()
        sequence.is_withheld = True
        sequence.final_length, sequence.next_logits = None, sequence.next_logits - 1
        return sequence.tokens.pop()

    def _dequeue(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                break  # a whole batch may be waiting

    @property
    def replying(self) -> list[Sequence]:
        """Those that drew a token in the latest step, and will draw more."""
        running = (s for s, chunk in self._planned if chunk.num_logits and s.num_computed_tokens)
        return [s for s in running if s.has_drawn and s.length < (s.final_length or 0)]

    @property
    def further_steps(self) -> int:
        """How many may follow the latest before it is read. None of them admits or preempts."""
        rows, pool = len(self.running), self.pool
        most = rows and min(self.limits.further_tokens // rows, self.prefix_cache.page_tokens)
        if not most or self.waiting or pool.available < rows * len(pool.groups):
            return 0
        earned = (s.plain_steps // _STEPS_A_FURTHER * s.is_blind for s in self.running)
        return min(most, *earned, *(max(0, (s.final_length or 0) - s.length) for s in self.running))

    def schedule(
        self, lookahead: Mapping[Sequence, list[int]] | None = None, first_row: int = 0
    ) -> Planned:
        """Plans a step. Only the latest may still be unread, and only if it had no lookahead.

        For one of the `further_steps`, those before it may be too.
        """
        for sequence, _ in (latest := self._planned):
            self._settle(sequence)
        self._leaders.update()
        if short := self.limits.short_context:
            for sequence in (*self.running, *self.waiting):
                if sequence.length > short and not sequence.is_long:
                    self._lengthen(sequence)
        if not (planned := self._plan(lookahead or {}, first_row)) and not latest:
            self._unblock()
        return planned

    def _plan(self, lookahead: Mapping[Sequence, list[int]], first_row: int) -> Planned:
        limits = self.limits
        planned: Planned = []
        self._planned = planned
        if limits.is_static and not self.running:
            while self._admit():
                pass
        is_replying = any(sequence.is_decoding for sequence in self.running)
        budget = limits.tokens_beside_replies if is_replying else limits.tokens
        budget = min(budget, room := limits.tokens - sum(map(len, lookahead.values())))
        spare = room - budget
        index = num_logits = 0
        while budget and len(planned) < limits.rows:
            if index == len(self.running) and (limits.is_static or not self._admit()):
                break
            sequence, index = self.running[index], index + 1
            if (length := sequence.length) <= sequence.next_logits:
                continue
            most_logits = 1 + limits.scored + len(planned) - num_logits
            end, trailing, is_partway = length, 0, False
            if sequence.is_decoding:  # which always fits
                budget -= 1
            else:
                lead = len(sequence.encoder_inputs.lead)  # a source is encoded whole
                start = max(sequence.num_computed_tokens, lead)
                last = min(length, sequence.next_logits + most_logits)
                before, after = sequence.encoder_inputs.cuts_around(min(last, start + budget))
                reach = before if before > start else after
                if reach - start > budget + spare:
                    break  # a picture waits for a step with room for all of it
                end, trailing = min(reach, last), max(0, reach - last)
                budget, is_partway = max(0, budget - (reach - start)), end < len(sequence.tokens)
                if self.prefix_cache.is_recurrent:  # a state can be kept only between steps
                    end = min([end, *sequence.snapshots[:1]])
            if not self._make_room(sequence, end + trailing):
                break
            ahead = lookahead.get(sequence, [])
            ahead = ahead and self._affordable(sequence, ahead[: most_logits - 1])
            chunk = self._advance(sequence, end, first_row + num_logits, ahead, trailing)
            planned.append((sequence, chunk))
            num_logits += chunk.num_logits
            if is_partway:
                break  # so only the youngest is ever far from the end of its prompt
        for sequence, _ in planned:
            if sequence.length == sequence.final_length:
                self.running.remove(sequence)  # its pages wait for its tokens, which name them
        return planned

    def _unblock(self) -> None:
        """For when nothing runs or can: beams then wait for a twin that was preempted."""
        if self.prefix_cache.is_restoring or any(s.is_withheld for s in self.running):
            return  # it will go on
        if not (twin := next((sequence for sequence in self.waiting if sequence.is_ready), None)):
            return
        while not self._fits(twin, hit := self.prefix_cache.find(twin)):
            self._preempt()
        self._start(twin, hit)

    def _settle(self, sequence: Sequence) -> None:
        """Once its latest chunk has been launched."""
        if sequence.num_computed_tokens:
            if passed := bisect_right(sequence.snapshots, sequence.num_computed_tokens):
                sequence.snapshots = sequence.snapshots[passed:]
                self.prefix_cache.keep(sequence)
            self.prefix_cache.slide(sequence, keeps=self._reuses)

    def _lengthen(self, sequence: Sequence) -> None:
        """LongRoPE gives all of its tokens other keys now, so it starts over among the long."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._vacate(sequence, keeps=self._reuses)
            self.waiting.appendleft(sequence)
        sequence.is_long, sequence.digests = True, []

    def _admit(self) -> bool:
        if len(self.running) >= self.limits.rows:
            return False
        ready = (s for s in self.waiting if s.is_ready and not self._leaders.holds_up(s))
        if (first := next(ready, None)) is None:
            return False
        if self._refused and self._refused[0] is first and self.pool.available <= self._refused[1]:
            return False
        first.skip_scored()
        hit = self.prefix_cache.find(first)
        if self._gains_by_waiting(first, hit):
            return False
        if not self._fits(first, hit):
            self._refused = (first, self.pool.available) if self.running else None
            return False
        if self.prefix_cache.awaits_disk(first, hit):
            return False
        self._start(first, hit)
        return True

    def _fits(self, sequence: Sequence, hit: Hit) -> bool:
        partway = (other for other in self.running if other.num_computed_tokens + 1 < other.length)
        owed = sum(max(0, self._lacking(other)) for other in partway)
        return owed + self._lacking(sequence) - self.prefix_cache.in_use(hit) <= self.pool.available

    def _lacking(self, sequence: Sequence) -> int:
        """The blocks that it has yet to take before it can draw a token."""
        most = (group.most_pages(sequence.length, self.limits.tokens) for group in self.pool.groups)
        return sum(most) - sum(len(table) - table.count(GONE) for table in sequence.blocks)

    def _gains_by_waiting(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether another is about to end its prompt, and with it a page more of this one."""
        length = hit.length + self.prefix_cache.page_tokens
        return length <= sequence.next_logits and any(
            (other.scope, other.is_long) == (sequence.scope, sequence.is_long)
            and any(length <= at for at in other.snapshots)
            and other.content(0, length) == sequence.content(0, length)
            for other, _ in self._planned
        )

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._refused = None
        self.prefix_cache.resume(sequence, hit)
        if not self.limits.is_static:  # where the others would wait for its whole reply
            self._leaders.lead(sequence)
        sequence.snapshots = [at for at in sequence.snapshots if at > hit.length]
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = hit.length
            if hit.shared >= hit.length + self.prefix_cache.page_tokens:
                insort(sequence.snapshots, hit.shared)  # where two part, a third may too

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Takes pages, and preempts the youngest for them. False if that was `sequence` itself."""
        while not self.pool.prepare(sequence.blocks, sequence.num_computed_tokens, end):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        """It keeps its tokens. What the cache has lost when it resumes is computed again."""
        youngest = self.running.pop()
        self._vacate(youngest, keeps=True)
        self.waiting.appendleft(youngest)
        self.preemptions += 1
        return youngest

    def _vacate(self, sequence: Sequence, *, keeps: bool) -> None:
        if keeps:
            self.prefix_cache.keep(sequence)
        self._leaders.resign(sequence)
        for table in sequence.blocks:
            self.pool.release(table)
            table.clear()
        sequence.num_computed_tokens, sequence.plain_steps, self._refused = 0, 0, None

    def _affordable(self, sequence: Sequence, lookahead: list[int]) -> list[int]:
        """Takes their pages. None preempts another, or goes past the reply or the short context."""
        if sequence.num_computed_tokens + 1 != sequence.length:
            return []
        lookahead = lookahead[: (sequence.final_length or 0) - sequence.length - 1]
        if (short := self.limits.short_context) and not sequence.is_long:
            lookahead = lookahead[: short - sequence.length]
        span = sequence.num_computed_tokens, sequence.length + len(lookahead)
        return lookahead if self.pool.prepare(sequence.blocks, *span) else []

    def _advance(
        self, sequence: Sequence, end: int, earlier_rows: int, lookahead: list[int], trailing: int
    ) -> Chunk:
        known, start, unread = sequence.tokens, sequence.num_computed_tokens, sequence.unread
        is_plain = sequence.is_decoding and sequence.has_drawn and not lookahead
        sequence.plain_steps = (sequence.plain_steps + 1) * is_plain
        num_logits = max(0, end - sequence.next_logits)
        sequence.num_computed_tokens, sequence.next_logits = end, sequence.next_logits + num_logits
        tokens = (
            [sampled_token(sequence.drawn_at), *lookahead]
            if lookahead
            else known[start : end + trailing]
        )
        if sequence.final_length and end == len(known) + len(unread):
            tokens += [sampled_token(unread[-1])] if unread else []
            unread.append(earlier_rows + num_logits - 1)
        chunk = Chunk(
            tokens,
            start,
            list(map(list.copy, sequence.blocks)),
            num_logits + len(lookahead),
            sequence.adapter,
            len(lookahead),
            known[end] if end < len(known) else 0,
            known[max(0, start - RECENT_TOKENS) : start],
            sequence.is_long,
            sequence.keeps_hidden_states,
            trailing,
        )
        return sequence.encoder_inputs.show(chunk)
