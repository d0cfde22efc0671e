"""Planning one step with several schedulers. With `adp`, each has the pool of a group of ranks."""

from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Many
from dataclasses import replace

from jaxinfer.engine.scheduler import Planned, Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.runtime.chunks import Copy


class AttentionGroups:
    def __init__(self, schedulers: Many[Scheduler]) -> None:
        self.schedulers = schedulers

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
