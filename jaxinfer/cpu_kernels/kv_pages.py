"""One head's keys or values for a page of tokens, in each format of `quant.kv`.

Keys lie [dim, token], so that one vector holds the scores of several tokens, and values lie
[token, dim]. A page can `write` a token, and can be `read` as a matrix of floats or bfloat16. A
quantized page is decoded for that into a buffer that stays in the core's cache.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxinfer.cpu_kernels.inputs import largest_size
from jaxinfer.cpu_kernels.language import (
    Int,
    Lanes,
    Ref,
    Value,
    copy,
    lane_numbers,
    lanes,
    loop,
    maximum,
    routine,
    scratch,
    vectors,
    where,
)
from jaxinfer.quant.kv import PAGE_TOKENS, Encoding, FloatKV, KVFormat
from jaxinfer.quant.minifloats import E2M1_MAX, E4M3_MAX, from_e2m1, from_e4m3, to_e2m1, to_e4m3


@routine
def hadamard(x: Ref) -> None:
    """Sylvester's transform, made orthonormal, and so its own inverse."""
    (dim,) = x.shape
    for part in vectors(dim):
        own = x[part] * dim**-0.5
        for distance in _doublings(1, lanes()):
            own = own.exchange(distance) + where(lane_numbers() & distance != 0, -own, own)
        x[part] = own
    for distance in _doublings(lanes(), dim):
        for start in loop(0, dim, 2 * distance):
            for part in vectors(distance):
                low, high = part + start, part + (start + distance)
                x[low], x[high] = x[low] + x[high], x[low] - x[high]


def _doublings(start: int, stop: int) -> list[int]:
    return [start << n for n in range((stop // start).bit_length() - 1)]


def _matrix(width: int, by_dim: bool) -> tuple[int, int]:
    return (width, PAGE_TOKENS) if by_dim else (PAGE_TOKENS, width)


def _put(matrix: Ref, by_dim: bool, token: Int, row: Ref) -> None:
    if by_dim:
        for d in loop(row.shape[0]):
            matrix[d, token] = row[d]
    else:
        copy(matrix[token], row)


@dataclass(frozen=True)
class FloatPage:
    element: str
    dim: int
    by_dim: bool

    is_rotated = False

    @property
    def type(self) -> np.dtype[Any]:
        return np.dtype((jnp.dtype(self.element), _matrix(self.dim, self.by_dim)))

    def write(self, page: Ref, token: Value, x: Ref) -> None:
        row = scratch(page.dtype, self.dim)
        for part in vectors(self.dim):
            row[part] = x[part]
        _put(page, self.by_dim, token, row)

    def read(self, page: Ref) -> Ref:
        return page

    def read_token(self, page: Ref, token: Value, out: Ref) -> None:
        for part in vectors(self.dim):
            out[part] = page[token, part]


@dataclass(frozen=True)
class QuantizedPage:
    """With 4-bit codes, a byte has a dimension of the first half below the same of the second."""

    encoding: Encoding
    dim: int
    by_dim: bool

    @property
    def is_rotated(self) -> bool:
        return self.encoding.rotated

    @property
    def _width(self) -> int:
        """The bytes of a token's codes."""
        return 2 * self.encoding.code_words(self.dim)

    @property
    def _group(self) -> int:
        return self.dim // self.encoding.groups(self.dim)

    @property
    def type(self) -> np.dtype[Any]:
        scale = np.uint8 if self.encoding.codes == "nvfp4" else np.float16
        codes = "codes", np.uint8, _matrix(self._width, self.by_dim)
        return np.dtype([codes, ("scales", scale, (self.dim // self._group, PAGE_TOKENS))])

    def write(self, page: Ref, token: Value, given: Ref) -> None:
        x, codes = scratch(np.float32, self.dim), scratch(np.uint8, self.dim)
        copy(x, given)
        if self.is_rotated:
            hadamard(x)
        for group in loop(self.dim // self._group):
            parts = [Lanes(group * self._group + d) for d in range(0, self._group, lanes())]
            largest, poison = largest_size([x[part] for part in parts])
            page["scales", group, token] = stored = self._scale_for(largest + poison)
            scale = self._widen(stored)
            for part in vectors(self._group):
                at = part + group * self._group
                codes[at] = self._encode(x[at] / where(scale == 0, 1.0, scale))
        if self._width < self.dim:
            for part in vectors(self._width):
                codes[part] |= codes[part + self._width] << 4
        _put(page["codes"], self.by_dim, token, codes[: self._width])

    def _scale_for(self, largest: Value) -> Value:
        if self.encoding.codes == "nvfp4":
            return to_e4m3(maximum(largest / E2M1_MAX, 2**-9))
        return (largest / (E4M3_MAX if self.encoding.codes == "fp8" else 127)).astype(np.float16)

    def _widen(self, scale: Value) -> Value:
        return from_e4m3(scale) if self.encoding.codes == "nvfp4" else scale.astype(np.float32)

    def _encode(self, x: Value) -> Value:
        if self.encoding.codes == "int8":
            return x.clip(-127, 127).rint()
        return to_e2m1(x) if self.encoding.codes == "nvfp4" else to_e4m3(x)

    def _decode(self, bytes: Value, first: int) -> Value:
        """Of the half that begins at that dimension."""
        if self.encoding.codes == "nvfp4":
            return from_e2m1(bytes.astype(np.uint16) >> (4 if first else 0))
        return bytes.view(np.int8) if self.encoding.codes == "int8" else from_e4m3(bytes)

    def read(self, page: Ref) -> Ref:
        out = scratch(np.float32, *_matrix(self.dim, self.by_dim))
        parts = list(map(Lanes, range(0, PAGE_TOKENS, lanes())))
        if self.by_dim:
            for first in range(0, self.dim, self._width):
                for start in loop(0, self._width, self._group):
                    stored = page["scales", (first + start) // self._group]
                    scales = [self._widen(stored[part]) for part in parts]
                    for d in loop(start, start + self._group):
                        for part, scale in zip(parts, scales, strict=True):
                            out[first + d, part] = (
                                self._decode(page["codes", d, part], first) * scale
                            )
        else:
            wide = scratch(np.float32, *page["scales"].shape)
            for group in loop(wide.shape[0]):
                for part in parts:
                    wide[group, part] = self._widen(page["scales", group, part])
            for token in loop(PAGE_TOKENS):
                self._decode_token(page["codes", token], wide[:, token], out[token])
        return out

    def read_token(self, page: Ref, token: Value, out: Ref) -> None:
        scales = scratch(np.float32, self.dim // self._group)
        for group in loop(scales.shape[0]):
            scales[group] = self._widen(page["scales", group, token])
        self._decode_token(page["codes", token], scales, out)

    def _decode_token(self, codes: Ref, scales: Ref, out: Ref) -> None:
        step = min(self._group, 64)
        for first in range(0, self.dim, self._width):
            for start in loop(0, self._width, step):
                scale = scales[(first + start) // self._group]
                for part in (Lanes(start + d) for d in range(0, step, lanes())):
                    out[part + first] = self._decode(codes[part], first) * scale


Page: TypeAlias = FloatPage | QuantizedPage


def page_formats(format: KVFormat, dim: int, *, is_sparse: bool) -> tuple[Page, Page]:
    """For sparse attention, keys lie as values do, so that a query touches none but its own."""
    if isinstance(format, FloatKV):
        return FloatPage(format.dtype, dim, not is_sparse), FloatPage(format.dtype, dim, False)
    return QuantizedPage(format.keys, dim, not is_sparse), QuantizedPage(format.values, dim, False)
