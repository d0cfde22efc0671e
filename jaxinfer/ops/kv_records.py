"""How the reference and the GPU kernels lay out KV.

A block is [kv_heads, planes, PAGE_TOKENS, width], and a token's record is one row of each plane.
Floats take a plane for the key and one for the value. Quantized records hold the key's codes, the
value's codes, and then the scales of both.
"""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.backend import Pages
from jaxinfer.ops.indices import divide
from jaxinfer.pallas_kernels import fields
from jaxinfer.pallas_kernels.codec import HeadCodec
from jaxinfer.pallas_kernels.fields import LANES, Numbers
from jaxinfer.quant.kv import PAGE_TOKENS, Encoding, FloatKV, KVFormat, QuantizedKV


@cache
def codecs(format: QuantizedKV, dim: int) -> tuple[HeadCodec, HeadCodec]:
    """For keys and for values."""

    def codec(encoding: Encoding, plane: int, scale_word: int) -> HeadCodec:
        runs, groups = dim // LANES, encoding.groups(dim)
        if encoding.codes == "nvfp4":
            return HeadCodec(fields.e2m1(runs, plane, 2**14), fields.e4m3(groups, scale_word, 2**8))
        if encoding.codes == "fp8":
            return HeadCodec(fields.e4m3(runs, plane, 2**8), fields.halves(groups, scale_word))
        return HeadCodec(fields.integers(runs, 8, 128, plane), fields.halves(groups, scale_word))

    code_words = format.keys.code_words(dim) + format.values.code_words(dim)
    keys = codec(format.keys, 0, code_words)
    return keys, codec(format.values, keys.codes.end, keys.scales.end)


def encode(format: KVFormat, k: Array, v: Array) -> Array:
    """[..., dim] keys and values as [..., planes, width] records."""
    block = format.block(1, k.shape[-1])
    if isinstance(format, FloatKV):
        return jnp.stack([k, v], axis=-2).astype(format.dtype).view(block.dtype)
    planes, scale_words = [], []
    pairs = zip((format.keys, format.values), codecs(format, k.shape[-1]), (k, v), strict=True)
    for encoding, codec, x in pairs:
        codes, scales = field_bits(encoding, *encoding.quantize(x))
        planes.append(_pack(codec.codes, codes.reshape(*x.shape[:-1], -1, LANES)))
        scale_words.append(_pack(codec.scales, scales[..., None]))
    words = jnp.concatenate([w.reshape(*k.shape[:-1], -1) for w in planes + scale_words], axis=-1)
    padding = [(0, 0)] * (k.ndim - 1) + [(0, -words.shape[-1] % LANES)]
    return jnp.pad(words, padding).reshape(*k.shape[:-1], -1, LANES)


def field_bits(encoding: Encoding, codes: Array, scales: Array) -> tuple[Array, Array]:
    """What `Encoding.quantize` gives, as the uint16 that the codec's fields take."""
    if encoding.codes == "nvfp4":
        return fields.e2m1_bits(codes), fields.e4m3_bits(scales)
    codes = fields.e4m3_bits(codes) if encoding.codes == "fp8" else codes.astype(jnp.uint16)
    return codes, scales.view(jnp.uint16)


def decode(format: KVFormat, records: Array, dim: int) -> list[Array]:
    """The keys and the values, still rotated if the format rotates them."""
    if isinstance(format, FloatKV):
        return list(jnp.moveaxis(records.view(format.dtype), -2, 0))
    outer, decoded = records.shape[:-2], []
    for codec in codecs(format, dim):
        codes = _unpack(codec.codes, records)
        scales = _unpack(codec.scales, records.reshape(*outer, -1, 1))
        decoded.append((codes.reshape(*outer, len(codec.scales), -1) * scales).reshape(*outer, dim))
    return decoded


def _pack(numbers: Numbers, bits: Array) -> Array:
    """[..., numbers, lanes] to [..., words, lanes]. The fields repeat from word to word."""
    period = len(numbers) // (numbers.end - numbers.start)
    words: dict[int, Any] = {numbers.start: 0}
    for n, field in enumerate(numbers.fields[:period]):
        fields.scatter(words, field, bits[..., n::period, :])
    return words[numbers.start]


def _unpack(numbers: Numbers, words: Array) -> Array:
    period = len(numbers) // (numbers.end - numbers.start)
    every = {numbers.start: words[..., numbers.start : numbers.end, :]}
    values = jnp.stack([numbers.read(every, n) for n in range(period)], axis=-2)
    return values.astype(jnp.float32).reshape(*words.shape[:-2], len(numbers), -1)


def rotate_queries(format: KVFormat, q: Array) -> Array:
    return q if isinstance(format, FloatKV) else format.keys.rotate(q)


def rotate_back(format: KVFormat, mixed_values: Array) -> Array:
    return mixed_values if isinstance(format, FloatKV) else format.values.rotate(mixed_values)


def slots(pages: Pages, tokens: int) -> tuple[Array, Array]:
    """Each token's block of the KV cache, and its place in that page."""
    row, position = pages.positions(tokens)
    page, place = divide(position, PAGE_TOKENS)
    return pages.table[row, page], place.astype(jnp.int32)


@partial(jax.jit, static_argnames="format")
def store(k: Array, v: Array, kv_cache: Array, pages: Pages, format: KVFormat) -> Array:
    block, place = slots(pages, len(k))
    block = jnp.where(
        jnp.arange(len(k)) < pages.starts[-1], block, len(kv_cache)
    )  # padding is dropped

    # As whole rows of a flat view. Any other scatter makes XLA:CPU transpose the KV cache.
    per_block, width = kv_cache.shape[1] * kv_cache.shape[2], kv_cache.shape[-1]
    plane = block[:, None] * per_block + jnp.arange(per_block)
    line = plane * PAGE_TOKENS + place[:, None]
    records = encode(format, k, v).view(kv_cache.dtype)
    spare = (0, kv_cache.shape[2] - records.shape[2])  # planes
    records = jnp.pad(records, ((0, 0), (0, 0), spare, (0, 0))).reshape(-1, width)
    return (
        kv_cache.reshape(-1, width)
        .at[line.ravel()]
        .set(records, mode="drop")
        .reshape(kv_cache.shape)
    )
