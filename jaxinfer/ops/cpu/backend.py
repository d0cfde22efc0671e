"""Each operation as a call into the native library."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxinfer.errors import ModelError
from jaxinfer.ops.backend import (
    ACTIVATIONS,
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
from jaxinfer.ops.cpu import native, panels
from jaxinfer.ops.cpu.slab import Region, Slab
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.store import Joins, Shapes, Stages, Store
from jaxinfer.quant import Float8, Floats, Tensor
from jaxinfer.quant.kv import KV_FORMATS, PAGE_TOKENS

log = logging.getLogger(__name__)

_ALL = np.zeros((0, 0), np.int32)  # in place of chosen positions


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.float32)


def _format_number(matrix: Tensor) -> int:
    return native.weight_formats().index(panels.kernel_format(matrix.format).name)


def _input_parts(x: Input) -> tuple[Array, Array | None, float, Array | None]:
    """The array, the weight and epsilon of its norm, and what it is the gate of."""
    if isinstance(x, Normed):
        return x.total, x.weight, x.epsilon, None
    return (x.gate, None, 0, x.up) if isinstance(x, Gated) else (cast(Array, x), None, 0, None)


def _matrix_parts(matrix: Tensor, bias: Array | None = None) -> list[Any]:
    return [matrix.parts["panels"], matrix.parts.get("row_scales"), bias]


def _stack_sizes(stack: Tensor) -> tuple[int, int, int]:
    """Its format, and the rows and bytes of each of its matrices."""
    return _format_number(stack), stack.shape[1], stack.parts["panels"].bytes // stack.shape[0]


def _located(parts: Sequence[Any]) -> tuple[list[Array], Any]:
    """The arrays that hold the parts, and the offset of each in its array, or -1 for None."""
    arrays = [p.slab if isinstance(p, Region) else p for p in parts if p is not None]
    offsets = [p.offset if isinstance(p, Region) else -(p is None) for p in parts]
    return arrays, np.array(offsets, np.int64)


@dataclass(frozen=True)
class CpuKernels:
    isa: native.InstructionSet
    threads: int
    exact: bool  # otherwise activations are rounded to int8 for products with integer weights
    stacks_kv_caches = True

    def describe(self) -> str:
        return f"{self.isa.name} kernels on {self.threads} thread{'s' * (self.threads > 1)}"

    def store(self, shapes: Shapes, stages: Stages, joins: Joins = ()) -> Store:
        fp8 = [its for its in shapes.values() if isinstance(its[0], Float8)]
        if count := sum(panels.held_format(*its) != its[0] for its in fp8):
            log.warning(
                "%d FP8 matrices are held in float32, as their blocks are not 128 wide", count
            )
        shapes = {name: (panels.held_format(*its), its[1]) for name, its in shapes.items()}
        for format, shape in (matrix for matrix in shapes.values() if len(matrix[1]) > 1):
            kernel = panels.kernel_format(format).name
            if kernel not in native.weight_formats() or shape[-1] % panels.block_columns(format):
                raise ModelError(
                    f"the CPU kernels cannot multiply {format.name} weights of shape {shape}; "
                    'engine.kernels = "reference" can, slowly'
                )
        return Slab(shapes, stages, self.isa.lanes)

    def reserve(self, kv_caches: Sequence[ShapeDtypeStruct]) -> list[Array]:
        return list(jax.ffi.ffi_call("jaxinfer_reserve", kv_caches)())

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        rows, columns = table.shape
        arrays, offsets = _located(_matrix_parts(table))
        return self._call(
            "embed",
            _floats(len(ids), columns),
            [count, ids, *arrays],
            offsets=offsets,
            format=np.int32(_format_number(table)),
            rows=np.int32(rows),
        )

    def project(
        self, x: Input, weights: Sequence[Tensor], count: Array, biases: Sequence[Array | None] = ()
    ) -> list[Array]:
        return self._project(x, weights, count, biases)[2:]

    def project_heads(self, x: Array, stack: Tensor, count: Array) -> Array:
        arrays, offsets = _located(_matrix_parts(stack))
        return self._call(
            "project_heads",
            [_floats(stack.shape[0], len(x), stack.shape[1]), self._rounded(x.size, [stack])],
            [count, x.swapaxes(0, 1), *arrays],
            offsets=offsets,
            stack=np.array(_stack_sizes(stack), np.int64),
        )[0].swapaxes(0, 1)

    def evaluate(self, x: Input, count: Array) -> Array:
        return (
            self._project(x, [], count, [])[0] if isinstance(x, Normed | Gated) else cast(Array, x)
        )

    def _project(
        self, given: Input, weights: Sequence[Tensor], count: Array, biases: Sequence[Array | None]
    ) -> list[Array]:
        """The input as it was multiplied, the same rounded, and the products."""
        x, norm, epsilon, up = _input_parts(given)
        prepared = _floats(0) if norm is None and up is None else _floats(*x.shape)
        products = [_floats(len(x), weight.shape[0]) for weight in weights]
        matrices = [part for pair in zip_longest(weights, biases) for part in _matrix_parts(*pair)]
        arrays, offsets = _located([norm, up, *matrices])
        results = self._call(
            "project",
            [prepared, self._rounded(x.size, weights), *products],
            [count, x, *arrays],
            offsets=offsets,
            formats=np.array([_format_number(weight) for weight in weights], np.int32),
            epsilon=np.float32(epsilon),
            activation=np.int32(isinstance(given, Gated) and ACTIVATIONS.index(given.activation)),
        )
        return list(results)

    def _rounded(self, inputs: int, weights: Sequence[Tensor]) -> ShapeDtypeStruct:
        """Room for inputs as int8, or none if they stay float32."""
        rounds = not self.exact and not all(isinstance(w.format, Floats | Float8) for w in weights)
        size = inputs // 32 * native.library().jaxinfer_chunk_bytes()
        return ShapeDtypeStruct((size * rounds,), np.uint8)

    def adapt(self, x: Array, out: Array, adapters: Adapters, offset: int, count: Array) -> Array:
        return self._call(
            "adapt",
            _floats(*out.shape),
            [count, x, out, adapters.pool, adapters.slots],
            aliases={2: 0},
            offset=np.int64(offset),
            rank=np.int32(adapters.rank),
        )

    def route(
        self, scores: Array, chosen: int, normalize: bool, count: Array
    ) -> tuple[Array, Array]:
        results = [ShapeDtypeStruct((len(scores), chosen), t) for t in (np.int32, np.float32)]
        ids, topk_weights = self._call("route", results, [count, scores], normalize=normalize)
        return ids, topk_weights

    def mix_experts(
        self,
        x: Input,
        ids: Array,
        topk_weights: Array,
        stacks: Sequence[Tensor],
        count: Array,
        gating: Gating = SWIGLU,
    ) -> Array:
        x, (experts, inner, hidden) = self.evaluate(x, count), stacks[0].shape
        arrays, offsets = _located([part for stack in stacks for part in _matrix_parts(stack)])
        scratch = [
            _floats(ids.size, hidden + 2 * inner),
            self._rounded(ids.size * max(hidden, inner), stacks),
            ShapeDtypeStruct((4 * ids.size + experts + 1,), np.int32),
        ]
        return self._call(
            "mix_experts",
            [_floats(*x.shape), *scratch],
            [count, x, ids, topk_weights, *arrays],
            offsets=offsets,
            stacks=np.array(list(map(_stack_sizes, stacks)), np.int64).ravel(),
            experts=np.int32(experts),
            activation=np.int32(ACTIVATIONS.index(gating.activation)),
            limit=np.float32(gating.limit or 0),
        )[0]

    def balance(self, matrices: Array, rounds: int, floor: float) -> Array:
        return Reference().balance(matrices, rounds, floor)  # XLA makes one small kernel of it

    def rms_norm(self, x: Array, weight: Array, epsilon: float, count: Array) -> Array:
        arrays, offsets = _located([weight])
        out, operands = _floats(*x.shape), [count, x, *arrays]
        return self._call("rms_norm", out, operands, offsets=offsets, epsilon=np.float32(epsilon))

    def rotate(self, xs: Sequence[Array], cos: Array, sin: Array, count: Array) -> list[Array]:
        return list(self._call("rotate", [_floats(*x.shape) for x in xs], [count, cos, sin, *xs]))

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        transform: QKTransform = NO_TRANSFORM,
    ) -> tuple[Input, Array]:
        q, k, gates = transform(self, q, k, pages.starts[-1])
        out, kv_cache = self._store_and_read(q, k, v, kv_cache, pages, params)
        return merge_heads(out, gates), kv_cache

    def store_kv(
        self, k: Array, v: Array, kv_cache: Array, pages: Pages, params: AttentionParams
    ) -> Array:
        return self._store_and_read(k[:0], k, v, kv_cache, pages, params)[1]

    def _store_and_read(
        self, q: Array, k: Array, v: Array, kv_cache: Array, pages: Pages, params: AttentionParams
    ) -> list[Array]:
        stored = ShapeDtypeStruct(kv_cache.shape, kv_cache.dtype)
        return self._attend([q, k, v, kv_cache, _ALL], [_floats(*q.shape), stored], pages, params)

    def paged_attention(
        self, q: Array, kv_cache: Array, pages: Pages, params: AttentionParams
    ) -> Array:
        return self._read(q, kv_cache, q.shape[2], pages, params, scores=False)

    def sparse_attention(
        self,
        q: Array,
        positions: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        dim: int,
    ) -> Array:
        none = np.zeros((0, kv_cache.shape[-4], dim), np.float32)
        results = [_floats(*q.shape), _floats(0)]
        return self._attend([q, none, none, kv_cache, positions], results, pages, params)[0]

    def score(self, q: Array, kv_cache: Array, pages: Pages, params: AttentionParams) -> Array:
        return self._read(
            q, kv_cache, pages.table.shape[1] * PAGE_TOKENS, pages, params, scores=True
        )

    def _read(
        self,
        q: Array,
        kv_cache: Array,
        width: int,
        pages: Pages,
        params: AttentionParams,
        *,
        scores: bool,
    ) -> Array:
        none = np.zeros((0, kv_cache.shape[-4], q.shape[2]), np.float32)
        results = [_floats(*q.shape[:2], width), _floats(0)]
        return self._attend([q, none, none, kv_cache, _ALL], results, pages, params, scores)[0]

    def _attend(
        self,
        operands: list[Any],
        results: Any,
        pages: Pages,
        params: AttentionParams,
        scores: bool = False,
    ) -> list[Array]:
        """With no queries it only stores, and with no keys it leaves the KV cache alone."""
        k, kv_cache = operands[1], operands[3]
        return self._call(
            "attend",
            results,
            [pages.starts, pages.lengths, pages.table, *operands],
            aliases={6: 1} if len(k) else {},
            format=np.int32(list(KV_FORMATS).index(params.format.name)),
            page_bytes=np.int64(math.prod(kv_cache.shape[-3:]) * kv_cache.dtype.itemsize),
            slot=np.int32(params.slot),
            scale=np.float32(params.scale),
            window=np.int32(params.window or 0),
            soft_cap=np.float32(0),  # none
            causal=params.causal,
            scores=scores,
            sparse=params.sparse,
        )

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
        arrays, offsets = _located([weight, bias])
        taps = (weight.like if isinstance(weight, Region) else weight).size // channels
        params = {"offsets": offsets, "taps": np.int32(taps), "silu": silu}
        x, rest = jnp.split(x, [channels], axis=1)
        out, kv_cache = self._recur(
            "convolve", x.shape, [x, *arrays], kv_cache, pages, place, **params
        )
        return jnp.hstack([out, rest]), kv_cache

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
        shape, operands = (len(qkv), heads.values, heads.value_dim), [qkv, log_decay, beta]
        sizes = np.array(heads, np.int64)
        out, kv_cache = self._recur(
            "delta_rule", shape, operands, kv_cache, pages, place, heads=sizes
        )
        return out if norm is None else self.rms_norm(
            out, norm, epsilon, pages.starts[-1]
        ), kv_cache

    def _recur(
        self,
        kernel: str,
        shape: tuple[int, ...],
        operands: Sequence[Array],
        kv_cache: Array,
        pages: Pages,
        place: StatePlace,
        **attributes: Any,
    ) -> tuple[Array, Array]:
        offset = place.slot * math.prod(kv_cache.shape[2:]) * kv_cache.dtype.itemsize
        out, kv_cache = self._call(
            kernel,
            [_floats(*shape), ShapeDtypeStruct(kv_cache.shape, kv_cache.dtype)],
            [pages.starts, pages.lengths, pages.table, pages.trials, kv_cache, *operands],
            aliases={4: 1},
            place=np.array([place.first_page, offset, place.page_floats], np.int64),
            **attributes,
        )
        return out, kv_cache

    def sample(self, logits: Array, settings: Array, *, greedy: bool) -> Array:
        return self._call("draw", ShapeDtypeStruct((len(settings),), np.int32), [logits, settings])

    def _call(
        self,
        kernel: str,
        results: Any,
        operands: Sequence[Array],
        aliases: dict[int, int] | None = None,
        **attributes: Any,
    ) -> Any:
        call = jax.ffi.ffi_call(f"jaxinfer_{kernel}", results, input_output_aliases=aliases)
        isa, threads = np.int32(self.isa.number), np.int32(self.threads)
        return call(*operands, isa=isa, threads=threads, **attributes)
