"""Paged attention in plain JAX."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops import kv_records
from jaxinfer.ops.backend import AttentionParams, Pages
from jaxinfer.ops.indices import divide
from jaxinfer.ops.tiles import QueryTiles
from jaxinfer.quant.kv import PAGE_TOKENS

_PAGES_AT_ONCE = 4
_TILE_QUERIES = 256
_GATHERED_AT_ONCE = 2**17  # records, by all tokens together


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    """With float32 sums. XLA:CPU lacks some bfloat16 products, so there the operands widen."""
    times = partial(jnp.einsum, subscripts, precision="highest", preferred_element_type="float32")
    return lax.platform_dependent(
        a, b, default=times, cpu=lambda a, b: times(a.astype("float32"), b.astype("float32"))
    )


@partial(jax.jit, static_argnames=("params", "operands"))
def paged_attention(
    q: Array, kv_cache: Array, pages: Pages, params: AttentionParams, operands: str
) -> Array:
    """All tiles walk their contexts together."""
    q = kv_records.rotate_queries(params.format, q).astype(operands)
    most = min(_TILE_QUERIES, q.size // q.shape[-1])
    tiles = QueryTiles.cut(q, pages, kv_cache.shape[1], most, causal=params.causal)
    count, kv_heads, height, dim = tiles.queries.shape
    position = (tiles.first[:, None] + jnp.arange(height)) // tiles.group
    span, window = _PAGES_AT_ONCE * PAGE_TOKENS, params.window or 2**30

    def read_span(index: Array) -> tuple[Array, Array]:
        blocks = pages.table[
            tiles.row[:, None], index * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE)
        ]
        records = kv_cache[blocks].transpose(0, 2, 1, 4, 3, 5)
        records = records.reshape(count, kv_heads, span, *records.shape[-2:])
        key_position = index * span + jnp.arange(span)
        is_held = (key_position < tiles.seen[:, None]) & (key_position > position[:, :1] - window)
        records = jnp.where(is_held[:, None, :, None, None], records, 0)  # as 0 * NaN is NaN
        keys, values = (x.astype(operands) for x in kv_records.decode(params.format, records, dim))

        scores = _einsum("nhqd,nhsd->nhqs", tiles.queries, keys) * params.scale
        distance = position[:, None, :, None] - key_position
        visible = (distance >= 0 if params.causal else is_held[:, None, None]) & (distance < window)
        return jnp.where(visible, scores, -jnp.inf), values

    mixed = _softmax_sums(tiles.queries, -(-tiles.seen.max() // span), read_span)
    return kv_records.rotate_back(params.format, tiles.join(mixed))


@partial(jax.jit, static_argnames=("params", "dim", "operands"))
def sparse_attention(
    q: Array,
    positions: Array,
    kv_cache: Array,
    pages: Pages,
    params: AttentionParams,
    dim: int,
    operands: str,
) -> Array:
    """Each token gathers its own records."""
    (tokens, heads, width), (_, kv_heads, planes, *_), format = (
        q.shape,
        kv_cache.shape,
        params.format,
    )
    into, back = (partial(f, format) for f in (kv_records.rotate_queries, kv_records.rotate_back))
    is_latent = width > dim

    def rotated(x: Array) -> Array:
        return jnp.concatenate([into(x[..., :dim]), back(x[..., dim:])], axis=-1)

    q = (rotated if is_latent else into)(q).astype(operands).reshape(tokens, kv_heads, -1, width)
    span, each = min(positions.shape[1], -(-_GATHERED_AT_ONCE // tokens)), jnp.arange(tokens)
    positions = jnp.where(each[:, None] < pages.starts[-1], positions, -1)
    positions = jnp.pad(positions, ((0, 0), (0, -positions.shape[1] % span)), constant_values=-1)
    within = jnp.arange(kv_heads * planes).reshape(kv_heads, 1, planes) * PAGE_TOKENS

    def read_span(index: Array) -> tuple[Array, Array]:
        named = lax.dynamic_slice_in_dim(positions, index * span, span, axis=1)
        held = jnp.where(named < 0, positions[:, :1], named)  # an unwritten slot may hold NaN
        page, place = divide(jnp.maximum(held, 0), PAGE_TOKENS)
        blocks = pages.table[pages.rows_of(each)[:, None], page]
        first = blocks * within.size * PAGE_TOKENS + place.astype(blocks.dtype)
        records = kv_cache.reshape(-1, kv_cache.shape[-1])[first[:, None, :, None] + within]
        keys, values = (x.astype(operands) for x in kv_records.decode(format, records, dim))
        if is_latent:
            keys = values = jnp.concatenate([keys, values], axis=-1)
        scores = _einsum("nhqd,nhsd->nhqs", q, keys) * params.scale
        return jnp.where(named[:, None, None] < 0, -jnp.inf, scores), values

    spans = -(-(positions >= 0).sum(axis=1).max() // span)
    return (rotated if is_latent else back)(_softmax_sums(q, spans, read_span)).reshape(
        tokens, heads, -1
    )


def _softmax_sums(q: Array, spans: Array, read: Callable[[Array], tuple[Array, Array]]) -> Array:
    """An online softmax, over spans of which `read` gives the scores and the values."""

    def add_span(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, sums), (scores, values) = state, read(index)
        raised = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, shrink = jnp.exp(scores - raised), jnp.exp(peak - raised)
        return (
            raised,
            total * shrink + weights.sum(axis=-1, keepdims=True),
            sums * shrink + _einsum("nhqs,nhsd->nhqd", weights.astype(values.dtype), values),
        )

    # The zeros depend on q, or XLA would make every layer's before the first layer runs.
    zeros = jnp.where(jnp.isfinite(q), 0.0, q).astype(jnp.float32)
    _, total, sums = lax.fori_loop(
        0, spans, add_span, (zeros[..., :1] - 1e30, zeros[..., :1], zeros)
    )
    return sums / total


def score(q: Array, kv_cache: Array, pages: Pages, params: AttentionParams) -> Array:
    """A row at a time, as the keys of all together could be as large as the pool."""
    (tokens, heads, dim), kv_heads = q.shape, kv_cache.shape[1]
    q = (
        kv_records.rotate_queries(params.format, q).reshape(tokens, kv_heads, -1, dim)
        * params.scale
    )
    owners = pages.rows_of(jnp.arange(tokens))[:, None, None]

    def add_row(row: Array, scores: Array) -> Array:
        records = kv_cache[pages.table[row]].transpose(1, 0, 3, 2, 4)
        keys = kv_records.decode(params.format, records, dim)[0].astype(q.dtype)
        own = _einsum("thgd,hpsd->thgps", q, keys).reshape(scores.shape)
        return jnp.where(owners == row, own, scores)

    unset = jnp.zeros((tokens, heads, pages.table.shape[1] * PAGE_TOKENS))
    return lax.fori_loop(0, len(pages.table), add_row, unset)
