"""What the kernels share."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

# No reduction crosses warps. Without scratch for one, two attention blocks fit a multiprocessor.
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
# A reduction to a scalar passes a word for each warp through scratch, between two barriers. All
# warpgroups of a block would share that scratch, so these are for kernels that have only one.
REDUCING_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=16)
THREADS = 128  # of a warpgroup


def operand(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory for 16-bit matrices, tiled and swizzled as wgmma reads them."""
    transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load_word(tile: Any) -> Array:
    """A [64, LANES] tile in registers. A warp reads 128 adjacent bytes, so no banks conflict."""
    return plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)  # type: ignore[call-arg, unused-ignore]


def copy_words(source: Any, tiles: Any, barrier: Any) -> None:
    """In bounds and contiguous, this is one bulk copy rather than a tensor copy of 16-byte rows."""
    plgpu.copy_gmem_to_smem(source, tiles, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def load_dealt(source: Any) -> Array:
    """A vector, dealt to the threads an element at a time, so that it may begin at any address."""
    return plgpu.load(source, layout=_dealing(source.size))


def dealt(size: int, value: Any) -> Array:
    """A vector of one value, in that layout."""
    return plgpu.layout_cast(jnp.full(size, value, jnp.result_type(value)), _dealing(size))


def indices(size: int) -> Array:
    """0, 1, 2 and so on, in that layout."""
    return plgpu.layout_cast(lax.iota(jnp.int32, size), _dealing(size))


def _dealing(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=1)
