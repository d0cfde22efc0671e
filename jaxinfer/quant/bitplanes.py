"""Packing codes of 2 to 8 bits into 32-bit words.

A row is cut into chunks of 32 codes, and a chunk of b-bit codes takes b words. The bits of a code
are split into a low plane of 2, 4 or 8 bits and a high plane of the rest, whose words follow.
Within a plane, codes go four at a time into the four bytes of a word, so that one shift and one
mask give four neighbours, ready for a byte-wise dot product.
"""

from typing import Any

import numpy as np

from jaxinfer.quant.arrays import numpy_for

CHUNK = 32


def _planes(bits: int) -> list[tuple[int, int]]:
    """The width of each plane, and the bit of the code at which it starts."""
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    return [(low, 0), (bits - low, low)] if bits > low else [(low, 0)]


def places(bits: int, step: Any) -> list[tuple[int, int, Any, Any]]:
    """For each plane, its width and start, and the word and the shift of a chunk's nth four."""
    return [(w, start, start + step * w // 8, step * w % 8) for w, start in _planes(bits)]


def pack(codes: Any, bits: int) -> Any:
    """uint8 [rows, columns] as uint32 [rows, columns * bits / 32]."""
    fours = codes.ravel().view(np.uint32).reshape(len(codes), -1, CHUNK // 4)
    words: list[Any] = [0] * bits
    for step in range(CHUNK // 4):
        for width, start, word, shift in places(bits, step):
            mask = np.uint32(0x01010101 * (2**width - 1))
            words[word] |= (fours[..., step] >> start & mask) << shift
    return numpy_for(codes).stack(words, axis=-1).reshape(len(codes), -1)


def unpack(words: Any, bits: int) -> Any:
    """The inverse of `pack`, giving uint32, for NumPy and JAX arrays alike."""
    rows = words.shape[0]
    chunks = words.reshape(rows, -1, bits, 1, 1)
    codes = 0
    for width, start in _planes(bits):
        shifts = np.add.outer(np.arange(0, 8, width), np.arange(0, 32, 8)).astype(np.uint32)
        plane = chunks[:, :, start : start + width] >> shifts & 2**width - 1
        codes |= plane.reshape(rows, -1) << start
    return codes
