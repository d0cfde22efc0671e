"""The scheduler and pool, against a simulated device that checks every page it reads."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxinfer.engine.pool import PagePool
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.runtime.work import SCORED_TOKENS

PAGE, GROUPS, LONGEST, STOP = 8, 2, 96, 0


def next_token(context):
    return hash(tuple(context)) % 40


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


class Device:
    def __init__(self):
        self.slots, self.sampled = {}, []

    def run(self, chunks):
        for chunk in chunks:
            for at, token in enumerate(chunk.tokens, chunk.position):
                for table in chunk.blocks:
                    known = token if token >= 0 else self.sampled[-1 - token]
                    self.slots[table[at // PAGE], at % PAGE] = known
        self.sampled = [next_token(self.context(chunk)) for chunk in chunks if chunk.sampling]
        return self.sampled

    def context(self, chunk):
        (context,) = {
            tuple(self.slots[table[at // PAGE], at % PAGE] for at in range(chunk.end))
            for table in chunk.blocks
        }
        return context


class Scheduling(RuleBasedStateMachine):
    @initialize(
        spare=st.integers(0, 12), rows=st.integers(1, 5), budget=st.sampled_from([5, 16, 80])
    )
    def start(self, spare, rows, budget):
        pool = PagePool(GROUPS * LONGEST // PAGE + spare, lambda n: [-(-n // PAGE)] * GROUPS)
        self.scheduler, self.device = Scheduler(pool, rows, budget), Device()
        self.live, self.unread = {}, ([], [])

    @rule(
        length=st.integers(1, LONGEST - 1),
        max_tokens=st.sampled_from([0, 1, 2, 30, LONGEST]),
        stops=st.booleans(),
    )
    def submit(self, length, max_tokens, stops):
        prompt = [100 * len(self.live) + i for i in range(length)]
        stop = frozenset([STOP] * stops)
        request = Request(prompt, min(max_tokens, LONGEST - length), stop_token_ids=stop)
        self.live[self.scheduler.add(request)] = []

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
        assert len(chunks) <= self.scheduler.max_rows
        assert all(chunk.tokens for chunk in chunks)
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.scheduler.max_tokens
        assert sum(len(chunk.tokens) for chunk in chunks if chunk.scored) <= SCORED_TOKENS
        previous, self.unread = self.unread, (planned, self.device.run(chunks) if chunks else [])
        for sequence, chunk in planned:
            if chunk.scored:
                assert list(self.device.context(chunk)) == sequence.tokens[: chunk.end]
        self.deliver(previous[0], iter(previous[1]))

    def deliver(self, planned, tokens):
        for sequence, chunk in planned:
            token = next(tokens) if chunk.sampling else None
            if sequence in self.live and chunk.scored:
                self.live[sequence] += range(chunk.position, chunk.end)
                if chunk.end == sequence.length:
                    assert self.live[sequence] == list(range(chunk.end))
                    self.end(sequence)
            elif sequence in self.live and chunk.sampling and sequence.append(token):
                assert sequence.tokens == alone(sequence.request)
                self.end(sequence)

    def end(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)

    @invariant()
    def no_page_leaks_or_is_shared(self):
        held = [block for sequence in self.live for table in sequence.blocks for block in table]
        assert len(held) == len(set(held)) == self.scheduler.pool.size - self.scheduler.pool.free

    def teardown(self):
        """Nobody starves."""
        for _ in range(2 * LONGEST * (1 + len(getattr(self, "live", ())))):
            if getattr(self, "live", None):
                self.step()
        assert not getattr(self, "live", None)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=150, stateful_step_count=30)


def test_a_long_prompt_is_chunked_and_carries_running_decodes_along():
    scheduler = Scheduler(PagePool(100, lambda n: [-(-n // PAGE)]), max_rows=4, max_tokens=16)
    scheduler.add(Request([1, 2], max_tokens=9))
    scheduler.add(Request(list(range(40)), max_tokens=9))
    sizes = []
    for _ in range(4):
        planned = scheduler.schedule()
        sizes.append([len(chunk.tokens) for _, chunk in planned])
        for sequence, chunk in planned:
            if chunk.sampling:
                sequence.append(7)
    assert sizes == [[2, 14], [1, 15], [1, 11], [1, 1]]
