"""All between the product that gives q, k and v and the attention kernel: each head's norm and
RoPE, and quantizing keys and values into their pages.

A block takes 64 tokens, and either one head of their queries, or one of their keys and values.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import fields, hadamard, inline, layouts
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.codec import HeadCodec
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.hadamard import SIDE
from jaxinfer.pallas_kernels.layouts import BY_COLUMN, load, spread, store

TOKENS = 64
_TURNED_AT_ONCE = 32  # pairs of columns

Pieces = Callable[[Any], Array]  # loads each SIDE columns of a head, in float32


class Quantizer(NamedTuple):
    """Of keys, or of values."""

    codec: HeadCodec
    rotated: bool
    # Some of a group, and the group's largest size, to the bits of those codes and of its scale.
    encode: Callable[[Array, Array], tuple[Array, Array]]


class Given(NamedTuple):
    heads: Any  # [tokens, heads * dim] of q, then of k, then of v
    count: Any  # [1] of the tokens that are not padding
    slots: Any  # [2, tokens] each one's block of the KV cache, and its place in that page
    norms: Any  # the weights for q and for k, or nothing
    angles: Any  # the cosines and sines, each [tokens in whole blocks, half], or nothing


@dataclass(frozen=True)
class StoreKV:
    gpu: Architecture
    dim: int
    group: int  # query heads that share a tile of attention
    spacing: int  # of the query heads, which is 2 if each is followed by its gates
    epsilon: float
    quantizers: tuple[Quantizer, Quantizer] | None  # unless the KV cache holds bfloat16

    def __call__(self, given: Given, kv_cache: Array) -> tuple[Array, Array]:
        """The queries as `PagedAttention` takes them, and the KV cache."""
        (tokens, width), (_, kv_heads, planes, _, words) = given.heads.shape, kv_cache.shape
        query_heads = (width // self.dim - 2 * kv_heads) // self.spacing
        blocks = pl.cdiv(tokens, TOKENS)
        shape = (query_heads // self.group, (blocks + 1) * TOKENS, self.group, self.dim)
        heads = jnp.pad(given.heads, ((0, layouts.tiled_rows(tokens) - tokens), (0, 0)))
        pages = jax.new_ref(kv_cache)
        queries = plgpu.kernel(
            self._run_block,
            out_type=ShapeDtypeStruct(shape, jnp.float16 if self.quantizers else jnp.bfloat16),
            scratch_types=[
                plgpu.SMEM((TOKENS, self.dim), given.heads.dtype),
                self.gpu.barriers(),
                # A copy must begin at a multiple of 128 bytes.
                plgpu.SMEM((TOKENS, planes + -planes % max(1, 64 // words), words), kv_cache.dtype),
                layouts.operand((SIDE, SIDE), jnp.bfloat16),
            ],
            grid=(kv_heads + query_heads, blocks),
            grid_names=("head", "tokens"),
            compiler_params=layouts.COMPILER_PARAMS,
            kernel_name="store_kv",
        )(given._replace(heads=heads), pages)
        return queries.reshape(len(queries), -1, self.dim), jax.freeze(pages)

    def _run_block(self, given: Given, kv_cache: Any, queries: Any, *scratch: Any) -> None:
        gpu, (stage, ready, records, matrix) = self.gpu, scratch
        head, first = lax.axis_index("head"), lax.axis_index("tokens") * TOKENS
        count, tokens = jnp.minimum(given.count[0] - first, TOKENS), pl.ds(first, TOKENS)
        kv_heads, keys = kv_cache.shape[1], queries.shape[0] * self.group * self.spacing

        def read(head: Array, which: int | None = None) -> Pieces:
            """Queries (0) and keys (1) come normed and turned."""
            gpu.commit()  # orders any reads of the stage before this copy
            height = min(TOKENS, given.heads.shape[0])  # other rows affect only themselves
            source = given.heads.at[pl.ds(first, height), pl.ds(head * self.dim, self.dim)]
            if gpu.has_tma:
                plgpu.copy_gmem_to_smem(source, stage.at[:height], ready)
                plgpu.barrier_wait(ready)
            else:  # `cp.async` could not stop at the array's end
                inline.copy_rows(source, stage.at[:height], count)
            if which is not None:
                norm = given.norms[which] if given.norms else None
                self._position(stage, norm, [table.at[tokens] for table in given.angles])
            if self.quantizers and self.quantizers[which is None].rotated:
                return partial(hadamard.rotated, gpu, stage, matrix)
            return lambda piece: load(stage.at[:, pl.ds(piece * SIDE, SIDE)]).astype(jnp.float32)

        if self.quantizers:
            hadamard.write_matrix(gpu, matrix)

        @pl.when((count > 0) & (head >= kv_heads))
        def prepare_queries() -> None:
            own = head - kv_heads
            target = queries.at[lax.div(own, self.group), tokens, lax.rem(own, self.group)]
            _write_floats(target, read(own * self.spacing, 0), queries.dtype)

        @pl.when((count > 0) & (head < kv_heads))
        def store_records() -> None:
            scales = defaultdict[int, Any](int)
            self._encode(read(keys + head, 1), 0, records, scales)
            self._encode(read(keys + kv_heads + head), 1, records, scales)
            _write_scales(records, scales)
            gpu.commit()

            @pl.loop(0, count)
            def _(token: Array) -> None:
                block, place = (given.slots[n, first + token] for n in range(2))
                record = records.at[token, : kv_cache.shape[2]]
                gpu.send(record, kv_cache.at[block, head, :, place])

            gpu.await_sent()

    def _position(self, stage: Any, norm: Any, angles: list[Any]) -> None:
        """In place, and in loops over a few columns, as a whole head's would fill the registers."""
        half = angles[0].shape[1] if angles else 0
        size = math.gcd(half, _TURNED_AT_ONCE)
        if norm is not None:
            squares = jnp.square(load(stage).astype(jnp.float32)).sum(axis=1)
            scale = lax.rsqrt(squares / self.dim + self.epsilon)

        def normed(columns: Any) -> Array:
            x = load(stage.at[:, columns]).astype(jnp.float32)
            if norm is None:
                return x
            return x * spread(scale, x) * spread(load(norm.at[columns], BY_COLUMN), x, 1)

        def put(columns: Any, x: Array) -> None:
            store(stage.at[:, columns], x.astype(stage.dtype))

        def turn(piece: Array) -> None:
            first, second = pl.ds(piece * size, size), pl.ds(piece * size + half, size)
            a, b, (cos, sin) = normed(first), normed(second), (load(x.at[:, first]) for x in angles)
            put(first, a * cos - b * sin)
            put(second, b * cos + a * sin)

        def only_norm(piece: Array) -> None:
            put(columns := pl.ds(piece * size, size), normed(columns))

        if half:
            pl.loop(0, half // size)(turn)
        if norm is not None and 2 * half < self.dim:
            pl.loop(2 * half // size, self.dim // size)(only_norm)

    def _encode(self, pieces: Pieces, which: int, records: Any, scales: dict[int, Any]) -> None:
        """Writes the planes of the keys (0) or values (1), and adds to the words of scales."""
        if not self.quantizers:
            return _write_floats(records.at[:, which], pieces, jnp.bfloat16)
        codec, _, encode = self.quantizers[which]
        size = self.dim // len(codec.scales)  # of a group
        span, step = max(size, SIDE), min(size, SIDE)
        if span == SIDE:  # a wider group is read twice, to spare registers
            pieces = cache(pieces)
        for start in range(0, self.dim, span):
            own = range(start // SIDE, (start + span) // SIDE)
            sizes = _largest(pieces, own)
            largest = [sizes[:, its].max(axis=1) for its in layouts.slices(SIDE, size)]
            for n in own:
                x, planes = pieces(n), defaultdict[int, Any](int)
                for at in range(0, SIDE, step):
                    codes, scale = encode(x[:, at : at + step], largest[at // size])
                    if not (first := n * SIDE + at) % size:
                        fields.scatter(scales, codec.scales.fields[first // size], scale)
                    for column in range(0, step, LANES):
                        field = codec.codes.fields[(first + column) // LANES]
                        fields.scatter(planes, field, codes[:, column : column + LANES])
                for plane, words in planes.items():
                    store(records.at[:, plane], words)


def _largest(pieces: Pieces, own: range) -> Array:
    """In a loop, or the compiler would keep all that it reads."""

    def raised(piece: Array, sizes: Array) -> Array:
        return jnp.maximum(sizes, jnp.abs(pieces(piece)))

    if len(own) == 1:
        return jnp.abs(pieces(own[0]))
    return lax.fori_loop(own.start, own.stop, raised, layouts.zeros((TOKENS, SIDE)))


def _write_floats(target: Any, pieces: Pieces, dtype: Any) -> None:
    for piece in range(target.shape[1] // SIDE):
        values = pieces(piece).astype(dtype).view(target.dtype)
        store(target.at[:, pl.ds(piece * SIDE, SIDE)], values)


def _write_scales(records: Any, scales: dict[int, Any]) -> None:
    """Each word is one lane of a plane."""
    for plane in sorted({word // LANES for word in scales}):
        target, words = records.at[:, plane], jnp.uint16(0)
        for word in (word for word in scales if word // LANES == plane):
            is_own = layouts.iota(target, 1) == word % LANES
            words = jnp.where(is_own, spread(scales[word], target), words)
        store(target, words)
