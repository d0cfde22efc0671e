"""Paged attention in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops import kv_records
from jaxinfer.ops.backend import AttentionParams, Pages
from jaxinfer.ops.indices import divide
from jaxinfer.ops.reference_products import after
from jaxinfer.ops.tiles import QueryTiles
from jaxinfer.quant.kv import PAGE_TOKENS

_SPAN_PAGES = 4
_SPAN = _SPAN_PAGES * PAGE_TOKENS
_FEWEST_SPANS = 8  # in a pass of the loop, as a GPU waits for the host before each pass
_PASS_FLOATS = 2**25  # of keys, values and scores
_TILE_QUERIES = 256
_GATHERED_AT_ONCE = 2**17  # records, by all tokens together
_ONES = 8  # columns after the values, so that their product also sums the weights
_UNSEEN = -1e30  # a finite stand-in for the peak of no scores


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    """With float32 sums. XLA:CPU lacks some bfloat16 products, so there the operands widen."""
    times = partial(jnp.einsum, subscripts, precision="highest", preferred_element_type="float32")
    return lax.platform_dependent(
        a, b, default=times, cpu=lambda a, b: times(a.astype("float32"), b.astype("float32"))
    )


@partial(jax.jit, static_argnames=("params", "operands"))
def paged_attention(
    q: Array,
    kv_cache: Array,
    pages: Pages,
    params: AttentionParams,
    operands: str,
    bias: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    """The spans of context that the tiles see lie end to end, and each pass takes the next few."""
    q = kv_records.rotate_queries(params.format, q).astype(operands)
    most = min(_TILE_QUERIES, q.size // q.shape[-1])
    kv_heads, dim, window = kv_cache.shape[1], q.shape[2], params.window or 2**30
    tiles = QueryTiles.cut(q, pages, kv_heads, most, causal=params.causal)
    count, height = tiles.queries.shape
    ahead = 0 if params.causal else params.ahead
    last, own = (tiles.first + height - 1) // tiles.group, None
    if ahead:
        tiles = tiles._replace(seen=jnp.minimum(tiles.seen, last + 1 + ahead))
    if pages.ahead is not None:
        own = tiles.spread(pages.ahead, pages.starts[-1])
        reached = (tiles.first[:, None] + jnp.arange(height)) // tiles.group + 1 + own
        tiles = tiles._replace(seen=jnp.minimum(pages.lengths[tiles.row], reached.max(axis=1)))
    each = min(
        max(_FEWEST_SPANS, min(count, 2 * len(q) * tiles.group // height)),
        max(1, _PASS_FLOATS // (kv_heads * _SPAN * (2 * dim + height))),
    )
    passes, table = _Spans.cut(tiles, pages, window, each)

    def reaches(key: Array, place: Array, seen: Array) -> Array:
        """It takes no division, so XLA makes the masks where they are used."""
        return (key < seen) & (not params.window or (key + window) * tiles.group > place)

    def add_pass(index: Array, state: Array) -> Array:
        spans = _Spans(*table[index].T)
        pages_read = spans.page[:, None] + jnp.arange(_SPAN_PAGES)
        records = kv_cache[pages.table[spans.row[:, None], pages_read]].transpose(0, 2, 1, 4, 3, 5)
        records = records.reshape(-1, kv_heads, _SPAN, *records.shape[-2:])
        first, seen = (x[:, None, None, None] for x in (spans.first, spans.seen))
        key, place = jnp.arange(_SPAN), first + jnp.arange(height)[:, None]
        keys, values = (x.astype(operands) for x in kv_records.decode(params.format, records, dim))
        if params.latent:
            keys = values = jnp.concatenate([keys, values], axis=-1)
        values = jnp.where(reaches(key[:, None], first, seen), values, 0)  # as 0 * NaN is NaN
        # In one shape, keys and values are gathered in one launch.
        queries, keys = _padded(tiles.gather(q, spans.tile), 0), _padded(keys, 0)
        scores = _einsum("nhqd,nhsd->nhqs", queries, keys) * params.scale
        more = ahead if own is None else own[spans.tile, None, :, None]
        visible = reaches(key, place, seen)
        visible &= more is None or (key - more) * tiles.group <= place
        if bias is not None:
            query, within = divmod(place, tiles.group)
            head = jnp.arange(kv_heads)[:, None, None] * tiles.group + within
            scores += bias[head, key - query + bias.shape[1] // 2]
        return _add_spans(state, spans, jnp.where(visible, scores, -jnp.inf), _padded(values, 1))

    # The first score that a query sees shrinks these sums to zero.
    state = jnp.full((count, kv_heads, height, dim + _ONES), after(q, _UNSEEN))
    state = tiles.join(lax.fori_loop(0, passes, add_pass, state))
    sums, peak, total = state[..., : params.latent or dim], state[..., dim, None], state[..., -1:]
    total += 0 if sinks is None else jnp.exp(sinks[:, None] - peak)
    return kv_records.rotate_back(params.format, sums / total)


def _padded(x: Array, filling: int) -> Array:
    return jnp.pad(x, [(0, 0)] * 3 + [(0, _ONES)], constant_values=filling)


class _Spans(NamedTuple):
    """Positions count from each one's start."""

    tile: Array
    row: Array
    page: Array  # its first
    first: Array  # as in `QueryTiles`, as is the next. Padding sees nothing
    seen: Array
    lowest: Array  # of the tiles that its pass updates
    among: Array  # its own tile's place among those

    @staticmethod
    def cut(tiles: QueryTiles, pages: Pages, window: int, each: int) -> tuple[Array, Array]:
        """The number of passes, and these fields by pass and span. No layer makes a difference."""
        begin = jnp.maximum(tiles.first // tiles.group + 1 - window, 0) // _SPAN
        counts = jnp.where(tiles.is_real, jnp.maximum(-(-tiles.seen // _SPAN) - begin, 1), 0)
        most, ends = len(counts) * -(-pages.table.shape[1] // _SPAN_PAGES), jnp.cumsum(counts)
        every = jnp.arange(most + -most % min(most, each)).reshape(-1, min(most, each))
        tile = (jnp.minimum(every, ends[-1] - 1)[..., None] >= ends[:-1]).sum(axis=-1)
        start = (every + (begin + counts - ends)[tile]) * _SPAN
        first, seen = tiles.first[tile] - start * tiles.group, tiles.seen[tile] - start
        lowest = jnp.minimum(tile[:, :1], max(0, len(counts) - every.shape[1]))
        seen *= every < ends[-1]
        fields = tile, tiles.row[tile], start // PAGE_TOKENS, first, seen, lowest, tile - lowest
        return -(-ends[-1] // every.shape[1]), jnp.stack(jnp.broadcast_arrays(*fields), axis=-1)


def _add_spans(state: Array, spans: _Spans, scores: Array, values: Array) -> Array:
    """A step of the online softmax of each span's tile. Those tiles are neighbours.

    A query's state has its sums, then its peak, and last its total. Spans are added by masks, as a
    scatter sums in no fixed order, and a product spreads one request's NaN.
    """
    size, dim = min(len(state), len(scores)), values.shape[-1] - _ONES
    first, old = spans.lowest[0], lax.dynamic_slice_in_dim(state, spans.lowest[0], size)
    owners = spans.among.reshape(-1, 1, 1, 1, 1) == jnp.arange(size)[:, None, None, None]
    peak, highest = old[..., dim, None], scores.max(axis=-1, keepdims=True)[:, None]
    raised = jnp.where(owners, jnp.maximum(highest, peak), peak).max(axis=0)
    # With nothing else reading the old peak, the state is updated in place.
    raised, shrink = lax.optimization_barrier((raised, jnp.exp(peak - raised)))
    weights = jnp.exp(scores - raised[spans.among]).astype(values.dtype)
    products = _einsum("nhqs,nhsd->nhqd", weights, values)[:, None]
    sums = old * shrink + jnp.where(owners, products, 0).sum(0)
    new = jnp.where(jnp.arange(dim + _ONES) == dim, raised, sums)
    return lax.dynamic_update_slice_in_dim(state, new, first, 0)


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
        0, spans, add_span, (zeros[..., :1] + _UNSEEN, zeros[..., :1], zeros)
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
