"""GGUF's block types as our formats. Those that have a function here keep every value.

Each function takes blocks as [blocks, bytes], and gives the format's parts for each block, with
the codes still one to a byte.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import TensorInfo
from jaxinfer.converters.gguf.header import Stored
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.quant import Affine, Floats, Format, Table, Tensor, bitplanes
from jaxinfer.quant.quantize import quantize

Bytes = NDArray[np.uint8]
Parts = dict[str, NDArray[Any]]

_ONE = np.ones(1, np.float16).view(np.uint8)


def _fields(data: Bytes, width: int, run: int) -> Bytes:
    """Splits bytes into `width`-bit fields: the lowest of each of `run` bytes, then the next."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & 2**width - 1).reshape(len(data), -1)


def _half(data: Bytes) -> NDArray[np.float16]:
    return data.view(np.float16)


def _q4_0(blocks: Bytes) -> Parts:
    scale, low = np.hsplit(blocks, [2])
    return {"scales": _half(scale), "codes": _fields(low, 4, 16)}


def _q5_0(blocks: Bytes) -> Parts:
    scale, high, low = np.hsplit(blocks, [2, 6])
    return {"scales": _half(scale), "codes": _fields(low, 4, 16) | _fields(high, 1, 1) << 4}


def _with_min(split: Callable[[Bytes], Parts]) -> Callable[[Bytes], Parts]:
    """Q4_1 and Q5_1 put an offset after the scale. It is added, where our min is subtracted."""

    def split_with_min(blocks: Bytes) -> Parts:
        scale, offset, rest = np.hsplit(blocks, [2, 4])
        return split(np.hstack([scale, rest])) | {"mins": -_half(offset)}

    return split_with_min


def _q8_0(blocks: Bytes) -> Parts:
    scale, signed = np.hsplit(blocks, [2])
    return {"scales": _half(scale), "codes": signed ^ 0x80}


def _six_bit_levels(head: Bytes) -> Parts:
    """Two float16, then eight 6-bit factors of each. The last four keep their top bits apart."""
    scale, minimum, scales, mins, last = np.hsplit(head, [2, 4, 8, 12])
    return {
        "scales": _half(scale),
        "mins": _half(minimum),
        "scale_factors": np.hstack([scales & 63, last & 15 | scales >> 6 << 4]),
        "min_factors": np.hstack([mins & 63, last >> 4 | mins >> 6 << 4]),
    }


def _q2_k(blocks: Bytes) -> Parts:
    factors, low, scale, minimum = np.hsplit(blocks, [16, 80, 82])
    levels: Parts = {"scales": _half(scale), "mins": _half(minimum), "factors": factors}
    return levels | {"codes": _fields(low, 2, 32)}


def _q3_k(blocks: Bytes) -> Parts:
    high, low, factors_low, factors_high, scale = np.hsplit(blocks, [32, 96, 104, 108])
    factors = _fields(factors_low, 4, 8) | _fields(factors_high, 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return {"scales": _half(scale), "scale_factors": factors.view(np.int8) - 32, "codes": codes}


def _q4_k(blocks: Bytes) -> Parts:
    head, low = np.hsplit(blocks, [16])
    return _six_bit_levels(head) | {"codes": _fields(low, 4, 32)}


def _q5_k(blocks: Bytes) -> Parts:
    head, high, low = np.hsplit(blocks, [16, 48])
    return _six_bit_levels(head) | {"codes": _fields(low, 4, 32) | _fields(high, 1, 32) << 4}


def _q6_k(blocks: Bytes) -> Parts:
    low, high, factors, scale = np.hsplit(blocks, [128, 192, 208])
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"scales": _half(scale), "scale_factors": factors.view(np.int8), "codes": codes}


def _iq4_xs(blocks: Bytes) -> Parts:
    scale, factors_high, factors_low, low = np.hsplit(blocks, [2, 4, 8])
    factors = _fields(factors_low, 4, 1) | _fields(factors_high, 2, 1) << 4
    codes = _fields(low, 4, 16)
    return {"scales": _half(scale), "scale_factors": factors.view(np.int8) - 32, "codes": codes}


def _mxfp4(blocks: Bytes) -> Parts:
    exponent, low = np.hsplit(blocks, [1])
    return {"scales": exponent, "codes": _fields(low, 4, 16)}


def _ternary(kind: Type, blocks: Bytes) -> Parts:
    """Values reach from -1 to 2, and two-bit codes from -2 to 1. So the scale is negated."""
    rest, scale = np.hsplit(blocks, [-2])
    units = gguf.dequantize(np.hstack([rest, np.tile(_ONE, (len(blocks), 1))]), kind)
    return {"scales": -_half(scale), "codes": (2 - units).astype(np.uint8)}


def _lattice(kind: Type, table: Table, steps: Callable[[Bytes], Bytes], blocks: Bytes) -> Parts:
    """IQ1, IQ2 and IQ3 index points of a lattice, whose coordinates are few. The `gguf` package
    knows those points, and gives them whole once the scale is 1. `steps` are each group's."""
    blocks = blocks.copy()
    if kind == Type.IQ1_M:  # its scale is the top nibbles of the last four words
        tops = blocks[:, -7::2]
        scale = np.ascontiguousarray(tops[:, ::2] >> 4 | tops[:, 1::2] & 0xF0)
        tops[:] = tops & 15 | _fields(_ONE[None], 4, 1) << 4
    else:
        scale, blocks[:, :2] = blocks[:, :2].copy(), _ONE
    factors = 2 * steps(blocks).view(np.int8) + 1
    scales, _ = table.levels({"scales": np.tile(_ONE, (len(blocks), 1)), "scale_factors": factors})
    units = gguf.dequantize(blocks, kind).reshape(*scales.shape, -1) / scales[..., None]
    codes = np.zeros(256, np.uint8)
    codes[list(table.values)] = range(16)
    return {"scales": _half(scale), "scale_factors": factors, "codes": codes[units.astype(np.int8)]}


