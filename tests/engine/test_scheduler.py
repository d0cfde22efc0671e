"""The scheduler and pool, against a simulated device that checks every page it reads."""

from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxinfer.engine.pool import PagePool
from jaxinfer.engine.scheduler import Limits, Scheduler, Sequence
from jaxinfer.runtime.work import SCORED_TOKENS

PAGE, GROUPS, LONGEST, STOP = 8, 2, 96, 0


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    stop_token_ids: frozenset[int]
    first_pick: int


def next_token(context):
    return hash(tuple(context)) % 40


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


def picked(chunk):
    return range(chunk.end - chunk.picks, chunk.end)


class Device:
    def __init__(self):
        self.slots, self.sampled = {}, []

    def run(self, chunks):
        for source, target in (copy for chunk in chunks for copy in chunk.copies):
            self.slots |= {(target, at): self.slots.get((source, at)) for at in range(PAGE)}
        for chunk in chunks:
            for at, token in enumerate(chunk.tokens, chunk.position):
                for table in chunk.blocks:
                    known = token if token >= 0 else self.sampled[-1 - token]
                    self.slots[table[at // PAGE], at % PAGE] = known
        self.sampled = [next_token(self.context(c)[: at + 1]) for c in chunks for at in picked(c)]
        return self.sampled

    def context(self, chunk):
        (context,) = {
            tuple(self.slots[table[at // PAGE], at % PAGE] for at in range(chunk.end))
            for table in chunk.blocks
        }
        return context


class Scheduling(RuleBasedStateMachine):
    @initialize(
        spare=st.integers(0, 12),
        rows=st.integers(1, 5),
        budget=st.sampled_from([5, 16, 80]),
        is_static=st.booleans(),
    )
    def start(self, spare, rows, budget, is_static):
        pool = PagePool(GROUPS * LONGEST // PAGE + spare, lambda n: [-(-n // PAGE)] * GROUPS)
        self.scheduler = Scheduler(pool, Limits(rows, budget, min(budget, 16), is_static))
        self.device, self.live, self.unread = Device(), {}, ([], [])

    @rule(
        length=st.integers(1, LONGEST - 1),
        max_tokens=st.sampled_from([1, 2, 30, LONGEST]),
        kind=st.sampled_from(["plain", "stopping", "scored", "forking"]),
    )
    def submit(self, length, max_tokens, kind):
        prompt = [100 * len(self.live) + i for i in range(length)]
        stop, first = frozenset([STOP] * (kind == "stopping")), (length - 1) * (kind != "scored")
        request = Request(prompt, min(max_tokens, LONGEST - length), stop, first)
        final_length = None if kind == "forking" else length + request.max_tokens
        self.scheduler.add(sequence := Sequence(request, list(prompt), first, final_length))
        self.live[sequence] = first  # the next position to be picked

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 100))
    def cancel(self, index):
        self.end(list(self.live)[index % len(self.live)])

    @rule(count=st.integers(1, 20))
    def steps(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        planned = self.scheduler.schedule()
        chunks = [chunk for _, chunk in planned]
        assert len(chunks) <= self.scheduler.limits.rows
        assert all(chunk.tokens for chunk in chunks)
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.scheduler.limits.tokens
        assert sum(chunk.picks for chunk in chunks) <= len(chunks) + SCORED_TOKENS
        if self.live and not planned and not self.unread[0]:
            self.scheduler.unblock()
        previous, self.unread = self.unread, (planned, self.device.run(chunks) if chunks else [])
        rows = [(sequence, at) for sequence, chunk in previous[0] for at in picked(chunk)]
        for (sequence, position), token in zip(rows, previous[1], strict=True):
            if sequence in self.live:
                self.take(sequence, position, token)

    def take(self, sequence, position, token):
        request = sequence.owner
        assert (position, token) == (
            self.live[sequence],
            next_token(sequence.tokens[: position + 1]),
        )
        self.live[sequence] += 1
        if position + 1 < len(request.prompt):
            return
        is_last = position + 2 == len(request.prompt) + request.max_tokens
        if sequence.final_length:
            sequence.read(token)
            if is_last or token in request.stop_token_ids:
                assert sequence.tokens == alone(request)
                self.end(sequence)
            return
        for branch in range(0 if is_last else 1 + (token % 5 == 0 and len(self.live) < 5)):
            twin = self.scheduler.fork(sequence)
            twin.tokens.append(token + branch)
            self.live[twin] = position + 1
        self.end(sequence)

    def end(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)

    @invariant()
    def no_page_leaks(self):
        """One that was wrongly shared would give a wrong token."""
        held = {block for sequence in self.live for table in sequence.blocks for block in table}
        assert len(held) == self.scheduler.pool.size - self.scheduler.pool.free

    def teardown(self):
        """Nobody starves."""
        for _ in range(10 * LONGEST * (1 + len(getattr(self, "live", ())))):
            if getattr(self, "live", None):
                self.step()
        assert not getattr(self, "live", None)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=150, stateful_step_count=30)


def chunk_sizes(limits, *requests):
    """Of the first five steps, for requests given as the length of a prompt and of its reply."""
    scheduler, sizes = Scheduler(PagePool(100, lambda n: [-(-n // PAGE)]), limits), []
    for prompt, reply in requests:
        scheduler.add(Sequence(None, [1] * prompt, prompt - 1, prompt + reply))
    for _ in range(5):
        planned = scheduler.schedule()
        sizes.append([len(chunk.tokens) for _, chunk in planned])
        for sequence, chunk in planned:
            if chunk.picks:
                sequence.read(7)
    return sizes


def test_a_long_prompt_is_chunked_and_more_finely_beside_a_reply():
    assert chunk_sizes(Limits(4, 16, 16), (2, 9), (40, 9)) == [
        [2, 14],
        [1, 15],
        [1, 11],
        [1, 1],
        [1, 1],
    ]
    assert chunk_sizes(Limits(4, 16, 6), (2, 3), (40, 9)) == [[2, 14], [1, 5], [1, 5], [16], [1]]


def test_nothing_joins_a_static_batch():
    requests = (2, 1), (3, 3), (4, 2)
    assert chunk_sizes(Limits(2, 16, 16), *requests) == [[2, 3], [1, 4], [1, 1], [], []]
    assert chunk_sizes(Limits(2, 16, 16, is_static=True), *requests) == [[2, 3], [1], [1], [4], [1]]
