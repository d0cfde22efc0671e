"""GGUF's block types as our formats, with no value changed.

Each function takes blocks as [blocks, bytes], and gives the format's parts for each block, with
the codes still one to a byte.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from jaxinfer.converters.gguf.header import Stored
from jaxinfer.errors import ModelError
from jaxinfer.quant import Affine, Floats, Format, Tensor, bitplanes

Bytes = NDArray[np.uint8]
Parts = dict[str, NDArray[Any]]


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


def _q4_k(blocks: Bytes) -> Parts:
    head, low = np.hsplit(blocks, [16])
    return _six_bit_levels(head) | {"codes": _fields(low, 4, 32)}


def _q6_k(blocks: Bytes) -> Parts:
    low, high, factors, scale = np.hsplit(blocks, [128, 192, 208])
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"scales": _half(scale), "scale_factors": factors.view(np.int8), "codes": codes}


_FLOATS = {Type.F32: Floats("float32"), Type.F16: Floats("float16"), Type.BF16: Floats("bfloat16")}
_PACKED: dict[Type, tuple[Affine, Callable[[Bytes], Parts]]] = {
    Type.Q4_0: (Affine(4, 32), _q4_0),
    Type.Q5_0: (Affine(5, 32), _q5_0),
    Type.Q8_0: (Affine(8, 32), _q8_0),
    Type.Q4_K: (Affine(4, 32, 8, has_min=True), _q4_k),
    Type.Q6_K: (Affine(6, 16, 16), _q6_k),
}


def format_of(stored: Stored) -> Format:
    if stored.type in _FLOATS:
        return _FLOATS[stored.type]
    if stored.type in _PACKED and len(stored.shape) == 2:
        return _PACKED[stored.type][0]
    known = ", ".join(kind.name for kind in [*_FLOATS, *_PACKED])
    raise ModelError(f"{stored.path}: {stored.name} is {stored.type.name}; jaxinfer reads {known}")


def read_tensor(stored: Stored) -> Tensor:
    if isinstance(format := format_of(stored), Floats):
        return Tensor.of_floats(stored.read().view(jnp.dtype(format.dtype)).reshape(stored.shape))
    packed, split = _PACKED[stored.type]

    def encode(rows: slice) -> Parts:
        data = stored.read(rows)
        by_block = split(data.reshape(-1, GGML_QUANT_SIZES[stored.type][1]))
        parts = {name: part.reshape(len(data), -1) for name, part in by_block.items()}
        return parts | {"codes": bitplanes.pack(parts["codes"], packed.bits)}

    return Tensor.from_rows(packed, stored.shape, encode)
