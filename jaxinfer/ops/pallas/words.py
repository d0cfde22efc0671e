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


def arrange(matrix: Tensor, gpu: Architecture) -> dict[str, NDArray[Any]]:
    matrix = matrix.flattened(ROW_PADDING)
    shapes = layout(matrix.format, matrix.shape, gpu)
    parts = {name: np.zeros(like.shape, like.dtype) for name, like in shapes.items()}
    (rows, columns), factors = matrix.shape, parts["factors"].reshape(-1)
    codec = codec_for(matrix.format, gpu)

    def fill_bytes(slab: slice) -> None:
        given, own = matrix.take_rows(slab).parts, _tiles_of(slab)
        factors[slab] = given["row_scales"][:, 0] if "row_scales" in given else 1
        _lay_in_tiles(given["codes"], parts["codes"][own].view(np.uint8))
        if "scales" in given:
            scales = given["scales"].repeat(matrix.format.block // _BYTE_COLUMNS, axis=1)
            _lay_in_tiles(scales, parts["scales"][own, ..., None])

    def fill_words(slab: slice) -> None:
        assert codec
        codes, levels, factors[slab] = _rows(matrix.take_rows(slab), gpu)
        tiles = parts["codes"][_tiles_of(slab)]
        words = np.zeros((codec.words, *tiles[:, :, 0].shape), np.uint16)
        for numbers, bits in zip(
            filter(None, (codec.codes, *codec.levels)), [codes, *levels], strict=True
        ):
            # By lane: a scale for more than a lane's columns is repeated.
            bits = bits.repeat(
                max(1, len(numbers) * -(-columns // LANE_COLUMNS) // bits.shape[1]), 1
            )
            padded = np.zeros((len(tiles) * TILE_ROWS, words[0, 0, :, 0].size * len(numbers)), "u2")
            padded[: len(bits), : bits.shape[1]] = bits
            by_field = padded.reshape(len(tiles), TILE_ROWS, -1, fields.LANES, len(numbers))
            by_field = np.ascontiguousarray(by_field.transpose(4, 0, 2, 1, 3))
            for index, values in enumerate(by_field):
                numbers.write(words, index, values)
        tiles[...] = np.moveaxis(words, 0, 2)

    in_slabs(rows, TILE_ROWS * max(1, 2**15 // columns), fill_words if codec else fill_bytes)
    return parts


def _tiles_of(rows: slice) -> slice:
    return slice(rows.start // TILE_ROWS, -(-rows.stop // TILE_ROWS))


def _lay_in_tiles(matrix: NDArray[Any], tiles: NDArray[Any]) -> None:
    """Into [tiles, chunks, TILE_ROWS, columns], with zeros for padding."""
    count, chunks, _, columns = tiles.shape
    lacking = (0, count * TILE_ROWS - len(matrix)), (0, chunks * columns - matrix.shape[1])
    tiles[...] = np.pad(matrix, lacking).reshape(count, TILE_ROWS, chunks, columns).swapaxes(1, 2)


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
        return _normalized(np.array(format.values)[codes] + 128, 2**8, scales)
    assert isinstance(format, Affine)
    codes, (scales, mins) = bitplanes.unpack(parts["codes"], format.bits), format.levels(parts)
    if not format.zero_points:
        return _normalized(codes, 2**format.bits, scales, mins)
    rows = _normalized(codes, 2**format.bits, scales)
    return rows._replace(levels=[*rows.levels, parts["zeros"].astype(np.float16).view(np.uint16)])


def _normalized(codes: NDArray[Any], largest_code: int, scales: Any, mins: Any = None) -> _Rows:
    levels = [scales] if mins is None else [scales, mins]
    reach = np.abs(scales) * largest_code + (0 if mins is None else np.abs(mins))
    factors = np.ldexp(np.float32(1), np.frexp(reach.max(axis=1, keepdims=True) / _TOP)[1])
    return _Rows(
        codes, [(x / factors).astype(np.float16).view(np.uint16) for x in levels], factors[:, 0]
    )
