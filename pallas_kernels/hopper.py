"""What the kernels share."""

from typing import Any

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

# No reduction crosses warps. Without scratch for one, two attention blocks fit a multiprocessor.
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)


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
