"""Loading and unloading within a budget, with models that are only a size."""

import asyncio
import random
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from jaxinfer.config import Layer, read_config
from jaxinfer.serve import residency
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.residency import Fitted, Residency, Slot

SETTINGS = read_config(Layer("", {"models": {"a": {}}})).settings


class World:
    def __init__(self, budget, sizes):
        self.budget, self.sizes, self.loaded, self.peak = budget, sizes, [], 0
        self.slots = {n: Slot(n, lambda n=n: Fitted(n, sizes[n], "embed")) for n in sizes}
        self.residency = Residency(SETTINGS, [*self.slots.values()], budget, Journal(None))

    def load(self, name):
        self.loaded.append(name)
        self.peak = max(self.peak, sum(map(self.sizes.get, self.loaded)))
        model = SimpleNamespace(stopped=None, use="embed", close=lambda: self.loaded.remove(name))
        return SimpleNamespace(loaded=model, settings=SETTINGS)

    async def use(self, name, work=None):
        with ExitStack() as held:
            served = await self.residency.acquire(self.slots[name], held)
            await (work or asyncio.sleep(0))
            assert name in self.loaded
            return served


@pytest.fixture
def world(monkeypatch):
    def make(budget, **sizes):
        monkeypatch.setattr(residency.Served, "load", (made := World(budget, sizes)).load)
        return made

    monkeypatch.setattr(residency, "_free_memory", lambda: None)
    monkeypatch.setattr(residency.gc, "freeze", lambda: None)
    return make


def test_the_one_idle_longest_goes_and_one_too_large_evicts_none(world):
    async def run(world):
        for name in "abac":
            await world.use(name)
        with pytest.raises(Refused, match=r"big needs .* but server\.model_memory is"):
            await world.use("big")
        assert world.loaded == ["a", "c"]

    asyncio.run(run(world(2, a=1, b=1, c=1, big=3)))


def test_a_busy_model_ends_its_requests_and_takes_no_more_ahead_of_one_that_waits(world):
    async def run(world):
        await world.use("a")
        done, uses = asyncio.Event(), []
        for name in "aba":
            uses.append(asyncio.create_task(world.use(name, done.wait())))
            while name == "b" and world.residency.is_ready(world.slots["a"]):
                await asyncio.sleep(0)
        await asyncio.sleep(0.05)
        assert world.loaded == ["a"]
        done.set()
        await asyncio.gather(*uses)
        assert [slot.loads for slot in world.slots.values()] == [2, 1]

    asyncio.run(run(world(1, a=1, b=1)))


def test_a_wait_for_room_holds_up_no_model_that_fits_and_ends_with_its_request(world):
    async def run(world):
        await world.use("small")
        await world.use("a")
        busy = asyncio.create_task(world.use("a", asyncio.Event().wait()))
        waiting = asyncio.create_task(world.use("b"))
        while world.residency.is_ready(world.slots["a"]):
            await asyncio.sleep(0)
        await world.use("other")
        behind = asyncio.create_task(world.use("a"))
        waiting.cancel()
        await behind
        assert world.loaded == ["small", "a", "other"]
        busy.cancel()

    asyncio.run(asyncio.wait_for(run(world(7, a=5, b=5, small=1, other=1)), 60))


def test_one_whose_engine_has_stopped_loads_again(world):
    async def run(world):
        chore = asyncio.create_task(world.residency.unload_unwanted())
        (await world.use("a")).loaded.stopped = "a fault"
        while world.loaded:
            await asyncio.sleep(0.01)
        assert not (await world.use("a")).loaded.stopped
        chore.cancel()

    asyncio.run(asyncio.wait_for(run(world(1, a=1)), 60))


@pytest.mark.parametrize("seed", range(5))
def test_any_traffic_ends_and_keeps_to_the_budget(world, seed):
    async def client(world, luck):
        for _ in range(30):
            use = asyncio.create_task(world.use(luck.choice("abcd")))
            if luck.random() < 0.3:
                await asyncio.sleep(luck.random() / 2000)
                use.cancel()
            await asyncio.wait([use])
            assert use.cancelled() or use.result()

    async def run(world):
        await asyncio.gather(*(client(world, random.Random(f"{seed} {n}")) for n in range(6)))
        assert world.peak <= world.budget
        assert len(set(world.loaded)) == len(world.loaded)

    asyncio.run(asyncio.wait_for(run(world(5, a=1, b=2, c=3, d=4)), 60))
