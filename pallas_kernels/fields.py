"""Narrow numbers as bit fields of 16-bit words, which shifts and masks turn into float16.

GPUs convert few narrow types, and most not FP4. But the bits of a narrow float, moved to the
right place in a float16, are that number times a power of two. And an integer n, or-ed into the
bits of 1024.0, is 1024 + n. All of this works on NumPy and JAX arrays, and inside kernels.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

import numpy as np

LANES = 8  # words lie in tiles of [64, LANES], the narrowest that fill a wgmma fragment


class Bits(NamedTuple):
    """`words[word] << shift & mask`. A negative shift goes right."""

    word: int
    shift: int
    mask: int


Field = tuple[Bits, ...]


def _shifted(x: Any, shift: int) -> Any:
    return x << shift if shift > 0 else x >> -shift if shift < 0 else x


def gather(words: Any, field: Field) -> Any:
    return reduce(or_, (_shifted(words[w], shift) & np.uint16(mask) for w, shift, mask in field))


def scatter(words: Any, field: Field, bits: Any) -> None:
    """The inverse of `gather`, into zeroed words."""
    for word, shift, mask in field:
        words[word] |= _shifted(bits & np.uint16(mask), -shift)


@dataclass(frozen=True)
class Numbers:
    """A run of numbers, the n-th of which is `(float16(fields[n] | base) - offset) * gain`."""

    fields: tuple[Field, ...] = ()
    base: int = 0
    offset: float = 0
    gain: float = 1

    def __len__(self) -> int:
        return len(self.fields)

    @property
    def start(self) -> int:
        return self.fields[0][0].word

    @property
    def end(self) -> int:
        """The first word after them."""
        return 1 + max((bits.word for field in self.fields for bits in field), default=-1)

    def words_of(self, indices: Iterable[int]) -> list[int]:
        return sorted({bits.word for index in indices for bits in self.fields[index]})

    def read(self, words: Any, index: int) -> Any:
        bits = gather(words, self.fields[index])
        value = (bits | np.uint16(self.base) if self.base else bits).view(np.float16)
        value = value - np.float16(self.offset) if self.offset else value
        return value * np.float16(self.gain) if self.gain != 1 else value

    def write(self, words: Any, index: int, bits: Any) -> None:
        scatter(words, self.fields[index], bits)


class NibblePairs(Numbers):
    """E2M1 for a GPU that converts it. The words of two neighbouring lanes are four bytes, each
    with a number of the first lane in its low half and one of the second in its high half."""

    @staticmethod
    def of(count: int) -> "NibblePairs":
        return NibblePairs(tuple((Bits(n // 4, 0, 0xFFFF),) for n in range(count)))

    def read(self, words: Any, index: int) -> Any:
        word, byte = words[index // 4], index % 4
        if hasattr(word, "widen_nibbles"):  # in a kernel
            return word.widen_nibbles(byte)
        codes = word.view(np.uint8)[..., byte::4, None] >> np.array([0, 4], np.uint8)
        return e2m1_bits(codes).view(np.float16).reshape(word.shape) * np.float16(2**14)

    def write(self, words: Any, index: int, bits: Any) -> None:
        codes = bits >> 12 | bits >> 9 & 7
        pairs = (codes[..., ::2] | codes[..., 1::2] << 4) << 8 * (index % 2)
        is_own = np.arange(bits.shape[-1]) % 2 == index % 4 // 2
        words[index // 4] |= pairs.repeat(2, axis=-1) * is_own.astype(np.uint16)


@dataclass(frozen=True)
class Mirrored(Numbers):
    """Entries of a table of 16 whose lower half is the upper one negated.

    Registers have no look-up. But over the odd numbers from -15 to 15 such a table is a line with
    a few bends, which is a sum of clipped lines.
    """

    lines: tuple[tuple[int, float], ...] = ()  # where each is clipped, and its slope

    @staticmethod
    def of(count: int, table: Sequence[int]) -> "Mirrored":
        slopes = np.diff(table)[7:] / 2
        bends = zip(range(1, 16, 2), (-np.diff(slopes, append=0)).tolist(), strict=True)
        doubled = tuple((Bits(n // 4, 1 - n % 4 * 4, 0x1E),) for n in range(count))
        return Mirrored(doubled, 0x6400, 1024 + 15, lines=tuple(its for its in bends if its[1]))

    def read(self, words: Any, index: int) -> Any:
        odd, half = super().read(words, index), np.float16
        clipped = (odd.clip(half(-at), half(at)) if at < 15 else odd for at, _ in self.lines)
        terms = zip(clipped, self.lines, strict=True)
        return reduce(add, (x if slope == 1 else x * half(slope) for x, (_, slope) in terms))

    def write(self, words: Any, index: int, bits: Any) -> None:
        super().write(words, index, bits << 1)


def halves(count: int, first_word: int) -> Numbers:
    return Numbers(tuple((Bits(first_word + n, 0, 0xFFFF),) for n in range(count)))


def integers(count: int, bits: int, zero: int, first_word: int = 0) -> Numbers:
    """`code - zero`. Odd widths take a plane of words for their low bits, and one for the rest."""
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    planes = [(low, 0), (bits - low, low)] if bits > low else [(low, 0)]

    def piece(n: int, width: int, start: int) -> Bits:
        word, at = divmod(start * count + n * width, 16)
        return Bits(first_word + word, start - at, 2**width - 1 << start)

    fields = tuple(tuple(piece(n, *plane) for plane in planes) for n in range(count))
    return Numbers(fields, base=0x6400, offset=1024 + zero)


def _minifloats(
    count: int, first_word: int, places: list[list[tuple[int, int]]], gain: float
) -> Numbers:
    fields = (
        tuple(Bits(first_word + n // len(places), *piece) for piece in places[n % len(places)])
        for n in range(count)
    )
    return Numbers(tuple(fields), gain=gain)


def e4m3(count: int, first_word: int = 0, gain: float = 1) -> Numbers:
    """Times 2^-8 before the gain. The first of a word's two needs no shift."""
    return _minifloats(count, first_word, [[(0, 0xBF80)], [(1, 0x8000), (7, 0x3F80)]], gain)


def e2m1(count: int, first_word: int = 0, gain: float = 1) -> Numbers:
    """Times 2^-14 before the gain. Signs sit apart from their digits, so as to save shifts."""
    places = [[(0, 0x8E00)], [(3, 0x8E00)], [(1, 0x8000), (6, 0x0E00)], [(2, 0x8000), (9, 0x0E00)]]
    return _minifloats(count, first_word, places, gain)


def e4m3_bits(codes: Any) -> Any:
    """E4M3 codes as the float16 bits that their fields hold."""
    codes = codes.astype(np.uint16)
    return (codes & 0x80) << 8 | (codes & 0x7F) << 7


def e2m1_bits(codes: Any) -> Any:
    codes = codes.astype(np.uint16)
    return (codes & 8) << 12 | (codes & 7) << 9
