"""Paged attention in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops import kv_records
from jaxinfer.ops.backend import Attending, Pages
from jaxinfer.ops.query_tiles import QueryTiles
from jaxinfer.quant.kv import PAGE_TOKENS

_PAGES_AT_ONCE = 4
_TILE_QUERIES = 256


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    """With float32 sums. XLA:CPU lacks some bfloat16 products, so there the operands widen."""
    times = partial(jnp.einsum, subscripts, precision="highest", preferred_element_type="float32")
    return lax.platform_dependent(
        a, b, default=times, cpu=lambda a, b: times(a.astype("float32"), b.astype("float32"))
    )


@partial(jax.jit, static_argnames=("how", "operands"))
def attend_pages(q: Array, arena: Array, pages: Pages, how: Attending, operands: str) -> Array:
    """All tiles walk their contexts together, with an online softmax."""
    q = kv_records.rotate_queries(how.format, q).astype(operands)
    most = min(_TILE_QUERIES, q.size // q.shape[-1])
    tiles = QueryTiles.cut(q, pages, arena.shape[1], most, causal=how.causal)
    count, kv_heads, height, dim = tiles.queries.shape
    position = (tiles.first[:, None] + jnp.arange(height)) // tiles.group
    span, window = _PAGES_AT_ONCE * PAGE_TOKENS, how.window or 2**30

    def add_span(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = state
        blocks = pages.table[
            tiles.row[:, None], index * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE)
        ]
        records = arena[blocks].transpose(0, 2, 1, 4, 3, 5)
        records = records.reshape(count, kv_heads, span, *records.shape[-2:])
        key_position = index * span + jnp.arange(span)
        is_held = (key_position < tiles.seen[:, None]) & (key_position > position[:, :1] - window)
        records = jnp.where(is_held[:, None, :, None, None], records, 0)  # as 0 * NaN is NaN
        keys, values = (x.astype(operands) for x in kv_records.decode(how.format, records, dim))

        scores = _einsum("nhqd,nhsd->nhqs", tiles.queries, keys) * how.scale
        if how.soft_cap:
            scores = how.soft_cap * jnp.tanh(scores / how.soft_cap)
        distance = position[:, None, :, None] - key_position
        visible = (distance >= 0 if how.causal else is_held[:, None, None]) & (distance < window)
        scores = jnp.where(visible, scores, -jnp.inf)
        raised = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, shrink = jnp.exp(scores - raised), jnp.exp(peak - raised)
        return (
            raised,
            total * shrink + weights.sum(axis=-1, keepdims=True),
            sums * shrink + _einsum("nhqs,nhsd->nhqd", weights.astype(operands), values),
        )

    # The zeros depend on q, or XLA would make every layer's before the first layer runs.
    zeros = jnp.where(jnp.isfinite(tiles.queries), 0.0, tiles.queries).astype(jnp.float32)
    start = (zeros[..., :1] - 1e30, zeros[..., :1], zeros)
    _, total, sums = lax.fori_loop(0, -(-tiles.seen.max() // span), add_span, start)
    return kv_records.rotate_back(how.format, tiles.join(sums / total))


def score_pages(q: Array, arena: Array, pages: Pages, how: Attending) -> Array:
    """A row at a time, as the keys of all together could be as large as the pool."""
    (tokens, heads, dim), kv_heads = q.shape, arena.shape[1]
    q = kv_records.rotate_queries(how.format, q).reshape(tokens, kv_heads, -1, dim) * how.scale
    owners = pages.rows_of(jnp.arange(tokens))[:, None, None]

    def add_row(row: Array, scores: Array) -> Array:
        records = arena[pages.table[row]].transpose(1, 0, 3, 2, 4)
        keys = kv_records.decode(how.format, records, dim)[0].astype(q.dtype)
        own = _einsum("thgd,hpsd->thgps", q, keys).reshape(scores.shape)
        return jnp.where(owners == row, own, scores)

    unset = jnp.zeros((tokens, heads, pages.table.shape[1] * PAGE_TOKENS))
    scores = lax.fori_loop(0, len(pages.table), add_row, unset)
    return how.soft_cap * jnp.tanh(scores / how.soft_cap) if how.soft_cap else scores
