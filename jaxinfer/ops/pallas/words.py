"""Repacking a matrix into the words that pallas_kernels/codec.py describes.

The kernels decode to float16, whose range is narrow. So each row's scales are brought near the top
of that range, and a float32 factor for the row is applied after the product.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.pallas_kernels import fields
from jaxinfer.pallas_kernels.codec import CHUNK_COLUMNS, LANE_COLUMNS, TILE_ROWS, Codec
from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Format, Table, Tensor, bitplanes
from jaxinfer.quant.tensor import flat_shape, in_slabs

ROW_PADDING = 2 * TILE_ROWS
_TOP = 2**14


class _Rows(NamedTuple):
    """The bits of each field, by column, and each row's factor."""

    codes: NDArray[Any]
    levels: list[NDArray[Any]]  # those that the codec has, in its order
    factors: NDArray[Any]


@cache
def codec_for(format: Format) -> Codec:
    if isinstance(format, Floats):
        return Codec(fields.halves(LANE_COLUMNS, 0))
    if isinstance(format, NVFP4):
        codes = fields.e2m1(LANE_COLUMNS)
        return Codec(codes, fields.e4m3(2, codes.end, gain=2**15))
    if isinstance(format, Float8):
        codes = fields.e4m3(LANE_COLUMNS)
        return Codec(codes, fields.halves(int(bool(format.group)), codes.end))
    if isinstance(format, Table):  # registers have no lookup, so other tables widen to 8 bits
        is_e2m1 = format.name == "mxfp4"
        codes = fields.e2m1(LANE_COLUMNS) if is_e2m1 else fields.integers(LANE_COLUMNS, 8, 128)
        return Codec(codes, fields.halves(1, codes.end))
    assert isinstance(format, Affine)
    codes = fields.integers(LANE_COLUMNS, format.bits, format.zero)
    scales = fields.halves(-(-LANE_COLUMNS // format.group), codes.end)
    offsets = fields.halves(len(scales) * format.has_min, scales.end)
    return Codec(codes, scales, **{"zeros" if format.zero_points else "mins": offsets})


def layout(format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
    shape = flat_shape(shape, ROW_PADDING)
    rows, chunks = shape[0] + -shape[0] % ROW_PADDING, -(-shape[1] // CHUNK_COLUMNS)
    words = (rows // TILE_ROWS, chunks, codec_for(format).words, TILE_ROWS, fields.LANES)
    return {
        "words": ShapeDtypeStruct(words, np.uint16),
        "factors": ShapeDtypeStruct(shape[:1], np.float32),
    }


def arrange(matrix: Tensor) -> dict[str, NDArray[Any]]:
    matrix = matrix.flattened(ROW_PADDING)
    parts = {n: np.zeros(p.shape, p.dtype) for n, p in layout(matrix.format, matrix.shape).items()}
    codec, (rows, columns) = codec_for(matrix.format), matrix.shape

    def fill(slab: slice) -> None:
        codes, levels, parts["factors"][slab] = _rows(matrix.take_rows(slab))
        tiles = parts["words"][slab.start // TILE_ROWS : -(-slab.stop // TILE_ROWS)]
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
            for field, values in zip(numbers.fields, by_field, strict=True):
                fields.scatter(words, field, values)
        tiles[...] = np.moveaxis(words, 0, 2)

    in_slabs(rows, TILE_ROWS * max(1, 2**15 // columns), fill)
    return parts


def _rows(matrix: Tensor) -> _Rows:
    format, parts = matrix.format, matrix.parts
    if isinstance(format, Floats):
        _, (values,), factors = _normalized(np.empty(0), 1, matrix.decode())
        return _Rows(values, [], factors)
    if isinstance(format, NVFP4):
        codes = fields.e2m1_bits(bitplanes.unpack(parts["codes"], 4))
        return _Rows(codes, [fields.e4m3_bits(parts["scales"])], parts["row_scales"][:, 0] * 2**7)
    if isinstance(format, Float8):
        codes = fields.e4m3_bits(parts["codes"])
        if format.group is None:
            return _Rows(codes, [], parts["row_scales"][:, 0] * 2**8)
        return _normalized(codes, 2, parts["scales"] * 2**8)
    if isinstance(format, Table):
        codes, scales = bitplanes.unpack(parts["codes"], 4), format.levels(parts)[0]
        if format.name == "mxfp4":  # its table is E2M1 doubled
            return _normalized(fields.e2m1_bits(codes), 1, scales * 2**15)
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
