"""The statistics that an engine reports."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass
class Counters:
    """Totals since the start."""

    steps: int = 0
    rows: int = 0  # sequences, summed over steps
    prefill_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Usage(NamedTuple):
    running: int
    waiting: int
    blocks: int = 0
    used: int = 0
    kept: int = 0  # only for reuse
    host_blocks: int = 0
    host_used: int = 0
    restored: int = 0  # since the start, as is the next
    preemptions: int = 0
    disk_restored: int = 0
    disk_errors: int = 0
    disk_bytes: int = 0

    @property
    def used_share(self) -> float:
        return _share(self.used, self.blocks)

    @property
    def kept_share(self) -> float:
        return _share(self.kept, self.blocks)

    @property
    def host_share(self) -> float:
        return _share(self.host_used, self.host_blocks)


def _share(part: int, blocks: int) -> float:
    """There may be no host tier, and a conformer has no pool."""
    return part / (blocks or 1)


class EngineStats(Protocol):
    @property
    def stopped(self) -> str | None:
        """Why, once it has."""

    @property
    def counters(self) -> Counters:
        """A copy."""

    @property
    def usage(self) -> Usage: ...
