"""The grouping kernel's results, as tiles of tokens."""

from jax import Array

from jaxinfer.ops.tiles import TokenTiles, most_tiles
from jaxinfer.pallas_kernels.routing import group


def by_expert(ids: Array, experts: int, count: Array, height: int) -> TokenTiles:
    tiles = most_tiles(ids.size, experts, height)
    starts, run, sizes, tokens, places = group(ids, count, experts, tiles, height)
    return TokenTiles(starts, run, tokens.reshape(tiles, height), sizes, places.reshape(ids.shape))
