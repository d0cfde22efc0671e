"""The one forward function that every bucket compiles, and the batch that it takes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.step import Cache, Step
from jaxinfer.models import LanguageModel
from jaxinfer.ops import Backend, Pages
from jaxinfer.runtime.work import Bucket, Chunk


class Batch(NamedTuple):
    """Chunks laid end to end along one token axis, and padded to a bucket. All are int32."""

    tokens: Any  # [tokens]
    positions: Any  # [axes, tokens]
    starts: Any  # [rows + 1]
    lengths: Any  # [rows]
    tables: Any  # [groups, rows, pages]
    picks: Any  # [picks] the tokens whose logits are computed
    pick_count: Any  # []


class BatchShape(NamedTuple):
    """The sizes of a batch that are the same in every bucket."""

    position_axes: int
    groups: int
    pages: int

    def pack(self, chunks: Sequence[Chunk], bucket: Bucket) -> NDArray[np.int32]:
        """The batch as one array, since each array costs a transfer."""
        flat = np.zeros(_places(self, bucket)[-1][0].stop, np.int32)
        batch = self.unpack(flat, bucket)
        picks: list[int] = []
        end = 0
        for row, chunk in enumerate(chunks):
            start, end = end, end + len(chunk.tokens)
            batch.tokens[start:end] = chunk.tokens
            batch.positions[:, start:end] = np.arange(chunk.position, chunk.end)
            batch.starts[row + 1 :] = end
            batch.lengths[row] = chunk.end
            for group, blocks in enumerate(chunk.blocks):
                batch.tables[group, row, : len(blocks)] = blocks
            picks += range(end - chunk.picks, end)
        batch.pick_count[...] = len(picks)
        batch.picks[: len(picks)] = picks
        return flat

    def unpack(self, flat: Any, bucket: Bucket) -> Batch:
        return Batch(*[flat[place].reshape(shape) for place, shape in _places(self, bucket)])


@cache
def _places(fixed: BatchShape, bucket: Bucket) -> list[tuple[slice, tuple[int, ...]]]:
    tokens, rows, picks = bucket
    shapes = Batch(
        (tokens,),
        (fixed.position_axes, tokens),
        (rows + 1,),
        (rows,),
        (fixed.groups, rows, fixed.pages),
        (picks,),
        (),
    )
    edges = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [(slice(*edge), shape) for edge, shape in zip(edges, shapes, strict=True)]


def forward(
    model: LanguageModel,
    ops: Backend,
    layout: CacheLayout,
    arenas: list[Array],
    batch: Batch,
    sampled: Array,
) -> tuple[list[Array], Array]:
    """Gives the updated arenas, and logits [picks, vocabulary]. `sampled` is the last step's."""
    pages = [Pages(batch.starts, batch.lengths, table) for table in batch.tables]
    step = Step(ops, batch.starts[-1], Cache(layout, list(arenas), pages))
    ids = jnp.where(batch.tokens < 0, sampled[jnp.maximum(-1 - batch.tokens, 0)], batch.tokens)
    hidden = model(model.embed(ids, step), batch.positions, step)
    logits = model.logits(hidden[batch.picks], replace(step, count=batch.pick_count))
    return step.cache.arenas, logits
