"""The one forward function that every bucket compiles, and the batch that it takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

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
    picks: Any  # [picks] the tokens to sample from, then the ones that are scored
    pick_count: Any  # []


class BatchShape(NamedTuple):
    """The sizes of a batch that are the same in every bucket."""

    position_axes: int
    groups: int
    pages: int

    def pack(self, chunks: Sequence[Chunk], bucket: Bucket) -> Batch:
        tokens, rows, picks = bucket
        shapes = [
            (tokens,),
            (self.position_axes, tokens),
            (rows + 1,),
            (rows,),
            (self.groups, rows, self.pages),
            (picks,),
            (),
        ]
        batch = Batch(*(np.zeros(shape, np.int32) for shape in shapes))
        sampled: list[int] = []
        scored: list[int] = []
        end = 0
        for row, chunk in enumerate(chunks):
            start, end = end, end + len(chunk.tokens)
            batch.tokens[start:end] = chunk.tokens
            batch.positions[:, start:end] = np.arange(chunk.position, chunk.end)
            batch.starts[row + 1 :] = end
            batch.lengths[row] = chunk.end
            for table, blocks in zip(batch.tables, chunk.blocks, strict=True):
                table[row, : len(blocks)] = blocks
            if chunk.sampling:
                sampled.append(end - 1)
            if chunk.scored:
                scored += range(start, end)
        batch.pick_count[...] = len(sampled + scored)
        batch.picks[: batch.pick_count] = sampled + scored
        return batch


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
