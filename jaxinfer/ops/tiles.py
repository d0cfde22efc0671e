"""Cutting a ragged batch's tokens or queries into tiles of equal height, each within one row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.backend import Pages
from jaxinfer.ops.indices import divide


class TokenTiles(NamedTuple):
    """`run`, `tokens` and `places` are in range even for padding, so kernels may index by them."""

    starts: Array  # [runs + 1] run i has the tiles from starts[i] up to starts[i + 1]
    run: Array  # [tiles]
    tokens: Array  # [tiles, height]
    sizes: Array  # [tiles] how many of those are not padding
    places: Array  # [tokens] where each went, along tiles and heights

    @staticmethod
    def cut(starts: Array, tokens: int, height: int, least: int = 1) -> "TokenTiles":
        """Run i has the tokens from `starts[i]` up to `starts[i + 1]`. A run with fewer than
        `least` gets no tiles, and its tokens' places mean nothing."""
        count, sizes = most_tiles(tokens, len(starts) - 1, height, least), jnp.diff(starts)
        needed = lax.div(sizes + height - 1, height)
        tiled = jnp.pad(jnp.cumsum(jnp.where(sizes < least, 0, needed)), (1, 0))
        run, owner = _owners(tiled, count), _owners(starts, tokens)
        first = starts[run] + (jnp.arange(count) - tiled[run]) * height
        taken = first[:, None] + jnp.arange(height)
        places = tiled[owner] * height + jnp.arange(tokens) - starts[owner]
        sizes, last = (starts[run + 1] - first).clip(0, height), count * height - 1
        return TokenTiles(tiled, run, taken.clip(max=tokens - 1), sizes, places.clip(max=last))

    @property
    def is_real(self) -> Array:
        return jnp.arange(self.tokens.shape[1]) < self.sizes[:, None]

    def gather(self, x: Array) -> Array:
        """[tokens, ...] to [tiles, height, ...], padded with zeros."""
        return jnp.where(jnp.expand_dims(self.is_real, range(2, x.ndim + 1)), x[self.tokens], 0)

    def join(self, tiled: Array) -> Array:
        return tiled.reshape(-1, *tiled.shape[2:])[self.places]


def most_tiles(tokens: int, runs: int, height: int, least: int = 1) -> int:
    """The emptiest tiles are those of a run of `least` tokens, or of one more than a tile's."""
    return min(tokens // min(least, (height + 1) // 2), tokens // height + runs)


def _owners(starts: Array, count: int) -> Array:
    return (jnp.arange(count)[:, None] >= starts[None, 1:-1]).sum(axis=1)


def by_expert(ids: Array, experts: int, count: Array, height: int) -> TokenTiles:
    """A run for each expert. `places` has the shape of ids [tokens, chosen]."""
    keys = jnp.where(jnp.arange(len(ids))[:, None] < count, ids, experts).ravel()
    order = jnp.argsort(keys)
    starts = (keys < jnp.arange(experts + 1)[:, None]).sum(axis=1)
    tiles = TokenTiles.cut(starts, keys.size, height)
    places = jnp.zeros_like(order).at[order].set(tiles.places, unique_indices=True)
    return tiles._replace(
        tokens=order[tiles.tokens] // ids.shape[1], places=places.reshape(ids.shape)
    )


class QueryTiles(NamedTuple):
    """For each KV head, a row's queries go token by token, and within a token head by head."""

    queries: Array  # [tiles, height] that are in each, of a KV head's
    row: Array  # [tiles]
    first: Array  # [tiles] the query at height h is at position (first + h) // group
    seen: Array  # [tiles] the keys that the tile's last query sees
    is_real: Array  # [tiles] of which padding comes last
    places: Array  # [tokens, group] where each query went, along tiles and heights

    @staticmethod
    def cut(q: Array, pages: Pages, kv_heads: int, most: int, *, causal: bool) -> "QueryTiles":
        """Tiles are `most` queries high, or in a decode bucket just enough for one token."""
        (tokens, heads, _), rows = q.shape, len(pages.lengths)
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
        queries = (starts[row] + offset)[:, None] + jnp.arange(height)

        owner = pages.rows_of(jnp.arange(tokens))[:, None]
        index = jnp.arange(tokens * group).reshape(tokens, group)
        places = tiled.starts[owner] * height + index - starts[owner]
        return QueryTiles(queries, row, first, seen, tile < tiled.starts[-1], places)

    @property
    def group(self) -> int:
        return self.places.shape[1]

    def gather(self, q: Array, tiles: Array) -> Array:
        """Those tiles of q [tokens, heads, dim], as [tiles, kv_heads, height, dim]."""
        token, member = divide(self.queries[tiles], self.group)
        grouped = q.reshape(len(q), -1, self.group, q.shape[2])
        return grouped[token, :, member].swapaxes(1, 2)

    def spread(self, by_token: Array, count: Array) -> Array:
        """[tiles, height], with each query's token's number, and zeros for padding."""
        tiles, height = self.queries.shape
        is_real = jnp.arange(len(by_token))[:, None] < count
        places, zeros = (
            jnp.where(is_real, self.places, tiles * height),
            jnp.zeros(tiles * height, int),
        )
        return zeros.at[places].set(by_token[:, None], mode="drop").reshape(tiles, height)

    def join(self, results: Array) -> Array:
        """From [tiles, kv_heads, height, dim] back to [tokens, heads, dim]."""
        _, kv_heads, _, dim = results.shape
        flat = results.swapaxes(0, 1).reshape(kv_heads, -1, dim)
        return flat[:, self.places].swapaxes(0, 1).reshape(len(self.places), -1, dim)
