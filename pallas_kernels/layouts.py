"""How the kernels lay out tiles, in registers and in shared memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import inline

# No reduction crosses warps. Without scratch for one, two attention blocks fit a multiprocessor.
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
# A reduction to a scalar passes a word for each warp through scratch, between two barriers. All
# warpgroups of a block would share that scratch, so these are for kernels that have only one.
REDUCING_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=16)
THREADS, TILE = inline.THREADS, inline.TILE
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)


def operand(shape: tuple[int, ...], dtype: Any, swizzle: int = 128) -> Any:
    """Shared memory for matrices, tiled and swizzled as the tensor cores read them."""
    size = jnp.dtype(dtype).itemsize
    swizzle = min(swizzle, shape[-1] * size)
    tiling = plgpu.TilingTransform((8, swizzle // size))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def slices(size: int, most: int = 64) -> list[slice]:
    """Of a tile's columns, to spare registers."""
    return [slice(start, min(size, start + most)) for start in range(0, size, most)]


def by_strips(tile: Any, work: Callable[[Array, Any], None]) -> None:
    """`work(number, strip)` for those slices of an `operand`. Unrolled, they would spill."""
    width = math.gcd(64, tile.shape[1])
    pl.loop(0, tile.shape[1] // width)(lambda n: work(n, tile.at[:, pl.ds(n * width, width)]))


def tiled_rows(rows: int) -> int:
    """With the padding that a copy in tiles of 8 rows needs. It can clip only a single tile."""
    return rows if rows < 8 else rows + -rows % 8


def load(source: Any, layout: Any = TILE) -> Array:
    """With any strides, whether or not Mosaic can prove that no banks conflict."""
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def store(target: Any, values: Array) -> None:
    """Likewise. Before jax 0.12, every store is such."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, values, optimized=False)
    else:
        target[...] = values


def load_dealt(source: Any) -> Array:
    """A vector, dealt to the threads an element at a time, so that it may begin at any address."""
    return plgpu.load(source, layout=_dealing(source.size))  # type: ignore[call-arg, unused-ignore]


def dealt(size: int, value: Any) -> Array:
    """A vector of one value, in that layout."""
    return plgpu.layout_cast(jnp.full(size, value, jnp.result_type(value)), _dealing(size))


def indices(size: int) -> Array:
    """0, 1, 2 and so on, in that layout."""
    return plgpu.layout_cast(lax.iota(jnp.int32, size), _dealing(size))


def _dealing(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=1)


def spread(vector: Array, like: Any, axis: int = 0) -> Array:
    """A vector that runs along that axis, repeated along the other."""
    return lax.broadcast_in_dim(vector, like.shape, [axis])


def iota(like: Any, axis: int, layout: Any = TILE) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=layout)


def zeros(shape: tuple[int, ...], layout: Any = TILE) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


@dataclass(frozen=True)
class Word:
    """A tile of 16-bit words for `fields` to read, which masks all that a shift brings in."""

    bits: Array

    def __lshift__(self, places: int) -> Array:
        return inline.shift_pairs(self.bits, places)

    def __rshift__(self, places: int) -> Array:
        return inline.shift_pairs(self.bits, -places)

    def __and__(self, mask: Any) -> Array:
        return self.bits & mask

    def widen_nibbles(self, byte: int) -> Array:
        return inline.widen_nibbles(self.bits, byte)
