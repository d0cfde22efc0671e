"""Repacking a matrix into the panels that cpu_kernels/formats.h reads."""

from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.quant import Affine, Float8, Floats, Format, Tensor
from jaxinfer.quant.tensor import flat_shape, total_bytes

ROW_PADDING = 64


def held_format(format: Format, shape: tuple[int, ...]) -> Format:
    """The kernels take bfloat16 in pairs, which a small convolution's rows may not make, and FP8
    in groups of no other size than 128."""
    is_odd = len(shape) > 1 and format.name == "bfloat16" and shape[-1] % 2
    is_fine = isinstance(format, Float8) and format.group not in (None, 128)
    return Floats("float32") if is_odd or is_fine else format


def kernel_format(format: Format) -> Format:
    """Integers come with many kinds of scale and group. A kernel each would be slow to build."""
    if not isinstance(format, Affine) or format.groups_per_block > 1:
        return format
    if format in (Affine(format.bits, 32), Affine(format.bits, 32, has_min=True)):
        return format
    group = 128 if format.group % 128 == 0 else min(format.group, 32)
    return Affine(format.bits, group, has_min=True, scale_type="float32", zero_points=True)


def _for_kernel(matrix: Tensor) -> Tensor:
    """The same codes and values, with the levels widened and repeated as a kernel wants them."""
    given, wanted = matrix.format, kernel_format(matrix.format)
    if given == wanted or not (isinstance(given, Affine) and isinstance(wanted, Affine)):
        return matrix
    scales = matrix.parts["scales"].astype(np.float32)
    zeros = matrix.parts.get("zeros", np.full(scales.shape, given.zero, np.uint8))
    levels = {"scales": scales, "zeros": zeros}
    parts = {name: part.repeat(given.group // wanted.group, 1) for name, part in levels.items()}
    return Tensor(wanted, matrix.shape, matrix.parts | parts)


def block_columns(format: Format) -> int:
    return 2 if format.name == "bfloat16" else format.block


def layout(format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
    """The panels, and any row scales."""
    format, shape = kernel_format(format), flat_shape(shape, ROW_PADDING)
    padded = _panel_parts(format, (shape[0] + -shape[0] % ROW_PADDING, shape[1]))
    apart = {name: part for name, part in format.parts(shape).items() if name not in padded}
    return apart | {"panels": ShapeDtypeStruct((total_bytes(padded.values()),), np.uint8)}


def _panel_parts(format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
    return {name: part for name, part in format.parts(shape).items() if name != "row_scales"}


def interleave(matrix: Tensor, lanes: int, out: NDArray[np.uint8]) -> None:
    """Writes [panel][block][part][element of the part][row of the panel] into zeroed `out`."""
    matrix = _for_kernel(matrix)
    rows, columns = matrix.shape
    panels = (rows + -rows % ROW_PADDING) // lanes
    blocks = columns // block_columns(matrix.format)
    by_block, whole, at = out.reshape(panels, blocks, -1), rows // lanes, 0
    for name in _panel_parts(matrix.format, matrix.shape):
        part = _elements(matrix.parts[name], blocks)
        size = part.shape[2] * part.itemsize * lanes
        into = by_block[:, :, at : at + size].view(part.dtype).reshape(panels, blocks, -1, lanes)
        into = np.moveaxis(into, 3, 1)
        into[:whole] = part[: whole * lanes].reshape(whole, lanes, *part.shape[1:])
        into[whole : whole + 1, : rows % lanes] = part[whole * lanes :]
        at += size


def _elements(part: NDArray[Any], blocks: int) -> NDArray[Any]:
    """[rows, blocks, elements] of unsigned integers. Two bfloat16 make one element."""
    width = 4 if part.dtype.name == "bfloat16" else part.itemsize
    return np.ascontiguousarray(part).view(f"u{width}").reshape(len(part), blocks, -1)
