"""Packed products and attention as kernel calls. XLA does the rest, and fuses it around them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.ops import kv_records
from jaxinfer.ops.backend import Attending, Pages
from jaxinfer.ops.pallas import words
from jaxinfer.ops.pallas.tuning import Tuning
from jaxinfer.ops.query_tiles import QueryTiles
from jaxinfer.ops.reference import Reference
from jaxinfer.pallas_kernels.attention import HEIGHT, PagedAttention
from jaxinfer.pallas_kernels.codec import LANE_COLUMNS, TILE_ROWS
from jaxinfer.pallas_kernels.matmul import packed_matmul
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.kv import QuantizedKV

# Activations are divided by this on their way to float16, which lets them reach a million.
_HEADROOM = 16


@dataclass(frozen=True)
class PallasKernels(Reference):
    operands: str = "bfloat16"
    tuning: Tuning = field(default_factory=Tuning)
    matmul: bool = True  # a kernel that is off leaves its work to the reference
    attention: bool = True

    def describe(self) -> str:
        kernels = [name for name in ("matmul", "attention") if getattr(self, name)]
        return f"Pallas {' and '.join(kernels)}"

    def _packs(self, format: Format) -> bool:
        return self.matmul and not isinstance(format, Floats)

    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        return words.layout(format, shape) if self._packs(format) else super().layout(format, shape)

    def arrange(self, matrix: Tensor) -> dict[str, NDArray[Any]]:
        return words.arrange(matrix) if self._packs(matrix.format) else super().arrange(matrix)

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        if not self._packs(table.format):
            return super().embed(table, ids, count)
        rows = table.parts["words"][ids // TILE_ROWS, :, :, ids % TILE_ROWS]
        weights = words.codec_for(table.format).decode(
            jnp.moveaxis(rows, 2, 0), range(LANE_COLUMNS)
        )
        values = jnp.stack(weights, axis=-1).reshape(len(ids), -1)[:, : table.shape[1]]
        return values * table.parts["factors"][ids, None]

    def _products(self, x: Array, weights: Sequence[Tensor], count: Array) -> list[Array]:
        """Neighbours of one format share a launch."""
        products = []
        for format, same in itertools.groupby(weights, lambda weight: weight.format):
            if self._packs(format):
                products += _packed_products(x, list(same), count, self.tuning)
            else:
                products += super()._products(x, list(same), count)
        return products

    def attend(
        self, q: Array, k: Array, v: Array, arena: Array, pages: Pages, how: Attending
    ) -> tuple[Array, Array]:
        if not self.attention:
            return super().attend(q, k, v, arena, pages, how)
        arena = kv_records.store(k, v, arena, pages, how.format)
        return _attend(q, arena, pages, how, self.tuning), arena


@partial(jax.jit, static_argnames="tuning")
def _packed_products(x: Array, weights: list[Tensor], count: Array, tuning: Tuning) -> list[Array]:
    packed = [weight.parts["words"] for weight in weights]
    tiling = tuning.matmul(len(x), sum(map(len, packed)), packed[0].shape[1])
    codec = words.codec_for(weights[0].format)
    joined = packed_matmul((x / _HEADROOM).astype(jnp.float16), packed, count, codec, tiling)
    starts = itertools.accumulate((len(tiles) * TILE_ROWS for tiles in packed), initial=0)
    return [
        joined[:, start : start + weight.shape[0]] * (weight.parts["factors"] * _HEADROOM)
        for weight, start in zip(weights, starts, strict=False)
    ]


@partial(jax.jit, static_argnames=("how", "tuning"))
def _attend(q: Array, arena: Array, pages: Pages, how: Attending, tuning: Tuning) -> Array:
    format, kv_heads = how.format, arena.shape[1]
    tiles = QueryTiles.cut(kv_records.rotate_queries(format, q), pages, kv_heads, HEIGHT)
    kernel = PagedAttention(
        tiles.group,
        how.scale,
        how.window,
        how.soft_cap,
        kv_records.codecs(format, q.shape[-1]) if isinstance(format, QuantizedKV) else None,
        tuning.attention_splits(len(tiles.row) * kv_heads, pages.table.shape[1]),
        tuning.attention_stages,
    )
    mixed = kernel(tiles.queries, tiles.row, tiles.first, tiles.seen, pages.table, arena)
    return kv_records.rotate_back(format, tiles.join(mixed))
