"""Choosing which blocks of its context a token attends to. It is plain JAX on every back end.

A block is a few neighbouring tokens, and has one key for the index once it is complete. A page of
the KV cache is [blocks, dim]. What the unfinished block's key will be made of waits in a ring.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops import state_pages
from jaxinfer.ops.backend import Pages, StatePlace
from jaxinfer.ops.indices import divide
from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.quant.kv import PAGE_TOKENS

_TILE_TOKENS = 64
_SCORES_AT_ONCE = 2**26
_LEAST_SPAN, _MOST_SPAN = 256, 4096  # blocks


@partial(jax.jit, static_argnames=("size", "entries"))
def recent(
    x: Array, kv_cache: Array, pages: Pages, place: StatePlace, size: int, entries: int
) -> tuple[Array, Array]:
    """For each token, x at the `size` positions that end with its own. Also gives the KV cache.

    The ring is addressed by position, so a rejected draft is simply written over.
    """
    (tokens, width), pages = x.shape, pages._replace(is_trial=None)
    rings = state_pages.read(kv_cache, pages, place, entries * width).reshape(-1, entries, width)
    known = jnp.concatenate([x, rings.reshape(-1, width)])

    def at(rows: Array, positions: Array) -> Array:
        token = pages.starts[rows + 1] - (pages.lengths[rows] - positions)
        older = tokens + rows * entries + divide(positions, entries)[1]
        return known[jnp.where(token >= pages.starts[rows], token, older)]

    last = pages.lengths[:, None] - 1
    _, back = divide(last + entries - jnp.arange(entries), entries)
    rings = at(jnp.arange(len(rings))[:, None], last - back.astype(jnp.int32))
    rows, positions = pages.positions(tokens)
    found = at(rows[:, None], positions[:, None] + jnp.arange(1 - size, 1))
    return found, state_pages.write(kv_cache, pages, place, rings.reshape(len(rings), -1))


@jax.jit
def store(keys: Array, kv_cache: Array, pages: Pages) -> Array:
    """The key of each token that ends a block."""
    (_, each, dim), (rows, positions) = kv_cache.shape, pages.positions(len(keys))
    page, place = divide(positions, PAGE_TOKENS)
    block, within = divide(place, size := PAGE_TOKENS // each)
    ends = (within == size - 1) & (jnp.arange(len(keys)) < pages.starts[-1])
    lines = pages.table[rows, page].astype(jnp.uint32) * each + block
    lines = jnp.where(ends, lines, len(kv_cache) * each)
    bits = keys.astype(_floats(kv_cache)).view(kv_cache.dtype)
    return kv_cache.reshape(-1, dim).at[lines].set(bits, mode="drop").reshape(kv_cache.shape)


@partial(jax.jit, static_argnames="budget")
def choose(q: Array, weights: Array, kv_cache: Array, pages: Pages, budget: int) -> Array:
    """The positions of each token's best blocks, `budget` at most, then those after its last block,
    and then -1s. A block's score is the weighted sum of `relu(q @ key)` over the heads of q.
    """
    size, (_, positions) = PAGE_TOKENS // kv_cache.shape[1], pages.positions(len(q))
    complete = lax.div(seen := positions[:, None] + 1, size)
    most = min(budget, pages.table.shape[1] * PAGE_TOKENS) // size
    slots = jnp.arange((most + 1) * size - 1)
    best = _best_blocks(q, weights, complete[:, 0], kv_cache, pages, most)
    chosen = jnp.pad(best.repeat(size, axis=1), ((0, 0), (0, size - 1))) * size + lax.rem(
        slots, size
    )
    tail = slots + jnp.maximum(complete - most, 0) * size
    return jnp.where(
        slots < jnp.minimum(complete, most) * size, chosen, jnp.where(tail < seen, tail, -1)
    )


def _best_blocks(
    q: Array, weights: Array, complete: Array, kv_cache: Array, pages: Pages, most: int
) -> Array:
    """All tiles walk their contexts together, unless none has more blocks than are wanted."""
    (tokens, heads, dim), each = q.shape, kv_cache.shape[1]
    height = 1 if tokens <= len(pages.lengths) else min(tokens, _TILE_TOKENS)
    tiles = TokenTiles.cut(pages.starts, tokens, height)
    q, weights, complete = map(tiles.gather, (q, weights, complete))
    span = min(max(_LEAST_SPAN, _SCORES_AT_ONCE // (complete.size * heads)), _MOST_SPAN)
    span_pages = min(-(-span // each), pages.table.shape[1])
    span, exact = span_pages * each, "highest" if _floats(kv_cache) == "float32" else None

    def add_span(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        blocks = pages.table[tiles.run[:, None], index * span_pages + jnp.arange(span_pages)]
        keys = kv_cache[blocks].view(_floats(kv_cache)).astype(q.dtype).reshape(len(q), span, dim)
        matches = jax.nn.relu(jnp.einsum("nthd,nsd->nths", q, keys, precision=exact))
        scores, ids = (matches * weights[..., None]).sum(axis=2), index * span + jnp.arange(span)
        scores = jnp.where(ids < complete[..., None], jnp.nan_to_num(scores), -jnp.inf)
        scores, places = lax.top_k(jnp.concatenate([best[0], scores], axis=2), most)
        earlier = jnp.take_along_axis(best[1], jnp.minimum(places, most - 1), axis=2)
        return scores, jnp.where(places < most, earlier, index * span + places - most)

    shape, longest = (*complete.shape, most), complete.max()
    first = jnp.full(shape, -jnp.inf), jnp.broadcast_to(jnp.arange(most), shape)
    spans = jnp.where(longest > most, -(-longest // span), 0)
    best = lax.fori_loop(0, spans, add_span, first)[1]
    # In order where all are taken, so that a token's result does not depend on its batch.
    return tiles.join(jnp.where(complete[..., None] > most, best, first[1]))


def _floats(kv_cache: Array) -> str:
    return "float32" if kv_cache.dtype.itemsize == 4 else "bfloat16"
