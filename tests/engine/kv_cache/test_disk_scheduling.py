"""The disk tier under the scheduler's state machine, whose device checks all that it reads."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from jaxinfer.engine.attention_groups import AttentionGroups
from jaxinfer.engine.kv_cache import disk
from jaxinfer.engine.kv_cache.block_pool import BlockPool
from jaxinfer.engine.kv_cache.prefix_cache import PrefixCache
from jaxinfer.engine.scheduler import Limits, Scheduler
from jaxinfer.platform.file_store import FileStore, stored_files
from tests.engine import test_scheduler as plain
from tests.engine.test_scheduler import COSTS, FULL, LONGEST, MODELS, STATE, WINDOW

CONTENTS = []  # a block's bytes are its place in this list


class Driver(plain.Driver):
    """It is also the executor."""

    def __init__(self, folder, groups, blocks=100, host=0, capacity=2**20, limits=None):
        self.made_of = folder, groups, blocks, host, capacity, limits
        self.store, pool = FileStore(folder, capacity), BlockPool(blocks, groups)
        cache = PrefixCache(pool, host, COSTS, disk.DiskTier(self.store, "model", 8))
        super().__init__(Scheduler(pool, cache, limits or Limits(4, 16, 16), reuses=True))
        self.groups = AttentionGroups([self.scheduler])

    def weights_digest(self):
        return "weights"

    def copy(self, copies):
        for source, target, _ in copies:
            self.device.blocks[target] = dict(self.device.blocks[source])

    def read_block(self, block, _, copies):
        self.copy(copies)
        CONTENTS.append(dict(self.device.blocks[block]))
        return [np.int64(len(CONTENTS) - 1)]

    def write_block(self, block, _, data, copies):
        self.copy(copies)
        self.device.blocks[block] = dict(CONTENTS[np.frombuffer(data, np.int64).item()])

    def step(self, right=None):
        self.groups.exchange_with_disk(self, lambda: None)
        self.store.wait()
        super().step(right)

    def restarted(self):
        for sequence in list(self.live):
            self.end(sequence)
        self.groups.flush_to_disk(self)
        self.store.close()
        later = Driver(*self.made_of)
        later.texts = self.texts
        return later


class Restarting(plain.Scheduling):
    @initialize(
        groups=st.sampled_from(MODELS),
        spare=st.sampled_from([0, 5, 60]),
        host=st.sampled_from([0, 9]),
        capacity=st.sampled_from([1000, 2**20]),
        is_static=st.booleans(),
        short=st.sampled_from([None, None, 48]),
    )
    def start(self, groups, spare, host, capacity, is_static, short):
        self.folder = Path(tempfile.mkdtemp())
        blocks = sum(group.most_pages(LONGEST, 16) for group in groups) + spare
        further = 0 if short or STATE in groups else 15
        limits = Limits(3, 16, 16, is_static, short_context=short, further_tokens=further)
        self.driver = Driver(self.folder, groups, blocks, host, capacity, limits)
        self.driver.ask(list(range(100, 160)), 9, snapshots=(16, 43))

    @rule(earlier=st.integers(0, 100))
    def restart_and_go_on(self, earlier):
        self.driver = driver = self.driver.restarted()
        driver.add([*driver.texts[-1 - earlier % len(driver.texts)][: LONGEST - 9], 1], 5)

    @rule(index=st.integers(0, 100), place=st.integers(0, 200), cuts=st.booleans())
    def damage(self, index, place, cuts):
        if paths := sorted(path for path, _ in stored_files(self.folder)):
            data = bytearray((path := paths[index % len(paths)]).read_bytes() or b"0")
            data[place % len(data)] ^= 1
            path.write_bytes(data[:place] if cuts else data)

    def teardown(self):
        if self.driver:
            super().teardown()
            self.driver.store.close()
            shutil.rmtree(self.folder)


TestRestarting = Restarting.TestCase
TestRestarting.settings = settings(max_examples=40, stateful_step_count=20)


def test_kv_comes_back_to_the_token_and_a_state_where_it_was_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_ROUND_BYTES", 16)  # so that both ways take many rounds
    first, parting = list(range(100, 150)), [*range(100, 137), 7, 7]
    for n, (groups, expected) in enumerate([([FULL], 37), ([FULL, STATE], 20), ([WINDOW], 32)]):
        driver = Driver(tmp_path / str(n), groups)
        whole = driver.ask(first, 5, snapshots=[20]).tokens
        for prompt, cached in [([*whole, 9], 54), (parting, expected)]:
            driver = driver.restarted()
            assert driver.ask(prompt, 1).num_cached_tokens == cached
        assert driver.restarted().ask(whole, 1, scope=b"other").num_cached_tokens == 0


def test_the_least_recently_used_context_leaves_the_disk_first_and_from_its_end(tmp_path):
    page = 16 + 9 * 8 + 8  # its checksum, its header and its block
    driver, (a, b, c) = Driver(tmp_path, [FULL], capacity=12 * page), ([n] * 40 for n in (1, 2, 3))
    for prompt in (a, b, a, c):
        driver.ask(prompt, 1)
    driver = driver.restarted()
    assert sum(status.st_size for _, status in stored_files(tmp_path)) == 12 * page
    assert [driver.ask(prompt, 1).num_cached_tokens for prompt in (a, b)] == [39, 16]


def test_a_context_larger_than_the_disk_keeps_its_start(tmp_path):
    (driver := Driver(tmp_path, [FULL], capacity=300)).ask([1] * 80, 1)
    assert driver.restarted().ask([1] * 80, 1).num_cached_tokens == 24


def test_a_page_takes_the_place_of_its_shorter_forms(tmp_path):
    driver = Driver(tmp_path, [FULL])
    for length in (10, 12, 15):
        driver.ask([1] * length, 1)
        driver = driver.restarted()
    assert len(list(stored_files(tmp_path))) == 2
