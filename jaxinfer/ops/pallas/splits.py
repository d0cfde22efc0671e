"""Cutting a step's attention into blocks of even work, by the contexts' real lengths.

The cut depends on no layer, so XLA works it out once for all that share a table of pages.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.backend import AttentionParams, Deferred, Pages
from jaxinfer.ops.pallas.tuning import Tuning
from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.pallas_kernels.attention import HEIGHT, PAGE, Split
from jaxinfer.pallas_kernels.rows import STRIP


class Splits(NamedTuple):
    work: Array  # the fields of `Split`, by split
    places: Array  # [3, tokens] its first split, how many it has, and the height of its first head

    @staticmethod
    def cut(
        pages: Pages, tokens: int, heads: int, group: int, params: AttentionParams, tuning: Tuning
    ) -> "Splits":
        """A tile of queries gets splits by its share of all the pages that the step reads."""
        each = HEIGHT // group  # tokens in a tile
        tiles = TokenTiles.cut(pages.starts, tokens, each)
        token, length = tiles.tokens[:, 0], pages.lengths[tiles.run]
        position = length - (pages.starts[tiles.run + 1] - token)
        seen = position + tiles.sizes if params.causal else length
        if params.ahead is not None:
            seen = jnp.minimum(seen, position + tiles.sizes + params.ahead)
        if pages.ahead is not None:
            seen += pages.ahead[token + jnp.maximum(tiles.sizes - 1, 0)]
        begin = jnp.maximum(position + 1 - params.window, 0) // PAGE if params.window else 0 * seen
        is_real = tiles.sizes > 0
        read = jnp.where(is_real, -(-seen // PAGE) - begin, 0)

        spare = tuning.attention_splits(heads // group)
        share = jnp.minimum(read * spare // jnp.maximum(read.sum(), 1), read // tuning.split_pages)
        counts = jnp.where(is_real, jnp.maximum(share, 1), 0)
        ends = jnp.cumsum(counts)
        split = jnp.arange(len(counts) + spare)
        tile = (split[:, None] >= ends[:-1]).sum(axis=1)
        nth, among = split - (ends - counts)[tile], jnp.maximum(counts[tile], 1)
        first, end = (read[tile] * n // among for n in (nth, nth + 1))
        pages_read = jnp.where(split < ends[-1], end - first, 0)
        of_tile = tiles.run[tile], token[tile], tiles.sizes[tile], position[tile], seen[tile]
        work = Split(*of_tile, begin[tile] + first, pages_read)

        own, within = jnp.divmod(tiles.places, each)
        places = jnp.stack([(ends - counts)[own], counts[own], within * group])
        return Splits(jnp.stack(work), places)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unmerged(Deferred):
    """What the attention kernel gives. It stands for [tokens, heads * dim]."""

    mixed: Array  # [splits, head groups, HEIGHT, dim]
    log_totals: Array  # [splits, head groups, HEIGHT]
    places: Array  # as in `Splits`
    count: Array  # of the tokens that are not padding
    group: int = field(metadata={"static": True})
    gates: Array | None = None  # [tokens, ...], which begins with each head's queries and gates

    @property
    def shape(self) -> tuple[int, int]:
        return self.places.shape[1], self.mixed.shape[1] * self.group * self.mixed.shape[3]

    @property
    def fills_strips(self) -> bool:
        """Whether the rows kernel can merge it."""
        return not self.group * self.mixed.shape[3] % STRIP

    def merged(self) -> Array:
        """In plain JAX, which sums each tile's splits and then finds each token."""
        first, counts, height = self.places
        splits, is_real = jnp.arange(len(self.mixed)), jnp.arange(len(first)) < self.count
        is_own = is_real & (first <= splits[:, None]) & (splits[:, None] < first + counts)
        leader = jnp.where(is_own, first, len(splits)).min(axis=1)  # of each one's tile
        logs = self.log_totals[..., None]
        shares = lax.exp2(logs - jax.ops.segment_max(logs, leader, len(splits))[leader])
        sums, totals = (
            jax.ops.segment_sum(x, leader, len(splits)) for x in (shares * self.mixed, shares)
        )
        own = (sums / totals)[first[:, None], :, height[:, None] + jnp.arange(self.group)]
        own = own.swapaxes(1, 2).reshape(len(own), -1, own.shape[3])
        if self.gates is not None:
            gates = self.gates[:, : 2 * self.shape[1]].reshape(*own.shape[:2], 2, -1)[:, :, 1]
            own *= jax.nn.sigmoid(gates.astype(own.dtype))
        return own.reshape(self.shape)
