"""Bringing a batch into the shapes that the delta rule's kernels take."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.ops.backend import DeltaHeads, Pages, StatePlace
from jaxinfer.ops.reference_recurrence import Chunks, split_heads
from jaxinfer.ops.token_tiles import TokenTiles
from jaxinfer.pallas_kernels import delta_rule as kernels
from jaxinfer.pallas_kernels.delta_rule import CHUNK, KEY_DIMS, STRIP, States
from jaxinfer.pallas_kernels.fields import LANES


def why_not(heads: DeltaHeads, page_floats: int) -> str | None:
    if heads.key_dim not in KEY_DIMS or heads.value_dim % STRIP:
        return f"the kernel takes keys of 64 or 128 and values in 64s, not {heads[2:4]}"
    if page_floats % (STRIP * heads.key_dim):
        return "a page of this model's KV is too small for a strip of its state"
    return None


@partial(jax.jit, static_argnames=("heads", "place"))
def delta_rule(
    qkv: Array,
    log_decay: Array,
    beta: Array,
    heads: DeltaHeads,
    arena: Array,
    pages: Pages,
    place: StatePlace,
) -> tuple[Array, Array]:
    states = _states(heads, arena, pages, place)
    if len(qkv) <= len(pages.lengths) + CHUNK:  # as in decoding, and in verifying drafts
        given = *split_heads(qkv, heads), jnp.exp(jnp.atleast_3d(log_decay)), beta
        out, words = kernels.token_by_token(states, *given)
        return out, words.reshape(arena.shape)
    tiles = TokenTiles.cut(pages.starts, len(qkv), CHUNK)
    c = Chunks.of(qkv, log_decay, beta, tiles, heads)
    probes = jnp.concatenate([c.erasing, c.queries, c.keys], axis=2)
    states = states._replace(starts=tiles.starts)
    out, words = kernels.chunk_by_chunk(states, c.values.mT, probes, c.mixing, c.kept)
    return tiles.join(out.transpose(0, 3, 1, 2)), words.reshape(arena.shape)


def _states(heads: DeltaHeads, arena: Array, pages: Pages, place: StatePlace) -> States:
    strips = np.arange(heads.values * heads.value_dim // STRIP).reshape(heads.values, -1)
    page, nth = np.divmod(strips, place.page_floats // (STRIP * heads.key_dim))
    tiles = arena.reshape(-1, STRIP, LANES)
    blocks = pages.table[:, place.first_page + page]
    firsts = blocks * (len(tiles) // len(arena)) + nth * (2 * heads.key_dim // LANES)
    is_fresh = pages.is_fresh.astype(jnp.int32)
    return States(heads.key_dim, tiles, firsts, pages.starts, is_fresh, pages.trials)
