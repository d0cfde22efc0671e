"""The grouping kernel's results, as tiles of tokens."""

import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.token_tiles import TokenTiles, most_tiles
from jaxinfer.pallas_kernels.routing import group


def by_expert(ids: Array, experts: int, count: Array, height: int) -> TokenTiles:
    tiles = most_tiles(ids.size, experts, height)
    starts, run, sizes, tokens, places = group(ids, count, experts, tiles, height)
    is_real = jnp.arange(height) < sizes[:, None]
    return TokenTiles(
        starts, run, tokens.reshape(tiles, height), is_real, places.reshape(ids.shape)
    )
