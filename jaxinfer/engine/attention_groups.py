"""Planning one step with several schedulers. With `adp`, each has the pool of a group of ranks."""

from collections.abc import Callable, Iterator, Mapping
from collections.abc import Sequence as Many
from dataclasses import replace
from functools import partial

from jaxinfer.engine.kv_cache.disk import DiskTier
from jaxinfer.engine.scheduler import Planned, Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.runtime.chunks import Copy
from jaxinfer.runtime.executor import Executor


class AttentionGroups:
    def __init__(self, schedulers: Many[Scheduler]) -> None:
        self.schedulers = schedulers
        self.disks: dict[int, DiskTier] = {
            n: disk for n, its in enumerate(schedulers) if (disk := its.prefix_cache.disk)
        }

    def replying(self) -> Iterator[Sequence]:
        for scheduler in self.schedulers:
            yield from scheduler.replying

    @property
    def further_steps(self) -> int:
        return min(scheduler.further_steps for scheduler in self.schedulers)

    def schedule(self, lookahead: Mapping[Sequence, list[int]]) -> Planned:
        planned: Planned = []
        for adp_group, scheduler in enumerate(self.schedulers):
            own = {s: its for s, its in lookahead.items() if s.owner.scheduler is scheduler}
            more = scheduler.schedule(own, sum(chunk.num_logits for _, chunk in planned))
            if adp_group:
                more = [(s, replace(chunk, adp_group=adp_group)) for s, chunk in more]
            planned += more
        return planned

    def take_copies(self) -> list[Copy]:
        """Those that must come before the step."""
        copies = []
        for adp_group, scheduler in enumerate(self.schedulers):
            copies += [copy._replace(adp_group=adp_group) for copy in scheduler.pool.copies]
            scheduler.pool.copies.clear()
        return copies

    @property
    def has_disk_work(self) -> bool:
        return any(disk.has_work for disk in self.disks.values())

    def exchange_with_disk(self, executor: Executor, wake: Callable[[], None]) -> None:
        """Before a step is planned, and once all earlier ones have been launched."""

        def read(adp_group: int, block: int) -> list[object]:
            return executor.read_block(block, adp_group, self.take_copies())

        def write(adp_group: int, block: int, data: memoryview) -> None:
            executor.write_block(block, adp_group, data, self.take_copies())

        for adp_group, disk in self.disks.items():
            scheduler = self.schedulers[adp_group]
            if scheduler.waiting:
                disk.weights = executor.weights_digest()
            disk.save(tiers := scheduler.prefix_cache.tiers, partial(read, adp_group), wake)
            disk.restore(tiers, scheduler.pool, partial(write, adp_group))

    def flush_to_disk(self, executor: Executor) -> None:
        """Once no sequence is left."""
        for disk in self.disks.values():
            disk.flush(partial(self.exchange_with_disk, executor, lambda: None))
