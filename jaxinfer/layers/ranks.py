"""Tensor, expert and pipeline parallelism: the ranks of one model, and their collectives.

All run the same program. They form `pp` stages of `tp` ranks. A stage has a run of the layers, and
each of its ranks has a shard of every one. Between layers, each has the whole hidden state.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

AXES = PP_AXIS, TP_AXIS = "pp", "tp"


@dataclass(frozen=True)
class Ranks:
    tp: int = 1
    ep: int = 1  # of a stage's ranks, so many groups have different experts
    adp: int = 1  # and so many have the caches of different requests
    pp: int = 1
    layers: int = 1
    exchanged: str = "float32"  # the type in which an `all_reduce` is sent and summed

    @property
    def count(self) -> int:
        return self.pp * self.tp

    def stage_of(self, layer: int) -> int:
        return layer * self.pp // self.layers

    def group(self, groups: int) -> Any:
        """Which this rank is in, if its stage is cut into so many."""
        return lax.div(lax.axis_index(TP_AXIS), self.tp // groups) if groups > 1 else 0

    def all_reduce(self, x: Array) -> Array:
        """Over the ranks of a stage, as are the next three."""
        return lax.psum(x.astype(self.exchanged), TP_AXIS).astype(x.dtype) if self.tp > 1 else x

    def exact_sum(self, x: Array) -> Array:
        return lax.psum(x, TP_AXIS) if self.tp > 1 else x

    def all_gather(self, x: Array) -> Array:
        return lax.all_gather(x, TP_AXIS, axis=1, tiled=True) if self.tp > 1 else x

    def all_max(self, tokens: Array) -> Array:
        """Where rounding might lead two ranks to different ones."""
        return lax.pmax(tokens, TP_AXIS) if self.tp > 1 else tokens

    def is_stage(self, stage: int) -> Array:
        return lax.axis_index(PP_AXIS) == stage

    def send_to_next(self, x: Array, stage: int) -> Array:
        """From that stage to the next."""
        return lax.ppermute(x, PP_AXIS, [(stage, (stage + 1) % self.pp)])

    def broadcast(self, x: Array, stage: int) -> Array:
        return lax.psum(jnp.where(self.is_stage(stage), x, 0), PP_AXIS)


SINGLE_RANK = Ranks()
