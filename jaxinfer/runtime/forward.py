"""The one forward function that every bucket compiles, and the batch that it takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.ops import Pages
from jaxinfer.runtime.chunks import Bucket, Chunk

if TYPE_CHECKING:
    from jaxinfer.models.family import LanguageModel


class Batch(NamedTuple):
    """Chunks laid end to end along one token axis, and padded to a bucket. All are int32."""

    tokens: Any  # [tokens]
    positions: Any  # [axes, tokens]
    starts: Any  # [rows + 1]
    lengths: Any  # [rows]
    sources: Any  # [rows] their lengths
    tables: Any  # [rows, pages] with those of all groups side by side
    is_trial: Any  # [rows]
    is_long: Any  # [rows]
    following: Any  # [rows]
    adp_groups: Any  # [rows]
    adapters: Any  # [tokens]
    is_seen: Any  # [tokens] 0 for text. For a frame's, 1 more than the later tokens that it sees
    logits_indices: Any  # [logits] the tokens whose logits are computed
    num_logits: Any  # []


class BatchShape(NamedTuple):
    """The sizes of a batch that are the same in every bucket."""

    position_axes: int
    pages: tuple[int, ...]  # of each group
    has_source: bool = False  # whose pages then come last
    has_long_rows: bool = False

    def pack(self, chunks: Sequence[Chunk], bucket: Bucket) -> NDArray[np.int32]:
        """The batch as one array, since each array costs a transfer."""
        flat = np.zeros(_places(self, bucket)[-1][0].stop, np.int32)
        if not chunks:
            return flat
        batch, rows = self.unpack(flat, bucket), len(chunks)
        counts = np.array([len(chunk.tokens) for chunk in chunks])
        firsts = np.array([chunk.position for chunk in chunks])
        ends = counts.cumsum()
        tokens = ends[-1]
        batch.tokens[:tokens] = [token for chunk in chunks for token in chunk.tokens]
        batch.positions[:, :tokens] = _ranges(firsts + [chunk.shift for chunk in chunks], counts)
        batch.adapters[:tokens] = np.repeat([chunk.adapter for chunk in chunks], counts)
        batch.starts[1 : rows + 1], batch.starts[rows + 1 :] = ends, tokens
        batch.lengths[:rows] = firsts + counts
        batch.is_trial[:rows] = [chunk.drafts > 0 for chunk in chunks]
        batch.following[:rows] = [chunk.following for chunk in chunks]
        batch.adp_groups[:rows] = [chunk.adp_group for chunk in chunks]
        batch.adp_groups[rows:] = chunks[-1].adp_group
        if self.has_long_rows:
            batch.is_long[:rows] = [chunk.is_long for chunk in chunks]
        if self.has_source:
            batch.sources[:rows] = [chunk.source.length if chunk.source else 0 for chunk in chunks]
        wanted = np.array([chunk.num_logits for chunk in chunks])
        indices = _ranges(ends - wanted - [chunk.trailing for chunk in chunks], wanted)
        batch.logits_indices[: len(indices)], batch.num_logits[...] = indices, len(indices)
        self._place_tables(chunks, batch.tables)
        for row, chunk in enumerate(chunks):
            if chunk.positions is not None:
                batch.positions[:, batch.starts[row] : ends[row]] = chunk.positions
            for placeholder in chunk.placeholders:
                later = np.arange(len(placeholder.at))[::-1] * placeholder.frame.is_whole
                batch.is_seen[batch.starts[row] + placeholder.at] = 1 + later
        return flat

    def _place_tables(self, chunks: Sequence[Chunk], padded: NDArray[np.int32]) -> None:
        """Any block will do for a page that is gone."""
        tables = [table for chunk in chunks for table in chunk.blocks]
        blocks = np.fromiter(chain.from_iterable(tables), np.int32)
        widths = np.array(self.pages * len(chunks))
        places = _ranges(widths.cumsum() - widths, np.fromiter(map(len, tables), int))
        padded.reshape(-1)[places] = np.maximum(blocks, 0)

    def unpack(self, flat: Any, bucket: Bucket) -> Batch:
        return Batch(*[flat[place].reshape(shape) for place, shape in _places(self, bucket)])

    def pages_of(self, batch: Batch) -> list[Pages]:
        edges = pairwise(accumulate(self.pages, initial=0))
        tables = (batch.tables[:, a:b] for a, b in edges)
        *own, last = (Pages(batch.starts, batch.lengths, table, batch.is_trial) for table in tables)
        return [*own, last._replace(lengths=batch.sources) if self.has_source else last]


def _ranges(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """So many consecutive numbers from each start, end to end."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) + (starts + counts - ends).repeat(counts)


@cache
def _places(fixed: BatchShape, bucket: Bucket) -> list[tuple[slice, tuple[int, ...]]]:
    tokens, rows, logits, *_ = bucket
    shapes = Batch(
        (tokens,),
        (fixed.position_axes, tokens),
        (rows + 1,),
        (rows,),
        (rows,),
        (rows, sum(fixed.pages)),
        (rows,),
        (rows,),
        (rows,),
        (rows,),
        (tokens,),
        (tokens,),
        (logits,),
        (),
    )
    edges = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [(slice(*edge), shape) for edge, shape in zip(edges, shapes, strict=True)]


def resolve(tokens: Array, sampled: Array) -> Array:
    """Fills in each `sampled_token`."""
    return jnp.where(tokens < 0, sampled[jnp.maximum(-1 - tokens, 0)], tokens)


def forward(
    model: LanguageModel, ids: Array, staged: Array | None, batch: Batch, step: ForwardContext
) -> tuple[Array, list[Array]]:
    """Updates the step's cache. Gives logits [rows, vocabulary], and the embeddings followed by
    each layer's output.

    `staged` has the towers' outputs by token.
    """
    x, step = model.embed(ids, step), replace(step, ids=jnp.where(batch.is_seen > 0, -1, ids))
    if staged is not None:
        is_seen = batch.is_seen[:, None] > 0
        seen, *deep = (jnp.where(is_seen, out, 0) for out in staged[: len(ids)].swapaxes(0, 1))
        x, step = jnp.where(is_seen, seen, x), replace(step, additions=deep)
        step = replace(step, ahead=jnp.maximum(batch.is_seen - 1, 0))
    outputs = model(x, batch.positions, step)
    head = replace(step, count=batch.num_logits, adapters=None)
    return model.logits(outputs[-1][batch.logits_indices], head), [x, *outputs]


def hidden_states(
    model: LanguageModel, states: list[Array], batch: Batch, step: ForwardContext
) -> Array:
    """[rows, layers + 1, width], from what `forward` gives. The last layer's is normed."""
    embedded, *between, last = states
    first = model.with_positions(embedded, batch.positions, step)
    normed = step.ops.evaluate(model.normed(last, step), step.count)
    return jnp.stack([its[batch.logits_indices] for its in (first, *between, normed)], axis=1)
