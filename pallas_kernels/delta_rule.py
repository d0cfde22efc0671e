"""The gated delta rule, and Mamba-2's, on states that stay in their pages.

Value channels never meet, so a state is cut into strips of 64 of them. A block holds some strips of
one head of one row as [values, keys] in registers, from the row's first token to its last. Most
KV caches are uint16, so a strip lies as the floats' low halves and then their high ones, in tiles
of [64, LANES].
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.layouts import (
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
DIMS = (64, 128)  # of keys and of values
_STAGES = 2

_Tiles = list[dict[int, Any]]  # of a strip: for each LANES of its keys, by the shift of their words


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    page_strips: int  # that a page holds
    corrects: bool


class States(NamedTuple):
    """The batch's own arrays, so that no launch has to prepare them."""

    kv_cache: Any  # [blocks, tiles, STRIP, LANES]
    table: Array  # [rows, pages] the block that holds each page
    first_page: Array  # [1] of this layer's state
    starts: Array  # [rows + 1] of each row's tokens
    lengths: Array  # [rows] of the contexts. A new one's state is zero, whatever its pages hold
    is_trial: Array  # [rows] whether the pages are to stay as they are


class _Block(NamedTuple):
    head: Array
    values: Any  # a slice of its channels
    begin: Array  # its row's run of tokens or of chunks
    end: Array


