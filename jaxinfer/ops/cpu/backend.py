"""Each operation as a call of a kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap, zip_longest
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxinfer.cpu_kernels import (
    attention,
    experts,
    inputs,
    matmul,
    panels,
    recurrence,
    sampling,
    tiles,
)
from jaxinfer.cpu_kernels.adapters import adapt
from jaxinfer.cpu_kernels.ffi import Call, InPlace, as_region
from jaxinfer.cpu_kernels.isa import InstructionSet
from jaxinfer.cpu_kernels.kv_cache import Batch, Cache, reserve, store_kv
from jaxinfer.cpu_kernels.kv_pages import page_formats
from jaxinfer.cpu_kernels.sparse_attention import sparse_attention
from jaxinfer.errors import ModelError
from jaxinfer.ops.backend import (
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
from jaxinfer.ops.cpu.slab import Slab
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.sampling import NOT_FINITE
from jaxinfer.ops.store import Joins, Shapes, Stages, Store
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.kv import PAGE_TOKENS


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.float32)


def _ints(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.int32)


def _held_format(format: Format, shape: tuple[int, ...]) -> Format:
    """The kernels take bfloat16 in pairs, which a small convolution's rows may not make."""
    is_odd = len(shape) > 1 and panels.fits_bfloat16(format) and shape[-1] % 2
    return Floats("float32") if is_odd else format


def _batch(pages: Pages) -> Batch:
    return Batch(pages.starts, pages.lengths, pages.table)


def _cache(kv_cache: Array, params: AttentionParams, dim: int) -> Cache:
    blocks, *stacked, heads = kv_cache.shape[:-3]
    size = math.prod(kv_cache.shape[-3:]) * kv_cache.dtype.itemsize
    memory = as_region(kv_cache).cast(np.uint8, blocks, math.prod(stacked) * heads, size)
    formats = page_formats(params.format, dim, is_sparse=params.sparse or bool(params.latent))
    return Cache(memory, np.int64(params.slot * heads), np.int64(heads), *formats)


def _changing(cache: Cache) -> Cache:
    return cache._replace(memory=InPlace(cache.memory))


def _queries(
    q: Array,
    pages: Pages,
    params: AttentionParams,
    bias: Array | None = None,
    sinks: Array | None = None,
) -> attention.Queries:
    ahead = 0 if params.causal else 2**31 if params.ahead is None else params.ahead
    mask = np.int64(params.window or 0), np.int64(ahead)
    return attention.Queries(q, np.float32(params.scale), *mask, pages.ahead, bias, sinks)


def _states(kv_cache: Array, pages: Pages, place: StatePlace) -> recurrence.States:
    blocks, slots = kv_cache.shape[:2]
    size = math.prod(kv_cache.shape[2:]) * kv_cache.dtype.itemsize
    memory = InPlace(as_region(kv_cache).cast(np.uint8, blocks, slots * size))
    numbers = np.array([place.slot * size, place.first_page, place.page_floats], np.int64)
    return recurrence.States(_batch(pages), pages.trials, memory, *numbers)


