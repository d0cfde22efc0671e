"""Packed products, attention and the delta rule as kernel calls. XLA fuses the rest around them."""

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
from jaxinfer.ops.backend import Attending, DeltaHeads, Pages, StatePlace
from jaxinfer.ops.pallas import recurrence, routing, sampling, words
from jaxinfer.ops.pallas.tuning import Tuning
from jaxinfer.ops.query_tiles import QueryTiles
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.token_tiles import TokenTiles
from jaxinfer.pallas_kernels.attention import HEAD_DIMS, HEIGHT, PagedAttention
from jaxinfer.pallas_kernels.balance import balance
from jaxinfer.pallas_kernels.codec import LANE_COLUMNS, TILE_ROWS
from jaxinfer.pallas_kernels.matmul import Tiling, packed_matmul
from jaxinfer.pallas_kernels.routing import route
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.kv import QuantizedKV

# Activations are divided by this on their way to float16, which lets them reach a million.
_HEADROOM = 16
KERNELS = ("matmul", "attention", "sampling", "routing", "delta rule", "balance")


@dataclass(frozen=True)
class PallasKernels(Reference):
    operands: str = "bfloat16"
    tuning: Tuning = field(default_factory=Tuning)
    kernels: tuple[str, ...] = KERNELS  # one that is not here leaves its work to the reference

    def describe(self) -> str:
        return f"Pallas {' and '.join(self.kernels)}"

    def _packs(self, format: Format, shape: tuple[int, ...]) -> bool:
        """XLA multiplies a plain float matrix well, but cannot choose among experts in place."""
        return "matmul" in self.kernels and (len(shape) == 3 or not isinstance(format, Floats))

    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        return (words.layout if self._packs(format, shape) else super().layout)(format, shape)

    def arrange(self, matrix: Tensor) -> dict[str, NDArray[Any]]:
        packs = self._packs(matrix.format, matrix.shape)
        return words.arrange(matrix) if packs else super().arrange(matrix)

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        if not self._packs(table.format, table.shape):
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
            if self._packs(format, weights[0].shape):
                products += _packed_products(x, list(same), count, self.tuning)
            else:
                products += super()._products(x, list(same), count)
        return products

    def route(
        self, scores: Array, chosen: int, normalize: bool, count: Array
    ) -> tuple[Array, Array]:
        if "routing" not in self.kernels:
            return super().route(scores, chosen, normalize, count)
        return route(scores, chosen, normalize)

    def _by_expert(self, ids: Array, experts: int, count: Array, height: int) -> TokenTiles:
        run = routing.by_expert if "routing" in self.kernels else super()._by_expert
        return run(ids, experts, count, height)

    def _expert_tile(self, tokens_each: float) -> int:
        return self.tuning.expert_tile(tokens_each)

    def _grouped(self, x: Array, stacks: Sequence[Tensor], tiles: TokenTiles) -> list[Array]:
        if "matmul" not in self.kernels:
            return super()._grouped(x, stacks, tiles)
        alike = (list(same) for _, same in itertools.groupby(stacks, lambda stack: stack.format))
        return [out for same in alike for out in _grouped_products(x, same, tiles, self.tuning)]

    def delta_rule(
        self,
        qkv: Array,
        log_decay: Array,
        beta: Array,
        heads: DeltaHeads,
        arena: Array,
        pages: Pages,
        place: StatePlace,
    ) -> tuple[Array, Array]:
        run = recurrence.delta_rule if "delta rule" in self.kernels else super().delta_rule
        return run(qkv, log_decay, beta, heads, arena, pages, place)

    def balance(self, matrices: Array, rounds: int, floor: float) -> Array:
        return (balance if "balance" in self.kernels else super().balance)(matrices, rounds, floor)

    def draw(self, logits: Array, draws: Array, *, greedy: bool) -> Array:
        if greedy or "sampling" not in self.kernels:
            return super().draw(logits, draws, greedy=greedy)
        return sampling.draw_tokens(logits, draws)

    def recall(self, q: Array, arena: Array, pages: Pages, how: Attending) -> Array:
        if "attention" not in self.kernels or q.shape[2] not in HEAD_DIMS:
            return super().recall(q, arena, pages, how)
        return _attend(q, arena, pages, how, self.tuning)


@partial(jax.jit, static_argnames="tuning")
def _packed_products(x: Array, weights: list[Tensor], count: Array, tuning: Tuning) -> list[Array]:
    packed = [weight.parts["words"] for weight in weights]
    tiling = tuning.matmul(len(x), sum(map(len, packed)), packed[0].shape[1])
    owners = jnp.where(jnp.arange(0, len(x), tiling.tokens) < count, 0, -1)
    pairs = zip(weights, _multiply(x, weights, owners, tiling, 1), strict=True)
    return [product * (weight.parts["factors"] * _HEADROOM) for weight, product in pairs]


@partial(jax.jit, static_argnames="tuning")
def _grouped_products(
    x: Array, stacks: list[Tensor], tiles: TokenTiles, tuning: Tuning
) -> list[Array]:
    (count, height, columns), (experts, rows, _) = x.shape, stacks[0].shape
    each, chunks, *_ = stacks[0].parts["words"].shape
    tiling = tuning.matmul(height, count * len(stacks) * each // experts, chunks)
    owners = jnp.where(jnp.arange(count) < tiles.starts[-1], tiles.run, -1)
    owners = owners.repeat(height // tiling.tokens)
    products = _multiply(x.reshape(-1, columns), stacks, owners, tiling, experts)
    factors = (stack.parts["factors"].reshape(experts, 1, -1)[tiles.run] for stack in stacks)
    return [
        product.reshape(count, height, rows) * (factor[..., :rows] * _HEADROOM)
        for product, factor in zip(products, factors, strict=True)
    ]


def _multiply(
    x: Array, weights: list[Tensor], owners: Array, tiling: Tiling, experts: int
) -> list[Array]:
    """The products still lack each row's factor, and the headroom."""
    packed, codec = [w.parts["words"] for w in weights], words.codec_for(weights[0].format)
    x = (x / _HEADROOM).astype(jnp.float16)
    joined = packed_matmul(x, packed, owners, codec, tiling, experts)
    starts = itertools.accumulate((len(p) // experts * TILE_ROWS for p in packed), initial=0)
    return [joined[:, at : at + w.shape[-2]] for w, at in zip(weights, starts, strict=False)]


@partial(jax.jit, static_argnames=("how", "tuning"))
def _attend(q: Array, arena: Array, pages: Pages, how: Attending, tuning: Tuning) -> Array:
    format, kv_heads = how.format, arena.shape[1]
    q = kv_records.rotate_queries(format, q)
    tiles = QueryTiles.cut(q, pages, kv_heads, HEIGHT, causal=how.causal)
    kernel = PagedAttention(
        tiles.group,
        how.scale,
        how.window,
        how.soft_cap,
        kv_records.codecs(format, q.shape[-1]) if isinstance(format, QuantizedKV) else None,
        tuning.attention_splits(len(tiles.row) * kv_heads, pages.table.shape[1]),
        tuning.attention_stages,
        how.causal,
    )
    mixed = kernel(tiles.queries, tiles.row, tiles.first, tiles.seen, pages.table, arena)
    return kv_records.rotate_back(format, tiles.join(mixed))
