"""How plain JAX reads and writes the recurrent states that lie in a KV cache's pages."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxinfer.ops.backend import Pages, StatePlace
from jaxinfer.ops.indices import divide


def _blocks(pages: Pages, place: StatePlace, floats: int) -> Array:
    count = -(-floats // place.page_floats)
    return lax.dynamic_slice_in_dim(pages.table, place.first_page, count, axis=1)


def read(kv_cache: Array, pages: Pages, place: StatePlace, floats: int) -> Array:
    """[rows, floats], with zeros for a row that begins at position 0."""
    blocks = _blocks(pages, place, floats)
    # The barrier keeps XLA from reading and writing in one loop, which copies the KV cache.
    words = lax.optimization_barrier(kv_cache[blocks]).reshape(*blocks.shape, -1)
    states = words.view(jnp.float32)[..., : place.page_floats].reshape(len(blocks), -1)
    return jnp.where(pages.is_fresh[:, None], 0, states[:, :floats])


def write(kv_cache: Array, pages: Pages, place: StatePlace, states: Array) -> Array:
    """Trials, and rows without tokens, write nothing."""
    blocks = _blocks(pages, place, states.shape[1])
    writes = (jnp.diff(pages.starts) > 0) & (pages.trials == 0)
    blocks = jnp.where(writes[:, None], blocks, len(kv_cache)).ravel()
    states = jnp.pad(states, ((0, 0), (0, -states.shape[1] % place.page_floats)))
    words = states.reshape(len(blocks), place.page_floats).view(kv_cache.dtype)
    words = jnp.pad(words, ((0, 0), (0, kv_cache[0].size - words.shape[1])))
    return kv_cache.at[blocks].set(words.reshape(-1, *kv_cache.shape[1:]), mode="drop")


@dataclass(frozen=True)
class Ring:
    """A state that holds a row's latest vectors, each at its position modulo `entries`.

    Only the entries that change are touched, so XLA fuses a read into its user and writes in
    place. Floats lie in pieces that no page or entry splits, each as planes of the array's words.
    """

    pages: Pages
    place: StatePlace
    entries: int
    width: int

    def read(self, kv_cache: Array, rows: Array, positions: Array) -> Array:
        """[len(rows), width], with zeros before position 0."""
        planes, places = self._locate(kv_cache, rows, positions)
        bits = sum(
            planes[places[..., n]].astype(jnp.uint32) << shift
            for n, shift in enumerate(_shifts(kv_cache))
        )
        floats = lax.bitcast_convert_type(bits, jnp.float32).reshape(len(rows), -1)
        return jnp.where(positions[:, None] >= 0, floats, 0)

    def write(self, kv_cache: Array, x: Array, after: Array) -> Array:
        """The last vectors that each row has in x. Trials write nothing.

        `after` is what was made of the reads. Unless the write depends on it, XLA copies it all.
        """
        pages = self.pages
        rows, back = divide(jnp.arange(len(pages.lengths) * self.entries), self.entries)
        back = back.astype(jnp.int32)
        tokens = pages.starts[rows + 1] - 1 - back
        planes, places = self._locate(kv_cache, rows, pages.lengths[rows] - 1 - back)
        writes = (tokens >= pages.starts[rows]) & (pages.trials[rows] == 0)
        nowhere = len(planes) + jnp.arange(places.size, dtype="uint32") + (after[0, 0] > 0)
        places = jnp.where(writes[:, None, None], places, nowhere.reshape(places.shape))
        bits = x[tokens].view(jnp.uint32).reshape(*places.shape[:2], 1, -1)
        words = (bits >> _shifts(kv_cache)[:, None]).astype(kv_cache.dtype)
        return (
            planes.at[places].set(words, mode="drop", unique_indices=True).reshape(kv_cache.shape)
        )

    def _locate(self, kv_cache: Array, rows: Array, positions: Array) -> tuple[Array, Array]:
        """The KV cache as [planes, piece], and which hold those entries: [rows, pieces, words]."""
        words = len(_shifts(kv_cache))
        room = math.prod(kv_cache.shape[1:]) // words
        piece = math.gcd(self.width, self.place.page_floats, room)
        _, entry = divide(positions, self.entries)  # any will do before position 0
        pieces = (entry * (each := self.width // piece))[:, None] + jnp.arange(each, dtype="uint32")
        page, within = divide(pieces, self.place.page_floats // piece)
        blocks = self.pages.table[rows[:, None], jnp.uint32(self.place.first_page) + page]
        pieces = blocks.astype(jnp.uint32) * (room // piece) + within
        return kv_cache.reshape(-1, piece), pieces[..., None] * words + jnp.arange(
            words, dtype="uint32"
        )


def _shifts(kv_cache: Array) -> NDArray[np.uint32]:
    """Of each word of a float."""
    return np.arange(0, 32, 8 * kv_cache.dtype.itemsize, dtype=np.uint32)
