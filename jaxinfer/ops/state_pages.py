"""How plain JAX reads and writes the recurrent states that lie in an arena's pages."""

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.backend import Pages, StatePlace


def _blocks(pages: Pages, place: StatePlace, floats: int) -> Array:
    return pages.table[:, place.first_page : place.first_page - (-floats // place.page_floats)]


def read(arena: Array, pages: Pages, place: StatePlace, floats: int) -> Array:
    """[rows, floats], with zeros for a row that begins at position 0."""
    blocks = _blocks(pages, place, floats)
    # The barrier keeps XLA from reading and writing in one loop, which copies the arena.
    words = lax.optimization_barrier(arena[blocks]).reshape(*blocks.shape, -1)
    states = words.view(jnp.float32)[..., : place.page_floats].reshape(len(blocks), -1)
    return jnp.where(pages.is_fresh[:, None], 0, states[:, :floats])


def write(arena: Array, pages: Pages, place: StatePlace, states: Array) -> Array:
    """Trials, and rows without tokens, write nothing."""
    blocks = _blocks(pages, place, states.shape[1])
    writes = (jnp.diff(pages.starts) > 0) & (pages.trials == 0)
    blocks = jnp.where(writes[:, None], blocks, len(arena)).ravel()
    states = jnp.pad(states, ((0, 0), (0, -states.shape[1] % place.page_floats)))
    words = states.reshape(len(blocks), place.page_floats).view(arena.dtype)
    words = jnp.pad(words, ((0, 0), (0, arena[0].size - words.shape[1])))
    return arena.at[blocks].set(words.reshape(-1, *arena.shape[1:]), mode="drop")
