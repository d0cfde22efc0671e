"""The gated delta rule, on states that stay in their pages.

Value channels never meet, so a block takes a strip of 64 of them for one head of one row. It holds
that strip as [values, keys] in registers from the row's first token to its last. Most arenas are
uint16, so a strip lies as the floats' low halves and then their high ones, in tiles of [64, LANES].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.hopper import (
    BY_COLUMN,
    BY_ROW,
    REDUCING_PARAMS,
    iota,
    load,
    operand,
    spread,
    zeros,
)

STRIP = CHUNK = 64
KEY_DIMS = (64, 128)
_STAGES = 2


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    page_strips: int  # that a page holds


class States(NamedTuple):
    """The batch's own arrays, so that no launch has to prepare them."""

    arena: Any  # [blocks, tiles, STRIP, LANES]
    table: Array  # [rows, pages] the block that holds each page
    first_page: Array  # [1] of this layer's state
    starts: Array  # [rows + 1] of each row's tokens
    lengths: Array  # [rows] of the contexts. A new one's state is zero, whatever its pages hold
    is_trial: Array  # [rows] whether the pages are to stay as they are


class _Block(NamedTuple):
    head: Array
    strip: Any  # a slice of the value channels
    begin: Array  # its row's run of tokens or of chunks
    end: Array


def token_by_token(
    sizes: Sizes, states: States, runs: Array, longest: int, x: Array, decays: int
) -> tuple[Array, Array]:
    """For the rows whose runs have at most `longest` tokens, in float32.

    A token's row of x has all heads of q, of k and of v, then `decays` logarithms of the decay for
    each value head, and then its beta. Gives [tokens, value heads, value_dim], and the arena.
    """
    key_heads, heads, key_dim, value_dim, _ = sizes
    k_at, v_at = key_heads * key_dim, 2 * key_heads * key_dim
    decay_at = v_at + heads * value_dim
    beta_at = decay_at + heads * decays

    def run(block: _Block, state: Array, x: Any, out: Any) -> Array:
        def unit(token: Array, first: int) -> Array:
            start = first + lax.div(block.head, heads // key_heads) * key_dim
            vector = load(x.at[token, pl.ds(start, key_dim)], BY_COLUMN)
            return spread(vector * lax.rsqrt((vector * vector).sum() + 1e-6), state, 1)

        def advance(token: Array, state: Array) -> Array:
            values = pl.ds(v_at + block.head * value_dim + block.strip.start, STRIP)
            wanted, key = load(x.at[token, values], BY_ROW), unit(token, k_at)
            state = _faded(
                state, x.at[token, pl.ds(decay_at + block.head * decays, decays)], jnp.exp
            )
            missing = wanted - (state * key).sum(axis=1)
            state += spread(x[token, beta_at + block.head] * missing, state, 0) * key
            found = (state * unit(token, 0)).sum(axis=1)
            out[token, block.head, block.strip] = found * key_dim**-0.5
            return state

        return lax.fori_loop(block.begin, block.end, advance, state)

    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2)))  # a thread loads two floats at once
    shape = len(x), heads, value_dim
    return _launch("delta_steps", run, sizes, states, runs, longest, [x], shape)


