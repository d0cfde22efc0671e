"""Short convolutions and the gated delta rule, in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxinfer.ops import state_pages
from jaxinfer.ops.backend import DeltaHeads, Pages, StatePlace
from jaxinfer.ops.tiles import TokenTiles

CHUNK_TOKENS = 64

_einsum = partial(jnp.einsum, precision="highest")
_matmul = partial(jnp.matmul, precision="highest")


@partial(jax.jit, static_argnames=("silu", "channels"))
def convolve(
    x: Array,
    weight: Array,
    bias: Array | None,
    silu: bool,
    channels: int,
    kv_cache: Array,
    pages: Pages,
    place: StatePlace,
) -> tuple[Array, Array]:
    tokens, (*earlier, own) = len(x), weight.reshape(-1, channels)
    x, rest = jnp.split(x, [channels], axis=1)
    ring, out = state_pages.Ring(pages, place, len(earlier), channels), own * x
    rows, positions = pages.positions(tokens)
    offsets = jnp.arange(tokens) - pages.starts[rows]
    for back, tap in enumerate(reversed(earlier), 1):
        stored = ring.read(kv_cache, rows, positions - back)
        out += tap * jnp.where(offsets[:, None] >= back, jnp.roll(x, back, axis=0), stored)
    out = out if bias is None else out + bias
    out = lax.optimization_barrier(jnp.hstack([jax.nn.silu(out) if silu else out, rest]))
    return out, ring.write(kv_cache, x, after=out)


def split_heads(qkv: Array, heads: DeltaHeads) -> tuple[Array, Array, Array]:
    """Each as [tokens, value heads, dim], with q and k at their lengths."""
    q, k, v = jnp.split(qkv, [heads.keys * heads.key_dim * n for n in (1, 2)], axis=1)
    q, k = (x.reshape(len(x), heads.keys, -1) for x in (q, k))
    if heads.corrects:
        q, k = (x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
        q *= heads.key_dim**-0.5
    q, k = (x.repeat(heads.values // heads.keys, axis=1) for x in (q, k))
    return q, k, v.reshape(len(v), heads.values, -1)


class Chunks(NamedTuple):
    """All of the delta rule that does not depend on the state S, for [tiles, heads].

    changes = values - erasing @ S;  out = queries @ S + mixing @ changes;
    S = kept * S + keys.T @ changes
    """

    values: Array  # [..., height, value_dim]
    erasing: Array  # [..., height, key_dim], as are the next two
    queries: Array
    keys: Array
    mixing: Array  # [..., height, height]
    kept: Array  # [..., key_dim or 1]

    @staticmethod
    def of(
        qkv: Array,
        log_decay: Array,
        beta: Array,
        tiles: TokenTiles,
        heads: DeltaHeads,
        invert: Callable[[Array], Array],
    ) -> "Chunks":
        """`invert` gives the inverse of I plus what lies below a matrix's diagonal."""
        given = *split_heads(qkv, heads), jnp.atleast_3d(log_decay), beta[..., None]
        q, k, v, log_decay, beta = (tiles.gather(x).swapaxes(1, 2) for x in given)
        faded = jnp.cumsum(log_decay, axis=2)
        values, erasing = beta * v, jnp.zeros_like(k)
        if heads.corrects:
            untangle = invert(beta * _overlaps(k, k, faded))
            values, erasing = (_matmul(untangle, x) for x in (values, beta * jnp.exp(faded) * k))
        return Chunks(
            values,
            erasing,
            jnp.exp(faded) * q,
            jnp.exp(faded[:, :, -1:] - faded) * k,
            _overlaps(q, k, faded),
            jnp.exp(faded[:, :, -1]),
        )


def _overlaps(probes: Array, keys: Array, faded: Array) -> Array:
    """Of each probe with the keys up to its own, as far as they have faded by then.

    Fading by channel has to go into the factors, and measured from one point it would overflow. So
    each pair is measured from the boundary of the largest aligned block that lies between them.
    """
    index, dots = np.arange(size := keys.shape[2]), partial(_einsum, "...td,...sd->...ts")
    if faded.shape[3] == 1:
        between = jnp.where(index[:, None] >= index, faded - faded.swapaxes(2, 3), -jnp.inf)
        return jnp.exp(between) * dots(probes, keys)
    overlaps = jnp.eye(size) * (probes * keys).sum(axis=3, keepdims=True)
    for level, corners in enumerate(_corners(size)):
        left = jnp.exp(-jnp.abs(faded - faded[:, :, (index >> level | 1) << level]))
        overlaps += jnp.where(corners, dots(probes * left, keys * left), 0)
    return overlaps


def _corners(size: int) -> list[NDArray[np.bool_]]:
    """Masks that make up all below a diagonal, from square blocks that double in size."""
    blocks = (np.arange(size) >> level for level in range((size - 1).bit_length()))
    return [(block[:, None] == block + 1) & (block % 2 == 0) for block in blocks]


def _inverse(lower: Array) -> Array:
    """By inverting blocks that double in size."""
    inverse = jnp.broadcast_to(jnp.eye(size := lower.shape[-1]), lower.shape)
    for corners in _corners(size):
        inverse -= _matmul(_matmul(inverse, jnp.where(corners, lower, 0)), inverse)
    return inverse


@partial(jax.jit, static_argnames="heads")
def delta_rule(
    qkv: Array,
    log_decay: Array,
    beta: Array,
    heads: DeltaHeads,
    kv_cache: Array,
    pages: Pages,
    place: StatePlace,
) -> tuple[Array, Array]:
    tokens, rows = len(qkv), len(pages.lengths)
    tiles = TokenTiles.cut(pages.starts, tokens, 1 if tokens <= rows else CHUNK_TOKENS)
    chunks = Chunks.of(qkv, log_decay, beta, tiles, heads, _inverse)

    def advance(tile: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        (states, out), chunk = carried, Chunks(*(part[tile] for part in chunks))
        state = states[tiles.run[tile]]
        changes = chunk.values - (_matmul(chunk.erasing, state) if heads.corrects else 0)
        out = out.at[tile].set(_matmul(chunk.queries, state) + _matmul(chunk.mixing, changes))
        state = chunk.kept[..., None] * state + _einsum("htk,htv->hkv", chunk.keys, changes)
        return states.at[tiles.run[tile]].set(state), out

    states = state_pages.read(kv_cache, pages, place, heads.values * heads.head_floats)
    states = states.reshape(rows, heads.values, heads.key_dim, heads.value_dim)
    states, out = lax.fori_loop(0, tiles.starts[-1], advance, (states, chunks.values))
    kv_cache = state_pages.write(kv_cache, pages, place, states.reshape(rows, -1))
    return tiles.join(out.swapaxes(1, 2)), kv_cache