@dataclass(frozen=True)
class CpuKernels:
    isa: InstructionSet
    threads: int
    exact: bool  # otherwise activations are rounded for products with integer weights
    gives_logits: bool = False
    stacks_kv_caches = True

    @property
    def prefers_bfloat16(self) -> bool:
        return self.isa.multiplies_bfloat16 and not self.exact

    def describe(self) -> str:
        return f"{self.isa.name} kernels on {self.threads} thread{'s' * (self.threads > 1)}"

    def for_logits(self) -> "CpuKernels":
        """With 8-bit weights, a third of all that rounding loses would be lost in the head."""
        return replace(self, gives_logits=True)

    def store(self, shapes: Shapes, stages: Stages, joins: Joins = ()) -> Store:
        shapes = {name: (_held_format(*its), its[1]) for name, its in shapes.items()}
        for format, shape in shapes.values():
            if len(shape) > 1 and shape[-1] % panels.block_columns(format):
                raise ModelError(
                    f"the CPU kernels cannot multiply {format.name} weights of shape {shape}; "
                    'engine.kernels = "reference" can, slowly'
                )
        return Slab(shapes, stages, self.isa.lanes)

    def widened_bytes(self, shapes: Shapes, joins: Joins) -> int:
        return 0

    def reserve(self, kv_caches: Sequence[ShapeDtypeStruct]) -> list[Array]:
        return self._call(reserve, list(kv_caches))

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        rows, out = np.int64(table.shape[0]), _floats(len(ids), table.shape[1])
        return self._call(matmul.embed, count, self._matrix(table), rows, ids, out)[0]

    def project(
        self, x: Input, weights: Sequence[Tensor], count: Array, biases: Sequence[Array | None] = ()
    ) -> list[Array]:
        return self._project(x, weights, count, biases)[-len(weights) :] if weights else []

    def evaluate(self, x: Input, count: Array) -> Array:
        return self._project(x, [], count)[0] if isinstance(x, Normed | Gated) else cast(Array, x)

    def _project(
        self,
        given: Input,
        weights: Sequence[Tensor],
        count: Array,
        biases: Sequence[Array | None] = (),
    ) -> list[Array]:
        """Any input that was normed or gated, any that was rounded, and the products."""
        x, first = cast(Array, given), cast(matmul.Norm | matmul.Gate | None, None)
        if isinstance(given, Normed):
            x, epsilon = given.x, np.float32(given.epsilon)
            first = matmul.Norm(given.plus, given.weight, epsilon, _floats(*x.shape))
        elif isinstance(given, Gated):
            x = given.gate
            first = matmul.Gate(given.activation, given.up, None, None, _floats(*x.shape))
        products = [
            (self._matrix(weight, bias), _floats(len(x), weight.shape[0]))
            for weight, bias in zip_longest(weights, biases)
        ]
        rounded = self._rounded(len(x), x.shape[1], weights)
        return self._call(matmul.project, count, x, first, rounded, products)

    def project_heads(self, x: Array, stack: Tensor, count: Array) -> Array:
        (tokens, heads, columns), matrix = x.shape, self._matrix(stack)
        rounded = self._rounded(heads * tokens, columns, [stack])
        out = _floats(heads, tokens, stack.shape[1])
        results = self._call(matmul.project_heads, count, x.swapaxes(0, 1), matrix, rounded, out)
        return results[-1].swapaxes(0, 1)

    def _matrix(self, weight: Tensor, bias: Array | None = None) -> matmul.Matrix:
        count, rows = math.prod(weight.shape[:-2]), weight.shape[-2]
        packed, scales = weight.parts["panels"], weight.parts.get("row_scales")
        padded = (rows + -rows % panels.ROW_PADDING) // self.isa.lanes
        shape = (
            count,
            tiles.BAND_PANELS,
            padded // tiles.BAND_PANELS,
            packed.bytes // count // padded,
        )
        by_expert = scales and scales.cast(np.float32, count, scales.like.size // count)
        biases = None if bias is None else as_region(bias).cast(np.float32, count, rows)
        precision = self.precision(weight.format)
        return matmul.Matrix(
            weight.format, precision, packed.cast(np.uint8, *shape), by_expert, biases
        )

    def precision(self, format: Format) -> inputs.Precision:
        """Of the activations that meet such weights."""
        if self.exact:
            return "float32"
        if tiles.takes_chunks(format):
            is_wide = self.gives_logits or self.isa.widens_for_free
            return "int16" if is_wide and panels.code_bits(format) == 8 else "int8"
        is_paired = panels.fits_bfloat16(format) and self.isa.multiplies_bfloat16
        return "bfloat16" if is_paired and not self.gives_logits else "float32"

    def _rounded(
        self, tokens: int, columns: int, weights: Sequence[Tensor]
    ) -> dict[inputs.Precision, ShapeDtypeStruct]:
        """Room for the inputs in each precision that those need, but for float32."""
        needed = {self.precision(weight.format) for weight in weights}
        return {
            precision: ShapeDtypeStruct((tokens, columns // width * type.itemsize), np.uint8)
            for precision, (type, width) in inputs.ROUNDED.items()
            if precision in needed
        }

    def adapt(
        self,
        x: Array,
        outs: Sequence[Array],
        adapters: Adapters,
        offsets: Sequence[int],
        count: Array,
    ) -> list[Array]:
        pool, slots, rank = adapters
        maps = [(np.int64(at), InPlace(out)) for at, out in zip(offsets, outs, strict=True)]
        low = _floats(len(outs), len(x), rank)
        return self._call(adapt, count, x, pool, ADAPTER_HEADER, slots, maps, low)[:-1]

    def route(
        self, scores: Array, chosen: int, normalize: bool, count: Array
    ) -> tuple[Array, Array]:
        results = _ints(len(scores), chosen), _floats(len(scores), chosen)
        ids, topk_weights = self._call(experts.route, count, scores, normalize, *results)
        return ids, topk_weights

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
        x, (number, inner, hidden), pairs = self.evaluate(x, count), stacks[0].shape, ids.size
        given = (
            count,
            x,
            ids,
            topk_weights,
            list(starmap(self._matrix, zip_longest(stacks, biases))),
        )
        opening = (
            gating.activation,
            *(np.float32(x) if x else None for x in (gating.limit, gating.shift)),
        )
        scratch = (
            experts.Order(_ints(*ids.shape), _ints(pairs, 3), _ints(number + 1)),
            matmul.Input(_floats(pairs, hidden), self._rounded(pairs, hidden, stacks[:-1])),
            _floats(pairs, inner),
            matmul.Input(_floats(pairs, inner), self._rounded(pairs, inner, stacks[-1:])),
        )
        return self._call(experts.mix_experts, *given, opening, _floats(*x.shape), *scratch)[0]

    def balance(self, matrices: Array, rounds: int, floor: float) -> Array:
        return Reference().balance(matrices, rounds, floor)  # XLA makes one small kernel of it

    def add(self, xs: Sequence[Array], count: Array) -> Array:
        return self._call(inputs.add, count, list(xs), _floats(*xs[0].shape))[0]

    def rms_norm(self, x: Array, weight: Array, epsilon: float, count: Array) -> Array:
        heads = as_region(x).cast(np.float32, len(x), math.prod(x.shape[1:-1]), x.shape[-1])
        out = _floats(*x.shape)
        return self._call(inputs.rms_norm, count, heads, weight, np.float32(epsilon), out)[0]

    def layer_norm(
        self, xs: Sequence[Array], weight: Array, bias: Array | None, epsilon: float, count: Array
    ) -> Array:
        given = count, list(xs), weight, bias, np.float32(epsilon)
        return self._call(inputs.layer_norm, *given, _floats(*xs[0].shape))[0]

    def gelu(self, x: Array, factors: Array | None, count: Array) -> Array:
        return self._call(inputs.gelu, count, x, factors, _floats(*x.shape))[0]

    def rotate(self, xs: Sequence[Array], cos: Array, sin: Array, count: Array) -> list[Array]:
        return self._call(inputs.rotate, count, cos, sin, list(xs), [_floats(*x.shape) for x in xs])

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
        rotation, angles = None, transform.angles
        if angles and 2 * angles[0].shape[1] == k.shape[2]:
            transform = transform._replace(angles=())
        q, k, gates = transform(self, q, k, pages.starts[-1])
        if angles and not transform.angles:  # of whole heads, which saves a call
            rotation = attention.Rotation(
                angles[0], angles[1], _floats(*q.shape), _floats(*k.shape)
            )
        given, cache = (
            (_batch(pages), _queries(q, pages, params, None, sinks)),
            _cache(kv_cache, params, k.shape[2]),
        )
        results = _floats(*q.shape), _changing(cache), rotation
        out, kv_cache, *_ = self._call(attention.attend, *given, k, v, *results)
        return merge_heads(out, gates), kv_cache

    def store_kv(
        self, k: Array, v: Array, kv_cache: Array, pages: Pages, params: AttentionParams
    ) -> Array:
        cache = _changing(_cache(kv_cache, params, k.shape[2]))
        return self._call(store_kv, _batch(pages), cache, k, v)[0]

    def paged_attention(
        self,
        q: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        bias: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        if params.latent:
            mixed = self.sparse_attention(q, None, kv_cache, pages, params, q.shape[2] // 2)
            return mixed[..., : params.latent]
        given = (
            _batch(pages),
            _cache(kv_cache, params, q.shape[2]),
            _queries(q, pages, params, bias, sinks),
        )
        return self._call(attention.paged_attention, *given, _floats(*q.shape))[0]

    def score(self, q: Array, kv_cache: Array, pages: Pages, params: AttentionParams) -> Array:
        given = _batch(pages), _cache(kv_cache, params, q.shape[2]), _queries(q, pages, params)
        out = _floats(*q.shape[:2], pages.table.shape[1] * PAGE_TOKENS)
        return self._call(attention.score, *given, out)[0]

    def sparse_attention(
        self,
        q: Array,
        positions: Array | None,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        dim: int,
    ) -> Array:
        given = _batch(pages), _cache(kv_cache, params, dim), q, np.float32(params.scale), positions
        group, is_latent = q.shape[1] // kv_cache.shape[-4], q.shape[2] > dim
        return self._call(sparse_attention, *given, group, is_latent, _floats(*q.shape))[0]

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
        x, rest = jnp.split(x, [channels], axis=1)
        given = x, weight, bias, as_region(weight).like.size // channels, silu
        states = _states(kv_cache, pages, place)
        out, kv_cache = self._call(recurrence.convolve, *given, _floats(*x.shape), states)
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
        given = (
            qkv,
            log_decay,
            beta,
            np.int64(heads.keys),
            (heads.key_dim, heads.value_dim),
            heads.corrects,
        )
        results = _floats(len(qkv), heads.values, heads.value_dim), _states(kv_cache, pages, place)
        out, kv_cache = self._call(recurrence.delta_rule, *given, *results)
        if norm is not None:
            out = self.rms_norm(out, norm, epsilon, pages.starts[-1])
        return out, kv_cache

    def sample(self, logits: Array, settings: Array, *, greedy: bool) -> Array:
        return self._call(sampling.sample, logits, settings, NOT_FINITE, _ints(len(settings)))[0]

    def _call(self, kernel: Callable[..., None], *arguments: Any) -> list[Array]:
        return Call(self.isa, kernel, np.int64(self.threads), *arguments).run()
