"""Tensor parallelism: how a module's weights are cut among the ranks of a stage.

A module with weights is `Sharded` or `Replicated`, or else its network is refused. All ranks have
shards of one size, so some may hold padding, which is zeros.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from jaxinfer.layers.ranks import Ranks

PADDING = -1


@dataclass(frozen=True)
class Partition:
    total: int  # units of the axis, such as heads
    held: NDArray[Any]  # [ranks, size] the units that each rank has

    @classmethod
    def even(cls, total: int, ranks: int, multiple: int = 1) -> Self:
        size = -(-total // (ranks * multiple)) * multiple
        held = np.arange(ranks * size).reshape(ranks, size)
        return cls(total, np.where(held < total, held, PADDING))

    @classmethod
    def end_to_end(cls, parts: Sequence["Partition"]) -> Self:
        firsts = np.cumsum([0, *(part.total for part in parts)])
        held = [_shifted(part.held, first) for part, first in zip(parts, firsts, strict=False)]
        return cls(int(firsts[-1]), np.hstack(held))

    @property
    def size(self) -> int:
        return self.held.shape[1]

    def times(self, width: int) -> "Partition":
        """With each unit as so many smaller ones."""
        return Partition(self.total * width, nested(self.held, np.arange(width)[None], width))

    def in_each_of(self, groups: int) -> "Partition":
        """With every group of ranks sharing out the whole."""
        return Partition(self.total, np.tile(self.held, (groups, 1)))


def nested(outer: NDArray[Any], inner: NDArray[Any], width: int) -> NDArray[Any]:
    """For each rank, its `inner` places within each of its `outer` units of that width."""
    outer, inner = outer[:, :, None], inner[:, None, :]
    places = np.where((outer < 0) | (inner < 0), PADDING, outer * width + inner)
    return places.reshape(len(places), -1)


def _shifted(held: NDArray[Any], by: int) -> NDArray[Any]:
    return np.where(held < 0, PADDING, held + by)


def shard_heads(ranks: int, adp_groups: int, heads: int, keys: int) -> tuple[Partition, Partition]:
    """Neighbouring heads have a head of keys in common, and a rank needs it whole.

    If there are fewer of those than ranks, several ranks have the same one.
    """
    count, group = ranks // adp_groups, heads // keys
    copies = max(1, count // keys)
    taken = Partition.even(keys * copies, count).held
    key_heads = np.where(taken < 0, PADDING, taken // copies)
    within = Partition.even(group, copies).held[np.arange(count) % copies]
    shares = Partition(heads, nested(key_heads, within, group)), Partition(keys, key_heads)
    return shares[0].in_each_of(adp_groups), shares[1].in_each_of(adp_groups)


ShardSpec = dict[str, Partition]  # by the name of a logical axis. Other axes stay whole


class Sharder(Protocol):
    """What a module may know as it shards itself."""

    ranks: Ranks
    adp_groups: int  # groups of them that each have all heads

    def columns(self, matrix: Any, count: int) -> Partition:
        """The inputs of a module with a `weight`, among so many ranks, as it is best cut."""


class Sharded(nnx.Module):
    """It says how its weights are cut, and those of all modules within it."""

    @abstractmethod
    def shard(self, sharder: Sharder) -> ShardSpec:
        """Also shrinks its own sizes to those of one rank."""


class Replicated(nnx.Module):
    """Every rank has all of its own weights and `Linear`s. Other parts speak for themselves."""
