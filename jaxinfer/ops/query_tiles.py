"""Cutting a ragged batch's queries into tiles of equal height, each within one row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.backend import Pages


class QueryTiles(NamedTuple):
    """For each KV head, a row's queries go token by token, and within a token head by head."""

    queries: Array  # [tiles, kv_heads, height, dim]
    row: Array  # [tiles]
    first: Array  # [tiles] the query at height h is at position (first + h) // group
    seen: Array  # [tiles] the keys that the tile's last query sees; 0 for a tile of padding
    places: Array  # [tokens, group] where each query went, along tiles and heights

    @staticmethod
    def cut(q: Array, pages: Pages, kv_heads: int, most: int, *, causal: bool) -> "QueryTiles":
        """Tiles are `most` queries high, or in a decode bucket just enough for one token."""
        (tokens, heads, dim), rows = q.shape, len(pages.lengths)
        group = heads // kv_heads
        height = min(most, group + -group % 8) if tokens <= rows else most
        count = min(tokens * -(-group // height), tokens * group // height + rows)
        starts, new = pages.starts * group, jnp.diff(pages.starts) * group
        tiled = pages._replace(starts=jnp.pad(jnp.cumsum(-(-new // height)), (1, 0)))

        tile = jnp.arange(count)
        row = tiled.rows_of(tile)
        offset = (tile - tiled.starts[row]) * height
        first = pages.lengths[row] * group - new[row] + offset
        seen = pages.lengths[row]
        if causal:
            seen = jnp.minimum((first + height - 1) // group + 1, seen)
        flat = q.reshape(tokens, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
        queries = flat[:, (starts[row] + offset)[:, None] + jnp.arange(height)].swapaxes(0, 1)

        owner = pages.rows_of(jnp.arange(tokens))[:, None]
        index = jnp.arange(tokens * group).reshape(tokens, group)
        places = tiled.starts[owner] * height + index - starts[owner]
        return QueryTiles(queries, row, first, jnp.where(tile < tiled.starts[-1], seen, 0), places)

    @property
    def group(self) -> int:
        return self.places.shape[1]

    def join(self, results: Array) -> Array:
        """From the shape of `queries` back to [tokens, heads, dim]."""
        _, kv_heads, _, dim = results.shape
        flat = results.swapaxes(0, 1).reshape(kv_heads, -1, dim)
        return flat[:, self.places].swapaxes(0, 1).reshape(len(self.places), -1, dim)
