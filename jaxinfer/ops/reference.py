"""Every operation in plain JAX. This defines what the kernels compute, and runs on any device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxinfer.ops import kv_records, reference_attention, reference_recurrence
from jaxinfer.ops.backend import (
    ACTIVATIONS,
    ADAPTER_HEADER,
    NO_TRANSFORM,
    SWIGLU,
    Adapters,
    AttentionParams,
    DeltaHeads,
    Gated,
    Gating,
    Input,
    Normed,
    Pages,
    QKTransform,
    StatePlace,
    merge_heads,
)
from jaxinfer.ops.reference_products import (
    WIDENED_ON_CPU,
    grouped_product,
    joined_products,
    times,
    widened_products,
)
from jaxinfer.ops.reference_sampling import sample_tokens
from jaxinfer.ops.store import Joins, SeparateArrays, Shapes, Stages, Store
from jaxinfer.ops.tiles import TokenTiles, by_expert
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.tensor import flat_shape


@dataclass(frozen=True)
class Reference:
    operands: str = "float32"  # what the inputs of products are rounded to; sums are float32
    widened: int = field(default=WIDENED_ON_CPU, kw_only=True)
    stacks_kv_caches = False
    prefers_bfloat16 = False  # it rounds them itself

    def describe(self) -> str:
        return f"plain XLA, {self.operands} products"

    def for_logits(self) -> Self:
        return self

    def store(self, shapes: Shapes, stages: Stages, joins: Joins = ()) -> Store:
        return SeparateArrays(shapes, stages, joins, self)

    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        shape = flat_shape(shape, 1)
        if self._is_operand(format):
            return {"operand": ShapeDtypeStruct(shape, jnp.dtype(self.operands))}
        parts = format.parts(shape).items()
        return {name: ShapeDtypeStruct(p.shape, self._stored(p.dtype)) for name, p in parts}

    def arrange(self, matrix: Tensor) -> dict[str, Any]:
        if self._is_operand(matrix.format):
            return {"operand": matrix.parts["values"].astype(jnp.dtype(self.operands), copy=False)}
        return {name: part.view(self._stored(part.dtype)) for name, part in matrix.parts.items()}

    def _is_operand(self, format: Format) -> bool:
        """Floats are rounded to the operands' type once, unless that would widen them."""
        return isinstance(format, Floats) and self.operands in ("bfloat16", format.dtype)

    def _stored(self, dtype: Any) -> Any:
        # XLA:CPU widens a whole 16-bit float array before it slices it, but not an integer one.
        return np.uint16 if dtype.itemsize == 2 else dtype

    def widened_bytes(self, shapes: Shapes, joins: Joins) -> int:
        sizes = {
            name: math.prod(shape[-2:])
            for name, (format, shape) in shapes.items()
            if len(shape) > 1 and not self._is_operand(format)
        }
        together = (sum(sizes.get(name, 0) for name in names) for names in joins)
        most = max([0, *sizes.values(), *together])
        return min(most, self.widened) * jnp.dtype(self.operands).itemsize

    def reserve(self, kv_caches: Sequence[ShapeDtypeStruct]) -> list[Array]:
        return [jnp.zeros(kv_cache.shape, kv_cache.dtype) for kv_cache in kv_caches]

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        rows = table.take_rows(ids)
        return rows.parts["operand"].astype("float32") if "operand" in rows.parts else rows.decode()

    def project(
        self, x: Input, weights: Sequence[Tensor], count: Array, biases: Sequence[Array | None] = ()
    ) -> list[Array]:
        pairs = zip_longest(self._products(x, weights, count), biases)
        return [product if bias is None else product + bias for product, bias in pairs]

    def _products(self, x: Input, weights: Sequence[Tensor], count: Array) -> list[Array]:
        operand = self.evaluate(x, count).astype(self.operands)
        floats = [weight for weight in weights if "operand" in weight.parts]
        packed = [weight for weight in weights if "operand" not in weight.parts]
        plain = iter(joined_products(partial(times, operand), floats))
        widened = iter(widened_products(operand, packed, self.widened) if packed else ())
        return [next(plain if "operand" in weight.parts else widened) for weight in weights]

    def project_heads(self, x: Array, stack: Tensor, count: Array) -> Array:
        tokens, heads, inputs = x.shape
        starts = tokens * jnp.arange(heads + 1)
        tiles = TokenTiles.cut(starts, heads * tokens, self._expert_tile(tokens))
        (out,) = self._grouped(x.swapaxes(0, 1).reshape(-1, inputs), [stack], tiles, tiles.tokens)
        return tiles.join(out).reshape(heads, tokens, -1).swapaxes(0, 1)

    def evaluate(self, x: Input, count: Array) -> Array:
        if isinstance(x, Gated):
            return ACTIVATIONS[x.activation](x.gate) * x.up
        if isinstance(x, Normed):
            return self.rms_norm(x.total, x.weight, x.epsilon, count)
        return cast(Array, x)

    def adapt(
        self,
        x: Array,
        outs: Sequence[Array],
        adapters: Adapters,
        offsets: Sequence[int],
        count: Array,
    ) -> list[Array]:
        """Through all adapters at once, of which a mask keeps each token's own."""
        pool, slots, rank = adapters
        is_own = slots[:, None] == np.arange(len(pool) * rank) // rank
        matmul = partial(jnp.matmul, precision="highest" if self.operands == "float32" else None)

        def adapted(out: Array, offset: int) -> Array:
            edges = offset + ADAPTER_HEADER + rank * np.cumsum([0, x.shape[1], out.shape[1]])
            down, up = (pool[:, a:b].reshape(len(pool) * rank, -1) for a, b in pairwise(edges))
            return out + matmul(jnp.where(is_own, matmul(x, down.T), 0), up)

        return list(map(adapted, outs, offsets))

    def route(
        self, scores: Array, chosen: int, normalize: bool, count: Array
    ) -> tuple[Array, Array]:
        best, ids = lax.top_k(scores, chosen)
        total = jax.nn.logsumexp(best if normalize else scores, axis=1, keepdims=True)
        return ids, jnp.exp(best - total)

    def mix_experts(
        self,
        x: Input,
        ids: Array,
        topk_weights: Array,
        stacks: Sequence[Tensor],
        count: Array,
        gating: Gating = SWIGLU,
        biases: Sequence[Array] = (),
    ) -> Array:
        experts = stacks[0].shape[0]
        tiles = self._by_expert(ids, experts, count, self._expert_tile(ids.size / experts))

        def biased(products: list[Array], biases: Sequence[Array]) -> list[Array]:
            own = (jnp.asarray(bias).reshape(experts, 1, -1)[tiles.run] for bias in biases)
            return list(map(jnp.add, products, own)) if biases else products

        inner = biased(self._grouped(x, stacks[:-1], tiles, tiles.tokens), biases[:-1])
        gated = gating(*(inner[n].reshape(tiles.tokens.size, -1) for n in (0, -1)))
        (results,) = biased(self._grouped(gated, stacks[-1:], tiles, None), biases[-1:])
        weighted = topk_weights[..., None] * tiles.join(results)
        return jnp.where(ids[..., None] < experts, weighted, 0).sum(axis=1)

    def _by_expert(self, ids: Array, experts: int, count: Array, height: int) -> TokenTiles:
        return by_expert(ids, experts, count, height)

    def _expert_tile(self, tokens_each: float) -> int:
        return min(128, math.ceil(tokens_each))

    def _grouped(
        self, x: Input, stacks: Sequence[Tensor], tiles: TokenTiles, tokens: Array | None
    ) -> list[Array]:
        """Those tokens of x, or else all, times each tile's expert: [tiles, height, outputs]."""
        plain = self.evaluate(x, tiles.sizes.sum())
        tiled = plain.reshape(*tiles.tokens.shape, -1) if tokens is None else plain[tokens]
        tiled = tiled.astype(self.operands)
        return [grouped_product(tiled, stack, tiles) for stack in stacks]

    def balance(self, matrices: Array, rounds: int, floor: float) -> Array:
        def divided(x: Array, axis: int) -> Array:
            return x / (x.sum(axis, keepdims=True) + floor)

        return lax.fori_loop(
            1, rounds, lambda _, x: divided(divided(x, 2), 1), divided(matrices, 1)
        )

    def add(self, xs: Sequence[Array], count: Array) -> Array:
        return sum(xs[1:], xs[0])

    def rms_norm(self, x: Array, weight: Array, epsilon: float, count: Array) -> Array:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight

    def layer_norm(
        self, xs: Sequence[Array], weight: Array, bias: Array | None, epsilon: float, count: Array
    ) -> Array:
        x = sum(xs[1:], xs[0])
        x = Reference.rms_norm(self, x - x.mean(axis=-1, keepdims=True), weight, epsilon, count)
        return x if bias is None else x + bias

    def gelu(self, x: Array, factors: Array | None, count: Array) -> Array:
        return jax.nn.gelu(x, approximate=False) * (1 if factors is None else factors)

    def rotate(self, xs: Sequence[Array], cos: Array, sin: Array, count: Array) -> list[Array]:
        cos, sin = cos[:, None, None], jnp.stack([-sin, sin], axis=1)[:, None]
        halves = (x.reshape(*x.shape[:2], 2, -1) for x in xs)
        return [(x * cos + x[:, :, ::-1] * sin).reshape(*x.shape[:2], -1) for x in halves]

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
        q, k, gates = transform(self, q, k, pages.starts[-1])
        kv_cache = self.store_kv(k, v, kv_cache, pages, params)
        mixed = self.paged_attention(q, kv_cache, pages, params, sinks=sinks)
        return merge_heads(mixed, gates), kv_cache

    def store_kv(
        self, k: Array, v: Array, kv_cache: Array, pages: Pages, params: AttentionParams
    ) -> Array:
        return kv_records.store(k, v, kv_cache, pages, params.format)

    def paged_attention(
        self,
        q: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        bias: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        return reference_attention.paged_attention(
            q, kv_cache, pages, params, self.operands, bias, sinks
        )

    def sparse_attention(
        self,
        q: Array,
        positions: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        dim: int,
    ) -> Array:
        return reference_attention.sparse_attention(
            q, positions, kv_cache, pages, params, dim, self.operands
        )

    def score(self, q: Array, kv_cache: Array, pages: Pages, params: AttentionParams) -> Array:
        return reference_attention.score(q, kv_cache, pages, params)

    def convolve(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        silu: bool,
        channels: int,
        kv_cache: Array,
        pages: Pages,
        place: StatePlace,
    ) -> tuple[Array, Array]:
        return reference_recurrence.convolve(
            x, weight, bias, silu, channels, kv_cache, pages, place
        )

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
        given = qkv, log_decay, beta, heads, kv_cache, pages, place
        out, kv_cache = reference_recurrence.delta_rule(*given)
        return out if norm is None else self.rms_norm(
            out, norm, epsilon, pages.starts[-1]
        ), kv_cache

    def sample(self, logits: Array, settings: Array, *, greedy: bool) -> Array:
        return sample_tokens(logits, settings, greedy=greedy)
