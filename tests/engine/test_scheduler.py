"""The scheduler, pool and prefix cache, against a simulated device that checks all it reads."""

from collections import Counter
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.costs import Costs
from jaxinfer.engine.kv_cache.prefix_cache import PrefixCache
from jaxinfer.engine.scheduler import Limits, Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.layers.cache import KVCacheGroup
from jaxinfer.runtime.chunks import GONE, SCORED_TOKENS

PAGE, LONGEST, STOP = 8, 96, 0
FULL, WINDOW, STATE = (
    KVCacheGroup(None, 0, PAGE),
    KVCacheGroup(11, 0, PAGE),
    KVCacheGroup(None, 3, PAGE),
)
MODELS = [
    [FULL],
    [FULL, STATE],
    [WINDOW, FULL, WINDOW],
    [WINDOW],
    [KVCacheGroup(1, 0, PAGE), STATE],
]
COSTS = Costs.guess(True, 1e9, 1, 16)


def scheduler_of(groups, blocks, limits, host=0, reuses=True, costs=COSTS):
    pool = BlockPool(blocks, groups)
    return Scheduler(pool, PrefixCache(pool, host, costs), limits, reuses=reuses)


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    stop_token_ids: frozenset[int]
    scope: bytes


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
    """A slot of a page, or a page of state, holds all that its value would depend on."""

    def __init__(self, groups):
        self.groups, self.blocks, self.sampled, self.latest = groups, {}, [], {}

    def run(self, planned, copies):
        for source, target, _ in copies:
            self.blocks[target] = dict(self.blocks[source])
        copies.clear()
        written = Counter()
        prefix_cache = [self.advance(sequence, chunk, written) for sequence, chunk in planned]
        assert max(written.values()) == 1
        pairs = zip(prefix_cache, planned, strict=True)
        self.sampled = [
            next_token(seen[: at + 1]) for seen, (_, c) in pairs for at in c.logits_positions
        ]
        return self.sampled

    def goes_on(self, sequence, text):
        return text[-1] == next_token(text[:-1]) and text[-1] not in sequence.owner.stop_token_ids

    def advance(self, sequence, chunk, written):
        new = (token if token >= 0 else self.sampled[-1 - token] for token in chunk.tokens)
        context, start = (*sequence.tokens[: chunk.position], *new), chunk.position
        if chunk.position > len(sequence.tokens):  # a further step, of a reply that may have ended
            context = (*self.latest[sequence], *context[-1:])
        self.latest[sequence] = context
        right = 0  # drafts that reach the state, as the engine commits them right after the step
        while right < chunk.drafts and self.goes_on(sequence, context[: start + right + 2]):
            right += 1
        for number, (group, table) in enumerate(zip(self.groups, chunk.blocks, strict=True)):

            def value(length, page=None, number=number):
                return sequence.owner.scope, chunk.is_long, number, page, context[:length]

            if group.state_pages:
                for page, block in enumerate(table):
                    assert not start or self.blocks[block] == {"state": value(start, page)}
                    self.blocks[block] = {"state": value(chunk.end - chunk.drafts + right, page)}
                written.update(table)
                continue
            written.update(table[start // PAGE :])
            for at in range(max(0, start + 1 - group.window) if group.window else 0, chunk.end):
                assert table[at // PAGE] != GONE
                page = self.blocks.setdefault(table[at // PAGE], {})
                if at >= start:
                    page[at % PAGE] = value(at + 1)
                assert page[at % PAGE] == value(at + 1)
        return context


class Driver:
    """Plays the engine's part."""

    def __init__(self, scheduler):
        self.scheduler, self.device = scheduler, Device(scheduler.pool.groups)
        self.live, self.unread, self.texts = {}, ([], []), [[]]

    def add(self, prompt, max_tokens, kind="plain", scope=b"", snapshots=()):
        length, stop = len(prompt), frozenset([STOP] * (kind == "stopping"))
        request = Request(prompt, min(max_tokens, LONGEST - length), stop, scope)
        first = (length - 1) * (kind != "scored")
        final_length = None if kind == "forking" else length + request.max_tokens
        kept = sorted({at for at in snapshots if at < length})
        s = Sequence(request, list(prompt), first, final_length, scope, kept, is_blind=True)
        self.scheduler.add(s)
        self.live[s] = first  # the next position to be picked
        return s

    def drafts(self, right):
        self.read()
        drafts, room = {}, self.scheduler.limits.tokens - self.scheduler.limits.rows
        for sequence in self.scheduler.replying:
            text = list(sequence.tokens)
            for n in range(count := min(room, 11)):
                text.append(next_token(text) + (n == right))
            drafts[sequence], room = text[len(sequence.tokens) :], room - count
        return drafts

    def step(self, right=None):
        """With drafts, if it is told how many are to be right."""
        drafts = {} if right is None else self.drafts(right)
        planned, limits = self.scheduler.schedule(drafts), self.scheduler.limits
        chunks = [chunk for _, chunk in planned]
        assert len(chunks) <= limits.rows
        assert all(chunk.tokens for chunk in chunks)
        assert sum(len(chunk.tokens) for chunk in chunks) <= limits.tokens
        assert sum(chunk.num_logits for chunk in chunks) <= len(chunks) + SCORED_TOKENS
        for sequence, chunk in planned:
            lengths = (max(at + 1, len(sequence.owner.prompt)) for at in chunk.logits_positions)
            assert all(chunk.is_long == (n > (limits.short_context or LONGEST)) for n in lengths)
        tokens = self.device.run(planned, self.scheduler.pool.copies) if planned else []
        self.read()
        self.unread = planned, tokens
        if any(chunk.drafts for chunk in chunks):
            self.read()

    def further(self):
        preemptions, running = self.scheduler.preemptions, list(self.scheduler.running)
        for planned in [self.scheduler.schedule() for _ in range(self.scheduler.further_steps)]:
            assert [sequence for sequence, _ in planned] == running
            tokens = self.device.run(planned, self.scheduler.pool.copies)
            self.read()
            self.unread = planned, tokens
            if not self.live:
                break
        assert self.scheduler.preemptions == preemptions

    def read(self):
        (planned, tokens), self.unread = self.unread, ([], [])
        tokens = iter(tokens)
        for sequence, chunk in planned:
            for position, token in list(zip(chunk.logits_positions, tokens, strict=False)):
                if sequence not in self.live:
                    break
                if chunk.drafts and position > chunk.position:
                    if sequence.tokens[-1] != chunk.tokens[position - chunk.position]:
                        break
                    sequence.confirm()
                self.take(sequence, position, token)

    def take(self, sequence, position, token):
        request = sequence.owner
        assert position == self.live[sequence]
        assert token == next_token(sequence.tokens[: position + 1])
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
        self.texts.append(sequence.tokens)
        self.scheduler.remove(sequence)

    def finish(self):
        """Nobody starves: a token is never further off than a few whole prompts."""
        while before := dict(self.live):
            for _ in range(2 * LONGEST):
                self.step()
                if self.live != before:
                    break
            assert self.live != before

    def ask(self, *arguments, **keywords):
        sequence = self.add(*arguments, **keywords)
        self.finish()
        return sequence


class Scheduling(RuleBasedStateMachine):
    driver = None

    @initialize(
        groups=st.sampled_from(MODELS),
        spare=st.sampled_from([0, 1, 5, 12, 60]),
        host=st.sampled_from([0, 2, 9, 200]),
        rows=st.integers(1, 5),
        budget=st.sampled_from([5, 16, 80]),
        is_static=st.booleans(),
        reuses=st.sampled_from([True, True, False]),
        short_context=st.sampled_from([None, None, 20, 48]),
    )
    def start(self, groups, spare, host, rows, budget, is_static, reuses, short_context):
        blocks = sum(group.most_pages(LONGEST, budget) for group in groups) + spare
        further = 0 if short_context or STATE in groups else 15
        limits = Limits(
            rows, budget, min(budget, 16), is_static, SCORED_TOKENS, short_context, further
        )
        self.driver = Driver(scheduler_of(groups, blocks, limits, host, reuses))

    @rule(
        earlier=st.integers(0, 100),
        shared=st.sampled_from([0, 5, 16, 43, LONGEST]),
        added=st.sampled_from([0, 1, 9, 40]),
        max_tokens=st.sampled_from([1, 2, 30, LONGEST]),
        kind=st.sampled_from(["plain", "stopping", "scored", "forking"]),
        scope=st.sampled_from([b"", b"", b"other"]),
        snapshots=st.sampled_from([(), (5, 16), (8, 43, 44)]),
    )
    def submit(self, earlier, shared, added, max_tokens, kind, scope, snapshots):
        texts = self.driver.texts
        prompt = texts[earlier % len(texts)][:shared] + [100 + len(texts)] * added
        texts.append(prompt := prompt[: LONGEST - 1] or [1])
        self.driver.add(
            prompt, min(max_tokens, 20 if kind == "forking" else LONGEST), kind, scope, snapshots
        )

    @precondition(lambda self: self.driver.live)
    @rule(index=st.integers(0, 100))
    def cancel(self, index):
        self.driver.end(list(self.driver.live)[index % len(self.driver.live)])

    @precondition(lambda self: self.driver.scheduler.running)
    @rule()
    def pause(self):
        self.driver.scheduler._preempt()

    @rule(count=st.integers(1, 40))
    def evict(self, count):
        pool = self.driver.scheduler.pool
        pool.release([pool.take() for _ in range(min(count, pool.available))])

    @rule(count=st.integers(1, 30), goes_further=st.booleans())
    def steps(self, count, goes_further):
        for _ in range(count):
            self.driver.step()
            if goes_further:
                self.driver.further()

    @rule(rights=st.lists(st.sampled_from([0, 1, 4, 99]), min_size=1, max_size=5))
    def speculate(self, rights):
        for right in rights:
            self.driver.step(right)

    @invariant()
    def nothing_leaks(self):
        pool, tiers = self.driver.scheduler.pool, self.driver.scheduler.prefix_cache.tiers
        used = {block for s in self.driver.live for table in s.blocks for block in table} - {GONE}
        kept = {block for blocks in tiers.device.values() for block in blocks}
        assert (pool.available, pool.free) == (pool.size - len(used), pool.size - len(used | kept))
        away = [place - pool.size for places in tiers.host.values() for place in places]
        assert len(away) == len(set(away)) == tiers.host_used
        assert all(0 <= place < tiers.host_size for place in away)
        assert sum(map(len, tiers._sorted.values())) == len(tiers.device) + len(tiers.host)

    def teardown(self):
        if self.driver:
            self.driver.finish()
            self.nothing_leaks()


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=200, stateful_step_count=30)


def driver_of(groups, blocks=100, **options):
    return Driver(scheduler_of(groups, blocks, Limits(4, 16, 16), **options))


def test_kv_is_reused_to_the_token_and_a_state_only_where_it_was_kept():
    first, parting = list(range(100, 150)), [*range(100, 137), 7, 7]
    for groups, expected in [([FULL], 37), ([WINDOW, FULL], 37), ([FULL, STATE], 20)]:
        driver = driver_of(groups)
        whole = driver.ask(first, 5, snapshots=[20]).tokens
        assert driver.ask(parting, 1).num_cached_tokens == expected
        assert driver.ask([*parting[:37], 8], 1).num_cached_tokens == 37
        assert driver.ask([*whole, 9], 1).num_cached_tokens == 54
        assert driver.ask([*whole, 9], 1, scope=b"other").num_cached_tokens == 0


def test_the_least_recently_used_context_goes_first_and_from_its_end():
    driver, (a, b, c) = driver_of([FULL], blocks=12), ([n] * 40 for n in (1, 2, 3))
    for prompt in (a, b, a, c):
        driver.ask(prompt, 1)
    assert [driver.ask(prompt, 1).num_cached_tokens for prompt in (a, b)] == [39, 8]


def test_a_window_holds_few_pages_however_long_the_sequence():
    driver = driver_of([WINDOW], blocks=WINDOW.most_pages(LONGEST, 16))
    assert len(driver.ask([1] * 50, 40).tokens) == 90
    assert driver.scheduler.pool.size == 5
    assert driver.scheduler.preemptions == 0


def test_requests_that_arrive_together_compute_their_prompt_once():
    for groups in ([FULL], [FULL, STATE]):
        driver = driver_of(groups)
        sequences = [driver.add([1] * 41, 3, snapshots=[40]) for _ in range(3)]
        driver.finish()
        assert [sequence.num_cached_tokens for sequence in sequences] == [0, 40, 40]


def test_the_host_is_used_only_if_that_is_quicker():
    for block_bytes, expected in [(1, 40), (10**9, 0)]:
        driver = driver_of([FULL], 6, host=50, costs=Costs.guess(True, 1e9, block_bytes, 16))
        for prompt in ([1] * 41, [2] * 47):
            driver.ask(prompt, 1)
        assert driver.ask([1] * 41, 1).num_cached_tokens == expected


def test_a_state_that_every_request_uses_is_never_the_one_to_go():
    driver = driver_of([FULL, STATE], blocks=30)
    asked = [driver.ask([1] * 24 + [n] * 9, 2, snapshots=[24]) for n in range(2, 30)]
    assert {sequence.num_cached_tokens for sequence in asked[1:]} == {24}


def test_the_last_window_goes_to_the_host_though_one_page_is_quicker_to_compute():
    groups, cheap = [FULL, *[WINDOW] * 5], Costs.guess(False, 1e9, 1, 16)
    per_page = cheap.computing(0, PAGE)
    sizes = (Costs.guess(False, 1e9, 2**n, 16) for n in range(40))
    costs = next(c for c in sizes if 2 * c.moving(c.transfers.h2d, 5) > per_page)
    driver = driver_of(groups, 40, host=500, costs=costs)
    for prompt in ([1] * 89, [2] * 89, [3] * 89, [4] * 89):
        driver.ask(prompt, 1)
    assert {key.spot.kind for key in driver.scheduler.prefix_cache.tiers.host} == {FULL, WINDOW}


def test_prompts_that_stop_at_checkpoints_still_share_steps():
    scheduler = scheduler_of([FULL, STATE], 100, Limits(4, 80, 80))
    for n in range(4):
        scheduler.add(Sequence(None, [n] * 20, 19, 21, snapshots=[16]))
    sizes = [[len(chunk.tokens) for _, chunk in scheduler.schedule()] for _ in range(2)]
    assert sizes == [[16] * 4, [4] * 4]


def chunk_sizes(limits, *requests):
    """Of the first five steps, for requests given as the length of a prompt and of its reply."""
    scheduler, sizes = scheduler_of([FULL], 100, limits, reuses=False), []
    for prompt, reply in requests:
        scheduler.add(Sequence(None, [1] * prompt, prompt - 1, prompt + reply))
    for _ in range(5):
        planned = scheduler.schedule()
        sizes.append([len(chunk.tokens) for _, chunk in planned])
        for sequence, chunk in planned:
            if chunk.num_logits:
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