def chunk_by_chunk(
    sizes: Sizes,
    states: States,
    runs: Array,
    values: Array,
    probes: Array,
    mixing: Array,
    kept: Array,
) -> tuple[Array, Array]:
    """For prompts, with products in bfloat16. All are [chunks, heads, ...], and with the state S:

        changes = values - S @ erasing.T;  out = S @ queries.T + changes @ mixing.T;
        S = kept * S + changes @ keys

    `probes` has the CHUNK rows of erasing, of queries and of keys. Gives the shape of values
    [chunks, heads, value_dim, CHUNK], and the arena.
    """
    scratch = [
        operand((_STAGES, *probes.shape[2:]), jnp.bfloat16),
        operand((_STAGES, CHUNK, CHUNK), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    ]
    operands = [values, probes.astype(jnp.bfloat16), mixing.astype(jnp.bfloat16), kept]
    given = sizes, states, runs, len(values), operands, values.shape, scratch
    return _launch("delta_chunks", _run_chunks, *given)


def _run_chunks(block: _Block, state: Array, *refs: Any) -> Array:
    values, all_probes, all_mixing, kept, out, probes, mixing, ready = refs
    count = block.end - block.begin

    def fetch(n: Any) -> None:
        slot = lax.rem(n, _STAGES)
        for source, stages in [(all_probes, probes), (all_mixing, mixing)]:
            chunk = source.at[block.begin + n, block.head]
            plgpu.copy_gmem_to_smem(chunk, stages.at[slot], ready.at[slot])

    def advance(n: Array, state: Array) -> Array:
        slot, at = lax.rem(n, _STAGES), (block.begin + n, block.head)
        erasing, queries, keys = (probes.at[slot, pl.ds(i * CHUNK, CHUNK)] for i in range(3))
        wanted = load(values.at[(*at, block.strip)])
        plgpu.barrier_wait(ready.at[slot])
        changes = -_add_product(-wanted, state, erasing.transpose((1, 0)))
        found = _add_product(zeros(wanted.shape), state, queries.transpose((1, 0)))
        out[(*at, block.strip)] = _add_product(found, changes, mixing.at[slot].transpose((1, 0)))
        state = _add_product(_faded(state, kept.at[at], lambda share: share), changes, keys)
        # Each product has been awaited, and a copy begins with a barrier among the warps.
        pl.when(n + _STAGES < count)(lambda: fetch(n + _STAGES))
        return state

    pl.loop(0, jnp.minimum(count, _STAGES))(fetch)
    return lax.fori_loop(0, count, advance, state)


def _launch(
    name: str,
    run: Callable[..., Array],
    sizes: Sizes,
    states: States,
    runs: Array,
    longest: int,
    operands: Sequence[Array],
    shape: tuple[int, ...],
    scratch: Sequence[Any] = (),
) -> tuple[Array, Array]:
    """`run(block, state, *operands, out, *scratch)` gives the new state."""
    arena = jax.new_ref(states.arena)
    out = plgpu.kernel(
        partial(_with_state, run, sizes, longest),
        out_type=ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=scratch,
        grid=(len(states.lengths), sizes.value_heads, sizes.value_dim // STRIP),
        grid_names=("row", "head", "strip"),
        compiler_params=REDUCING_PARAMS,
        kernel_name=name,
    )(states._replace(arena=arena), runs, *operands)
    return out, jax.freeze(arena)


def _with_state(
    run: Callable[..., Array], sizes: Sizes, longest: int, states: Any, runs: Any, *refs: Any
) -> None:
    row, head, strip = map(lax.axis_index, ("row", "head", "strip"))
    block = _Block(head, pl.ds(strip * STRIP, STRIP), runs[row], runs[row + 1])
    width, nth = sizes.key_dim // LANES, head * (sizes.value_dim // STRIP) + strip
    shifts = range(0, 32, 8 * states.arena.dtype.itemsize)

    @pl.when((block.begin < block.end) & (block.end - block.begin <= longest))
    def _() -> None:
        page = states.table[row, states.first_page[0] + lax.div(nth, sizes.page_strips)]
        first = lax.rem(nth, sizes.page_strips) * len(shifts) * width
        tiles = {
            (i, shift): states.arena.at[page, first + plane * width + i]
            for plane, shift in enumerate(shifts)
            for i in range(width)
        }
        pieces = [
            sum(load(tiles[i, shift]).astype(jnp.int32) << shift for shift in shifts)
            for i in range(width)
        ]
        bits = jnp.concatenate(pieces, axis=1)
        has_past = states.lengths[row] > states.starts[row + 1] - states.starts[row]
        state = (bits * has_past.astype(jnp.int32)).view(jnp.float32)
        bits = run(block, state, *refs).view(jnp.int32)

        @pl.when(states.is_trial[row] == 0)
        def store() -> None:
            for (i, shift), tile in tiles.items():
                tile[...] = (bits[:, i * LANES : (i + 1) * LANES] >> shift).astype(tile.dtype)


def invert(lower: Array) -> Array:
    """Of I plus what lies below the diagonal of each [..., CHUNK, CHUNK], in float32."""
    matrices = lower.reshape(-1, CHUNK, CHUNK)
    transposed = plgpu.kernel(
        _substitute,
        out_type=ShapeDtypeStruct(matrices.shape, jnp.float32),
        grid=(len(matrices),),
        grid_names=("matrix",),
        compiler_params=REDUCING_PARAMS,
        kernel_name="delta_invert",
    )(matrices)
    return transposed.reshape(lower.shape).mT


def _substitute(lower: Any, out: Any) -> None:
    """Forward substitution. A column of the inverse is a row here, so no sum crosses warps."""
    matrix = lax.axis_index("matrix")
    own, step = (iota(out.at[matrix], axis) for axis in (0, 1))

    def solve(i: Array, solved: Array) -> Array:
        factors = spread(load(lower.at[matrix, i], BY_COLUMN), solved, 1)
        known = jnp.where(step < i, solved * factors, 0.0).sum(axis=1)
        return jnp.where(step == i, solved - spread(known, solved, 0), solved)

    out[matrix] = lax.fori_loop(1, CHUNK, solve, jnp.where(own == step, 1.0, 0.0))


def _faded(state: Array, decay: Any, to_share: Callable[[Array], Array]) -> Array:
    """`decay` has one number for the head, or one for each channel of its keys."""
    if decay.shape == (1,):
        return state * to_share(decay[0])
    return state * spread(to_share(load(decay, BY_COLUMN)), state, 1)


def _add_product(start: Array, left: Array, right: Any) -> Array:
    left = left.astype(jnp.bfloat16)
    return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(start))
