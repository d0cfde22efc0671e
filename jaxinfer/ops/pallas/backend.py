"""Packed products, attention and the delta rule as kernel calls. XLA fuses the rest around them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import Array, ShapeDtypeStruct

from jaxinfer.ops.backend import (
    NO_TRANSFORM,
    AttentionParams,
    DeltaHeads,
    Input,
    Pages,
    QKTransform,
    StatePlace,
)
from jaxinfer.ops.pallas import attention, inputs, products, recurrence, routing, sampling, words
from jaxinfer.ops.pallas.splits import Unmerged
from jaxinfer.ops.pallas.tuning import Tuning
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.reference_products import WIDENED_ON_GPU
from jaxinfer.ops.store import Joins, Shapes
from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.pallas_kernels.balance import balance
from jaxinfer.pallas_kernels.routing import route
from jaxinfer.quant import Floats, Format, Tensor

KERNELS = ("matmul", "attention", "sampling", "routing", "delta rule", "balance")


@dataclass(frozen=True)
class PallasKernels(Reference):
    operands: str = "bfloat16"
    widened: int = field(default=WIDENED_ON_GPU, kw_only=True)
    tuning: Tuning = field(default_factory=Tuning)
    kernels: tuple[str, ...] = KERNELS  # one that is not here leaves its work to the reference

    def describe(self) -> str:
        return f"Pallas {' and '.join(self.kernels)}"

    def _packs(self, format: Format, shape: tuple[int, ...]) -> bool:
        """XLA multiplies a plain float matrix well, but cannot choose among experts in place."""
        return "matmul" in self.kernels and (len(shape) == 3 or not isinstance(format, Floats))

    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        if self._packs(format, shape):
            return words.layout(format, shape, self.tuning.gpu)
        return super().layout(format, shape)

    def arrange(self, matrix: Tensor) -> dict[str, Any]:
        packs = self._packs(matrix.format, matrix.shape)
        return words.arrange(matrix, self.tuning.gpu) if packs else super().arrange(matrix)

    def widened_bytes(self, shapes: Shapes, joins: Joins) -> int:
        return 0 if "matmul" in self.kernels else super().widened_bytes(shapes, joins)

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        if self._packs(table.format, table.shape):
            return words.look_up(table, ids, self.tuning.gpu)
        return super().embed(table, ids, count)

    def evaluate(self, x: Input, count: Array) -> Array:
        if isinstance(x, Unmerged):
            return inputs.merged(x)
        return super().evaluate(x, count)

    def _products(self, x: Input, weights: Sequence[Tensor], count: Array) -> list[Array]:
        if "matmul" not in self.kernels:
            return super()._products(x, weights, count)
        return products.project(x, weights, count, self.tuning)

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

    def _grouped(
        self, x: Input, stacks: Sequence[Tensor], tiles: TokenTiles, tokens: Array | None
    ) -> list[Array]:
        if "matmul" not in self.kernels:
            return super()._grouped(x, stacks, tiles, tokens)
        return products.grouped(x, stacks, tiles, tokens, self.tuning)

    def delta_rule(
        self,
        qkv: Array,
        log_decay: Array,
        beta: Array,
        heads: DeltaHeads,
        kv_cache: Array,
        pages: Pages,
        place: StatePlace,
        norm: Array | None = None,
        epsilon: float = 0.0,
    ) -> tuple[Array, Array]:
        given = qkv, log_decay, beta, heads, kv_cache, pages, place, norm, epsilon
        if "delta rule" not in self.kernels:
            return super().delta_rule(*given)
        return recurrence.delta_rule(self.tuning.gpu, *given)

    def balance(self, matrices: Array, rounds: int, floor: float) -> Array:
        return (balance if "balance" in self.kernels else super().balance)(matrices, rounds, floor)

    def sample(self, logits: Array, settings: Array, *, greedy: bool) -> Array:
        if greedy or "sampling" not in self.kernels:
            return super().sample(logits, settings, greedy=greedy)
        return sampling.sample_tokens(logits, settings)

    def _attends(self, heads: Array, params: AttentionParams) -> bool:
        dim = heads.shape[2] // (2 if params.latent else 1)
        return "attention" in self.kernels and attention.takes(dim, params)

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        transform: QKTransform = NO_TRANSFORM,
        sinks: Array | None = None,
    ) -> tuple[Input, Array]:
        if not self._attends(k, params) or not attention.can_fuse(q, k, transform):
            return super().attend(q, k, v, kv_cache, pages, params, transform, sinks)
        return attention.attend([q, k, v], *transform, kv_cache, pages, params, self.tuning, sinks)

    def paged_attention(
        self,
        q: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        bias: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        if not self._attends(q, params):
            return super().paged_attention(q, kv_cache, pages, params, bias, sinks)
        mixed = attention.paged_attention(q, kv_cache, pages, params, self.tuning, bias, sinks)
        return self.evaluate(mixed, mixed.count).reshape(*q.shape[:2], -1)
