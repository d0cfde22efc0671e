"""The gated delta rule, on states that stay in their pages.

Value channels never meet, so a block takes a strip of 64 of them for one head of one row. It holds
that strip as [values, keys] in registers from the row's first token to its last. Arenas are uint16,
so a strip is stored as the floats' high halves and then their low ones, in tiles of [64, LANES].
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
from jaxinfer.pallas_kernels.hopper import COMPILER_PARAMS, load_word, operand

STRIP = CHUNK = 64
KEY_DIMS = (64, 128)
_STAGES = 2

_TILE = plgpu.Layout.WGMMA
_BY_ROW, _BY_COLUMN = _TILE.reduce(1), _TILE.reduce(0)


class States(NamedTuple):
    """A row's run is of tokens or of chunks."""

    key_dim: int
    arena: Array  # [tiles, STRIP, LANES]
    firsts: Array  # [rows, heads, strips] the tile at which each strip begins
    starts: Array  # [rows + 1] of the runs
    is_fresh: Array  # [rows] whether the state is zero, whatever its pages hold
    is_trial: Array  # [rows] whether the pages are to stay as they are


class _Block(NamedTuple):
    head: Array
    strip: Any  # a slice of the value channels
    begin: Array
    end: Array


def token_by_token(
    states: States, q: Array, k: Array, v: Array, decay: Array, beta: Array
) -> tuple[Array, Array]:
    """For decoding, in float32. All are [tokens, heads, ...]. Gives v's shape, and the arena."""

    def run(block: _Block, state: Array, q: Any, k: Any, v: Any, *refs: Any) -> Array:
        decay, beta, out = refs

        def advance(token: Array, state: Array) -> Array:
            at = token, block.head
            query, key = (_spread(_load(x.at[at], _BY_COLUMN), state, 1) for x in (q, k))
            state = _faded(state, decay, at)
            missing = _load(v.at[(*at, block.strip)], _BY_ROW) - (state * key).sum(axis=1)
            state += _spread(beta[at] * missing, state, 0) * key
            out[(*at, block.strip)] = (state * query).sum(axis=1)
            return state

        return lax.fori_loop(block.begin, block.end, advance, state)

    return _launch("delta_steps", run, states, [q, k, v, decay, beta], v.shape)


def chunk_by_chunk(
    states: States, values: Array, probes: Array, mixing: Array, kept: Array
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
    return _launch("delta_chunks", _run_chunks, states, operands, values.shape, scratch)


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
        wanted = _load(values.at[(*at, block.strip)], _TILE)
        plgpu.barrier_wait(ready.at[slot])
        changes = -_add_product(-wanted, state, erasing.transpose((1, 0)))
        zeros = plgpu.layout_cast(jnp.zeros(wanted.shape, jnp.float32), _TILE)
        found = _add_product(zeros, state, queries.transpose((1, 0)))
        out[(*at, block.strip)] = _add_product(found, changes, mixing.at[slot].transpose((1, 0)))
        state = _add_product(_faded(state, kept, at), changes, keys)
        pl.when(n + _STAGES < count)(lambda: fetch(n + _STAGES))
        return state

    pl.loop(0, jnp.minimum(count, _STAGES))(fetch)
    return lax.fori_loop(0, count, advance, state)


def _launch(
    name: str,
    run: Callable[..., Array],
    states: States,
    operands: Sequence[Array],
    shape: tuple[int, ...],
    scratch: Sequence[Any] = (),
) -> tuple[Array, Array]:
    """`run(block, state, *operands, out, *scratch)` gives the new state."""
    arena = jax.new_ref(states.arena)
    out = plgpu.kernel(
        partial(_with_state, run, states.key_dim // LANES),
        out_type=ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=scratch,
        grid=states.firsts.shape,
        grid_names=("row", "head", "strip"),
        compiler_params=COMPILER_PARAMS,
        kernel_name=name,
    )(arena, *states[2:], *operands)
    return out, jax.freeze(arena)


def _with_state(run: Callable[..., Array], width: int, *given: Any) -> None:
    arena, firsts, starts, is_fresh, is_trial, *refs = given
    row, head, strip = map(lax.axis_index, ("row", "head", "strip"))
    block = _Block(head, pl.ds(strip * STRIP, STRIP), starts[row], starts[row + 1])

    @pl.when(block.begin < block.end)
    def _() -> None:
        tiles = [arena.at[firsts[row, head, strip] + i] for i in range(2 * width)]
        halves = [load_word(tile).astype(jnp.int32) for tile in tiles]
        bits = jnp.concatenate([halves[i] << 16 | halves[width + i] for i in range(width)], axis=1)
        state = (bits * (1 - is_fresh[row])).view(jnp.float32)
        bits = run(block, state, *refs).view(jnp.int32)

        @pl.when(is_trial[row] == 0)
        def store() -> None:
            for i in range(width):
                piece = bits[:, i * LANES : (i + 1) * LANES]
                tiles[i][...] = (piece >> 16).astype(jnp.uint16)
                tiles[width + i][...] = piece.astype(jnp.uint16)


def _load(source: Any, layout: Any) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def _faded(state: Array, kept: Any, at: tuple[Array, Array]) -> Array:
    """`kept` has one share for each head, or one for each channel of its keys."""
    if kept.shape[2] == 1:
        return state * kept[(*at, 0)]
    return state * _spread(_load(kept.at[at], _BY_COLUMN), state, 1)


def _spread(vector: Array, like: Array, axis: int) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [axis])


def _add_product(start: Array, left: Array, right: Any) -> Array:
    left = left.astype(jnp.bfloat16)
    return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(start))
