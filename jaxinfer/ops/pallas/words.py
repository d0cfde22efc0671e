"""Repacking a matrix for the matmul kernel: FP8 as its own bytes, which the tensor cores read, and
all else as the words that pallas_kernels/codec.py describes.

Words decode to float16, whose range is narrow. So each row's scales are brought near the top of
that range, and a float32 factor for the row is applied after the product.
"""

from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.pallas_kernels import fields
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.codec import CHUNK_COLUMNS, LANE_COLUMNS, TILE_ROWS, Codec
from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Format, Table, Tensor, bitplanes
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.tensor import flat_shape, in_slabs

ROW_PADDING = 2 * TILE_ROWS
_TOP = 2**14
_BYTE_COLUMNS = 128  # of a chunk of FP8


class _Rows(NamedTuple):
    """The bits of each field, by column, and each row's factor."""

    codes: NDArray[Any]
    levels: list[NDArray[Any]]  # those that the codec has, in its order
    factors: NDArray[Any]


@cache
def codec_for(format: Format, gpu: Architecture) -> Codec | None:
    e2m1 = (fields.NibblePairs.of if gpu.has_fp4 else fields.e2m1)(LANE_COLUMNS)
    if isinstance(format, Floats):
        return Codec(fields.halves(LANE_COLUMNS, 0))
    if isinstance(format, NVFP4):
        return Codec(e2m1, fields.e4m3(2, e2m1.end, gain=2 * _e2m1_loss(gpu)))
    if isinstance(format, Float8):
        codes = fields.e4m3(LANE_COLUMNS)
        is_fine = (format.group or 0) % _BYTE_COLUMNS  # a chunk of bytes has one scale
        return Codec(codes, fields.halves(1, codes.end)) if is_fine else None
    if isinstance(format, Table) and format.is_mirrored:
        entries = fields.Mirrored.of(LANE_COLUMNS, format.values)
        return Codec(entries, fields.halves(LANE_COLUMNS // format.group, entries.end))
    if isinstance(format, Table):  # registers have no lookup, so other tables widen to 8 bits
        codes = e2m1 if format.name == "mxfp4" else fields.integers(LANE_COLUMNS, 8, 128)
        return Codec(codes, fields.halves(1, codes.end))
    assert isinstance(format, Affine)
    codes = fields.integers(LANE_COLUMNS, format.bits, format.zero)
    scales = fields.halves(-(-LANE_COLUMNS // format.group), codes.end)
    offsets = fields.halves(len(scales) * format.has_min, scales.end)
    return Codec(codes, scales, **{"zeros" if format.zero_points else "mins": offsets})


def _e2m1_loss(gpu: Architecture) -> int:
    """By which such codes are too small, once read."""
    return 1 if gpu.has_fp4 else 2**14


def layout(
    format: Format, shape: tuple[int, ...], gpu: Architecture
) -> dict[str, ShapeDtypeStruct]:
    rows, columns = flat_shape(shape, ROW_PADDING)
    tiles = (rows + -rows % ROW_PADDING) // TILE_ROWS
    parts = {"factors": ShapeDtypeStruct((tiles, TILE_ROWS), np.float32)}
    if codec := codec_for(format, gpu):
        words = (tiles, -(-columns // CHUNK_COLUMNS), codec.words, TILE_ROWS, fields.LANES)
        return parts | {"codes": ShapeDtypeStruct(words, np.uint16)}
    chunks = (tiles, -(-columns // _BYTE_COLUMNS), TILE_ROWS)
    parts["codes"] = ShapeDtypeStruct((*chunks, _BYTE_COLUMNS), jnp.float8_e4m3fn)
    return parts | ({"scales": ShapeDtypeStruct(chunks, np.float32)} if format.block > 1 else {})


def look_up(table: Tensor, ids: Array, gpu: Architecture) -> Array:
    """Rows of an arranged matrix, in float32."""
    parts, (tiles, rows) = table.parts, jnp.divmod(ids, TILE_ROWS)
    if codec := codec_for(table.format, gpu):
        words = jnp.moveaxis(parts["codes"][tiles, :, :, rows], 2, 0)
        values = jnp.stack(codec.decode(words, range(LANE_COLUMNS)), axis=-1)
    else:
        values = parts["codes"][tiles, :, rows].astype(jnp.float32)
        values *= parts["scales"][tiles, :, rows, None] if "scales" in parts else 1
    return values.reshape(len(ids), -1)[:, : table.shape[1]] * parts["factors"][tiles, rows, None]


def arrange(matrix: Tensor, gpu: Architecture) -> dict[str, Any]:
    """On the host, a few rows at a time, or else on the device that has it."""
    matrix = matrix.flattened(ROW_PADDING)
    shapes, (rows, columns) = layout(matrix.format, matrix.shape, gpu), matrix.shape
    if matrix.is_on_device:
        return {name: _padded(its, shapes[name].shape) for name, its in _tiles(matrix, gpu).items()}
    parts = {name: np.zeros(like.shape, like.dtype) for name, like in shapes.items()}

    def fill(slab: slice) -> None:
        for name, tiles in _tiles(matrix.take_rows(slab), gpu).items():
            parts[name][slab.start // TILE_ROWS :][: len(tiles)] = tiles

    in_slabs(rows, TILE_ROWS * max(1, 2**15 // columns), fill)
    return parts


def _tiles(matrix: Tensor, gpu: Architecture) -> dict[str, Any]:
    """The parts of `layout`, as far as they hold its rows."""
    given, (rows, columns) = matrix.parts, matrix.shape
    xp, count = numpy_for(next(iter(given.values()))), -(-rows // TILE_ROWS)

    def tiled(values: Any, chunks: int, width: int) -> Any:
        padded = _padded(values, (count * TILE_ROWS, chunks * width))
        return padded.reshape(count, TILE_ROWS, chunks, width).swapaxes(1, 2)

    if codec := codec_for(matrix.format, gpu):
        codes, levels, factors = _rows(matrix, gpu)
        chunks, lanes = -(-columns // CHUNK_COLUMNS), -(-columns // LANE_COLUMNS)
        words = [
            xp.zeros((count, chunks, TILE_ROWS, fields.LANES), "u2") for _ in range(codec.words)
        ]
        runs = filter(None, (codec.codes, *codec.levels))
        for numbers, bits in zip(runs, [codes, *levels], strict=True):
            # By lane: a scale for more than a lane's columns is repeated.
            bits = bits.astype(np.uint16).repeat(max(1, len(numbers) * lanes // bits.shape[1]), 1)
            tiles = tiled(bits, chunks, fields.LANES * len(numbers))
            by_field = xp.moveaxis(tiles.reshape(*words[0].shape, -1), -1, 0).ravel()
            for index, values in enumerate(by_field.reshape(-1, *words[0].shape)):
                numbers.write(words, index, values)
        parts = {"codes": xp.stack(words, axis=2)}
    else:
        chunks = -(-columns // _BYTE_COLUMNS)
        factors = given["row_scales"][:, 0] if "row_scales" in given else xp.ones(rows, "f4")
        parts = {"codes": tiled(given["codes"], chunks, _BYTE_COLUMNS).view(jnp.float8_e4m3fn)}
        if "scales" in given:
            scales = given["scales"].repeat(matrix.format.block // _BYTE_COLUMNS, axis=1)
            parts["scales"] = tiled(scales, chunks, 1)[..., 0]
    return parts | {"factors": tiled(factors[:, None], 1, 1).reshape(count, TILE_ROWS)}


def _padded(array: Any, shape: tuple[int, ...]) -> Any:
    """With zeros."""
    lacking = [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else numpy_for(array).pad(array, lacking)


def _rows(matrix: Tensor, gpu: Architecture) -> _Rows:
    format, parts = matrix.format, matrix.parts
    if isinstance(format, Floats):
        _, (values,), factors = _normalized(np.empty(0), 1, matrix.decode())
        return _Rows(values, [], factors)
    if isinstance(format, NVFP4):
        codes = fields.e2m1_bits(bitplanes.unpack(parts["codes"], 4))
        return _Rows(codes, [fields.e4m3_bits(parts["scales"])], parts["row_scales"][:, 0] * 2**7)
    if isinstance(format, Float8):
        return _normalized(fields.e4m3_bits(parts["codes"]), 2, parts["scales"] * 2**8)
    if isinstance(format, Table):
        codes, scales = bitplanes.unpack(parts["codes"], 4), format.levels(parts)[0]
        if format.name == "mxfp4":  # its table is E2M1 doubled
            loss = _e2m1_loss(gpu)
            return _normalized(fields.e2m1_bits(codes), max(1, 8 // loss), scales * 2 * loss)
        if format.is_mirrored:
            return _normalized(codes, max(format.values), scales)
        return _normalized(np.array(format.values)[codes] + 128, 2**8, scales)
    assert isinstance(format, Affine)
    codes, (scales, mins) = bitplanes.unpack(parts["codes"], format.bits), format.levels(parts)
    if not format.zero_points:
        return _normalized(codes, 2**format.bits, scales, mins)
    rows = _normalized(codes, 2**format.bits, scales)
    return rows._replace(levels=[*rows.levels, parts["zeros"].astype(np.float16).view(np.uint16)])


def _normalized(codes: NDArray[Any], largest_code: int, scales: Any, mins: Any = None) -> _Rows:
    levels = [scales] if mins is None else [scales, mins]
    xp, reach = numpy_for(scales), abs(scales) * largest_code + (0 if mins is None else abs(mins))
    factors = xp.ldexp(np.float32(1), xp.frexp(reach.max(axis=1, keepdims=True) / _TOP)[1])
    return _Rows(
        codes, [(x / factors).astype(np.float16).view(np.uint16) for x in levels], factors[:, 0]
    )