def _last_nibbles(count: int) -> Callable[[Bytes], Bytes]:
    return lambda blocks: _fields(blocks[:, -count // 2 :], 4, 1)


def _iq1_m_steps(blocks: Bytes) -> Bytes:
    words = blocks[:, -8:].view(np.uint16)[..., None] >> np.arange(0, 12, 3, dtype=np.uint16)
    return (words & 7).astype(np.uint8).reshape(len(blocks), -1)


_LATTICES: dict[Type, tuple[Table, Callable[[Bytes], NDArray[Any]]]] = {
    Type.IQ1_S: (Table("iq1_s"), lambda blocks: blocks[:, 35::2] >> 4 & 7),
    Type.IQ1_M: (Table("iq1_m"), _iq1_m_steps),
    Type.IQ2_XXS: (Table("iq2_xxs"), lambda blocks: blocks[:, 9::8] >> 4),
    Type.IQ2_XS: (Table("iq2_xs"), _last_nibbles(16)),
    Type.IQ2_S: (Table("iq2_xs"), _last_nibbles(16)),
    Type.IQ3_XXS: (Table("iq3_xxs"), lambda blocks: blocks[:, 69::4] >> 4),
    Type.IQ3_S: (Table("iq3_s"), _last_nibbles(8)),
}
_FLOATS = {Type.F32: Floats("float32"), Type.F16: Floats("float16"), Type.BF16: Floats("bfloat16")}
_PACKED: dict[Type, tuple[Affine | Table, Callable[[Bytes], Parts]]] = {
    Type.Q4_0: (Affine(4, 32), _q4_0),
    Type.Q4_1: (Affine(4, 32, has_min=True), _with_min(_q4_0)),
    Type.Q5_0: (Affine(5, 32), _q5_0),
    Type.Q5_1: (Affine(5, 32, has_min=True), _with_min(_q5_0)),
    Type.Q8_0: (Affine(8, 32), _q8_0),
    Type.Q2_K: (Affine(2, 16, 16, has_min=True, nibble_factors=True), _q2_k),
    Type.Q3_K: (Affine(3, 16, 16), _q3_k),
    Type.Q4_K: (Affine(4, 32, 8, has_min=True), _q4_k),
    Type.Q5_K: (Affine(5, 32, 8, has_min=True), _q5_k),
    Type.Q6_K: (Affine(6, 16, 16), _q6_k),
    Type.IQ4_NL: (Table("iq4_nl"), _q4_0),
    Type.IQ4_XS: (Table("iq4_xs"), _iq4_xs),
    Type.MXFP4: (Table("mxfp4"), _mxfp4),
    **{kind: (Affine(2, 256), partial(_ternary, kind)) for kind in (Type.TQ1_0, Type.TQ2_0)},
    **{kind: (its[0], partial(_lattice, kind, *its)) for kind, its in _LATTICES.items()},
}
_REENCODED = Affine(8, 32)


def is_reencoded(stored: Stored) -> bool:
    return len(stored.shape) == 2 and stored.type not in _FLOATS and stored.type not in _PACKED


def weight_of(stored: Stored) -> Weight:
    return Weight(TensorInfo(_format(stored), stored.shape), lambda: read_tensor(stored))


def _format(stored: Stored) -> Format:
    if stored.type in _FLOATS:
        return _FLOATS[stored.type]
    try:
        gguf.dequantize(np.zeros((1, GGML_QUANT_SIZES[stored.type][1]), np.uint8), stored.type)
    except NotImplementedError:
        raise ModelError(
            f"{stored.path}: {stored.name} is {stored.type.name}, which is not supported"
        ) from None
    if len(stored.shape) != 2:
        return Floats("float32")
    return _REENCODED if is_reencoded(stored) else _PACKED[stored.type][0]


def read_tensor(stored: Stored) -> Tensor:
    def decoded(rows: slice) -> Tensor:
        return Tensor.of_floats(gguf.dequantize(stored.read(rows), stored.type))

    if stored.type in _FLOATS:
        dtype = jnp.dtype(_FLOATS[stored.type].dtype)
        return Tensor.of_floats(stored.read().view(dtype).reshape(stored.shape))
    if len(stored.shape) != 2:
        return Tensor.of_floats(decoded(slice(None)).decode().reshape(stored.shape))
    if is_reencoded(stored):
        return Tensor.from_rows(
            _REENCODED, stored.shape, lambda rows: quantize(decoded(rows), _REENCODED).parts
        )
    packed, split = _PACKED[stored.type]
    bits = packed.bits if isinstance(packed, Affine) else 4

    def encode(rows: slice) -> Parts:
        data = stored.read(rows)
        by_block = split(data.reshape(-1, GGML_QUANT_SIZES[stored.type][1]))
        parts = {name: part.reshape(len(data), -1) for name, part in by_block.items()}
        return parts | {"codes": bitplanes.pack(parts["codes"], bits)}

    return Tensor.from_rows(packed, stored.shape, encode)