def token_by_token(
    sizes: Sizes,
    states: States,
    longest: int,
    x: Array,
    decays: int,
    norm: Array | None,
    epsilon: float,
) -> tuple[Array, Array]:
    """For the rows that have at most `longest` tokens, in float32. A block takes a whole head.

    A token's row of x has all heads of q, of k and of v, then `decays` logarithms of the decay for
    each value head, and then its beta. Gives [tokens, value heads, value_dim] after any RMS norm,
    and the KV cache.
    """
    key_heads, heads, key_dim, value_dim, _, corrects = sizes
    k_at, v_at = key_heads * key_dim, 2 * key_heads * key_dim
    decay_at = v_at + heads * value_dim
    beta_at = decay_at + heads * decays

    def run(block: _Block, state: Array, x: Any, norm: Any, out: Any) -> Array:
        def unit(token: Array, first: int) -> Array:
            start = first + lax.div(block.head, heads // key_heads) * key_dim
            vector = load(x.at[token, pl.ds(start, key_dim)], BY_COLUMN)
            if corrects:
                vector *= lax.rsqrt((vector * vector).sum() + 1e-6)
            return spread(vector, state, 1)

        def advance(token: Array, state: Array) -> Array:
            values = x.at[token, pl.ds(v_at + block.head * value_dim, value_dim)]
            log_decay = x.at[token, pl.ds(decay_at + block.head * decays, decays)]
            state, key = _faded(state, log_decay, jnp.exp), unit(token, k_at)
            missing = load(values, BY_ROW)
            if corrects:
                missing -= (state * key).sum(axis=1)
            state += spread(x[token, beta_at + block.head] * missing, state, 0) * key
            found = (state * unit(token, 0)).sum(axis=1) * (key_dim**-0.5 if corrects else 1)
            if norm is not None:
                found *= lax.rsqrt((found * found).sum() / value_dim + epsilon) * load(norm, BY_ROW)
            out[token, block.head] = found
            return state

        return lax.fori_loop(block.begin, block.end, advance, state)

    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2)))  # a thread loads two floats at once
    kernel = _Kernel("delta_steps", run, sizes, value_dim // STRIP, longest)
    return kernel(states, states.starts, [x, norm], (len(x), heads, value_dim))


def chunk_by_chunk(
    gpu: Architecture,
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
    [chunks, heads, value_dim, CHUNK], and the KV cache.
    """
    depth = min(_STAGES, gpu.shared_bytes // (2 * CHUNK * (3 * sizes.key_dim + CHUNK)))
    scratch = [
        operand((depth, *probes.shape[2:]), jnp.bfloat16),
        operand((depth, CHUNK, CHUNK), jnp.bfloat16),
        gpu.barriers(depth, copies=2),
    ]
    operands = [values, probes.astype(jnp.bfloat16), mixing.astype(jnp.bfloat16), kept]
    kernel = _Kernel(
        "delta_chunks", partial(_run_chunks, gpu, sizes.corrects), sizes, 1, len(values)
    )
    return kernel(states, runs, operands, values.shape, scratch)


def _run_chunks(
    gpu: Architecture, corrects: bool, block: _Block, state: Array, *refs: Any
) -> Array:
    values, all_probes, all_mixing, kept, out, probes, mixing, ready = refs
    count, depth = block.end - block.begin, len(probes)

    def fetch(n: Any) -> None:
        slot = lax.rem(n, depth)
        for source, stages in [(all_probes, probes), (all_mixing, mixing)]:
            gpu.fetch(source.at[block.begin + n, block.head], stages.at[slot], ready, slot)

    def add(start: Array, left: Array, right: Any, transposed: bool = True) -> Array:
        return gpu.add_product(start, left.astype(jnp.bfloat16), right, transposed=transposed)

    def advance(n: Array, state: Array) -> Array:
        slot, at = lax.rem(n, depth), (block.begin + n, block.head)
        erasing, queries, keys = (probes.at[slot, pl.ds(i * CHUNK, CHUNK)] for i in range(3))
        gpu.await_fetch(ready, slot, 2 * (depth - 1), n + depth <= count)
        none = zeros((len(state), CHUNK))
        changes = load(values.at[(*at, block.values)])
        if corrects:  # in the same registers
            changes = -add(-changes, state, erasing)
        found = add(none, state, queries)
        out[(*at, block.values)] = add(found, changes, mixing.at[slot])
        faded = _faded(state, kept.at[at], lambda share: share)
        state = add(faded, changes, keys, transposed=False)
        # Each product has been awaited, and a copy begins with a barrier among the warps.
        pl.when(n + depth < count)(lambda: fetch(n + depth))
        return state

    pl.loop(0, jnp.minimum(count, depth))(fetch)
    return lax.fori_loop(0, count, advance, state)


@dataclass(frozen=True)
class _Kernel:
    """What both kernels do around their own work: loading a state, and storing it."""

    name: str
    advance: Callable[..., Array]  # (block, state, *operands, out, *scratch) gives the new state
    sizes: Sizes
    strips: int  # of a block
    longest: int  # a row with a longer run is skipped

    def __call__(
        self,
        states: States,
        runs: Array,
        operands: Sequence[Array | None],
        shape: tuple[int, ...],
        scratch: Sequence[Any] = (),
    ) -> tuple[Array, Array]:
        kv_cache, parts = (
            jax.new_ref(states.kv_cache),
            self.sizes.value_dim // (self.strips * STRIP),
        )
        out = plgpu.kernel(
            self._run,
            out_type=ShapeDtypeStruct(shape, jnp.float32),
            scratch_types=scratch,
            grid=(len(states.lengths), self.sizes.value_heads, parts),
            grid_names=("row", "head", "part"),
            compiler_params=REDUCING_PARAMS,
            kernel_name=self.name,
        )(states._replace(kv_cache=kv_cache), runs, *operands)
        return out, jax.freeze(kv_cache)

    def _run(self, states: Any, runs: Any, *refs: Any) -> None:
        row, head, part = map(lax.axis_index, ("row", "head", "part"))
        height = self.strips * STRIP
        block = _Block(head, pl.ds(part * height, height), runs[row], runs[row + 1])
        first = head * (self.sizes.value_dim // STRIP) + part * self.strips

        @pl.when((block.begin < block.end) & (block.end - block.begin <= self.longest))
        def _() -> None:
            strips = [self._locate(states, row, first + n) for n in range(self.strips)]
            bits = jnp.concatenate([_load_bits(strip) for strip in strips])
            has_past = states.lengths[row] > states.starts[row + 1] - states.starts[row]
            state = (bits * has_past.astype(jnp.int32)).view(jnp.float32)
            bits = self.advance(block, state, *refs).view(jnp.int32)

            @pl.when(states.is_trial[row] == 0)
            def store() -> None:
                for n, strip in enumerate(strips):
                    _store_bits(strip, bits[n * STRIP : (n + 1) * STRIP])

    def _locate(self, states: Any, row: Array, strip: Array) -> _Tiles:
        shifts = range(0, 32, 8 * states.kv_cache.dtype.itemsize)
        width, each = self.sizes.key_dim // LANES, self.sizes.page_strips
        page = states.table[row, states.first_page[0] + lax.div(strip, each)]
        first = lax.rem(strip, each) * len(shifts) * width
        return [
            {
                shift: states.kv_cache.at[page, first + n * width + i]
                for n, shift in enumerate(shifts)
            }
            for i in range(width)
        ]


def _load_bits(strip: _Tiles) -> Array:
    words = ([load(tile).astype(jnp.int32) << n for n, tile in its.items()] for its in strip)
    return jnp.concatenate([reduce(operator.or_, its) for its in words], axis=1)


def _store_bits(strip: _Tiles, bits: Array) -> None:
    for i, tiles in enumerate(strip):
        for shift, tile in tiles.items():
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
