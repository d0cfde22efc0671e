"""Paged attention in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.backend import Pages
from jaxinfer.quant.kv import PAGE_TOKENS, KVFormat

_PAGES_AT_ONCE = 4
_TILE_TOKENS = 64


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    """With float32 sums. XLA:CPU lacks some bfloat16 products, so there the operands widen."""
    times = partial(jnp.einsum, subscripts, precision="highest", preferred_element_type="float32")
    return lax.platform_dependent(
        a, b, default=times, cpu=lambda a, b: times(a.astype("float32"), b.astype("float32"))
    )


def _owners(items: Array, starts: Array) -> Array:
    """The row of each item, where row i owns those from starts[i] up to starts[i + 1]."""
    return jnp.sum(items[:, None] >= starts[None, 1:-1], axis=1)


@partial(jax.jit, static_argnames="format")
def store_pages(k: Array, v: Array, arena: Array, pages: Pages, format: KVFormat) -> Array:
    token = jnp.arange(len(k))
    row = _owners(token, pages.starts)
    position = pages.lengths[row] - (pages.starts[row + 1] - token)
    block = pages.table[row, position // PAGE_TOKENS]
    block = jnp.where(token < pages.starts[-1], block, len(arena))  # padding is dropped
    stored = jnp.stack([k, v], axis=1).astype(format.dtype).view(arena.dtype)

    # As whole rows of a flat view. Any other scatter makes XLA:CPU transpose the arena.
    per_block = arena.shape[1] * arena.shape[2]
    head = block[:, None] * per_block + jnp.arange(per_block)
    line = head * PAGE_TOKENS + position[:, None] % PAGE_TOKENS
    dim = arena.shape[-1]
    flat = arena.reshape(-1, dim).at[line.ravel()].set(stored.reshape(-1, dim), mode="drop")
    return flat.reshape(arena.shape)


@partial(jax.jit, static_argnames=("format", "scale", "window"))
def attend_pages(
    q: Array, arena: Array, pages: Pages, format: KVFormat, scale: float, window: int | None
) -> Array:
    """Cuts each row's queries into tiles, which walk their contexts together."""
    tokens, heads, dim = q.shape
    rows, kv_heads = len(pages.lengths), arena.shape[2]
    size = 1 if tokens <= rows else min(tokens, _TILE_TOKENS)
    tile_starts = jnp.pad(jnp.cumsum(-(-jnp.diff(pages.starts) // size)), (1, 0))

    tile = jnp.arange(min(tokens, tokens // size + rows))
    row = _owners(tile, tile_starts)
    token = (pages.starts[row] + (tile - tile_starts[row]) * size)[:, None] + jnp.arange(size)
    position = token + (pages.lengths[row] - pages.starts[row + 1])[:, None]  # [tiles, size]
    queries = q[token].reshape(len(tile), size, kv_heads, heads // kv_heads, dim)
    span = _PAGES_AT_ONCE * PAGE_TOKENS

    def add_span(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = state
        blocks = pages.table[row[:, None], index * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE)]
        stored = jnp.moveaxis(arena[blocks], (2, 3), (0, 2)).reshape(2, len(tile), -1, span, dim)
        key_position = index * span + jnp.arange(span)
        written = key_position < pages.lengths[row, None]
        stored = jnp.where(written[:, None, :, None], stored, 0)  # zero times NaN would be NaN
        keys, values = stored.view(format.dtype).astype(q.dtype)

        distance = position[:, :, None] - key_position
        visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
        scores = _einsum("nthgd,nhsd->nthgs", queries, keys) * scale
        scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
        raised = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, shrink = jnp.exp(scores - raised), jnp.exp(peak - raised)
        return (
            raised,
            total * shrink + weights.sum(axis=-1, keepdims=True),
            sums * shrink + _einsum("nthgs,nhsd->nthgd", weights.astype(q.dtype), values),
        )

    # The zeros depend on q, or XLA would make every layer's before the first layer runs.
    zeros = jnp.where(jnp.isfinite(queries), 0.0, queries).astype(jnp.float32)
    start = (zeros[..., :1] - 1e30, zeros[..., :1], zeros)
    _, total, sums = lax.fori_loop(0, -(-pages.lengths.max() // span), add_span, start)

    row = _owners(jnp.arange(tokens), pages.starts)
    place = tile_starts[row] * size + jnp.arange(tokens) - pages.starts[row]
    return (sums / total).reshape(-1, heads, dim)[place]
