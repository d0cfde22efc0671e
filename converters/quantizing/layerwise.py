"""Running a language model over some texts one layer at a time, with one matrix in memory.

The family's own code runs, uncompiled and on the reference operations. Its matrices are only
names, which `Products` reads when their turn comes. So nothing here knows a family.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.errors import ModelError
from jaxinfer.layers.basic import Stateful
from jaxinfer.layers.cache import CacheLayout, CacheSpec
from jaxinfer.layers.forward_context import Cache, ForwardContext, Layer, Update
from jaxinfer.layers.ranks import Ranks
from jaxinfer.layers.weights import bind, declared_weights, modules
from jaxinfer.models.family import LanguageModel
from jaxinfer.models.registry import find_family
from jaxinfer.models.task import POOLING, Task
from jaxinfer.ops import AttentionParams, Input, Pages
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.quant import Tensor
from jaxinfer.quant.gptq import Matrix
from jaxinfer.quant.kv import PAGE_TOKENS, FloatKV

Windows = Sequence[Sequence[int]]  # of token ids, each in a context of its own

_WIDENED_AT_ONCE = 2**22


class Named(NamedTuple):
    """What a layer holds in place of a matrix."""

    name: str
    shape: tuple[int, ...]  # with its experts first, if it has any


class Share(NamedTuple):
    """Some tokens, and the rows of a matrix that they meet: all of both, but for experts."""

    tokens: Any
    expert: int = 0

    def rows(self, weight: Named) -> slice:
        return slice(self.expert * weight.shape[-2], (self.expert + 1) * weight.shape[-2])


ALL = (Share(slice(None)),)


def slabs(matrix: Tensor) -> Iterator[tuple[slice, Matrix]]:
    """Some rows at a time, in float32."""
    height = max(1, _WIDENED_AT_ONCE // matrix.shape[1])
    for at in range(0, matrix.shape[0], height):
        yield (rows := slice(at, at + height)), matrix.take_rows(rows).decode()


class Products:
    """Multiplies by a bundle's matrices. Subclasses learn from what passes."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    def look_up(self, table: Named, ids: Array) -> Array:
        return jnp.asarray(self.bundle.read_whole(table.name).take_rows(np.asarray(ids)).decode())

    def multiply(self, x: Array, weights: Sequence[Named], shares: Sequence[Share]) -> list[Array]:
        return [product(x, its, self.bundle.read_whole(its.name), shares) for its in weights]

    def run_layer(self, layer: Layer, x: Array) -> Array:
        return layer(x)


def product(x: Array, weight: Named, matrix: Tensor, shares: Sequence[Share]) -> Array:
    out = np.zeros((len(x), weight.shape[-2]), np.float32)
    for share in shares:
        inputs = np.asarray(x)[share.tokens]
        for rows, values in slabs(matrix.take_rows(share.rows(weight))):
            out[share.tokens, rows] = inputs @ values.T
    return jnp.asarray(out)


@dataclass(frozen=True)
class _Ops(Reference):
    products: Products = field(kw_only=True)

    def embed(self, table: Any, ids: Array, count: Array) -> Array:
        return self.products.look_up(table, ids)

    def _products(self, x: Input, weights: Sequence[Any], count: Array) -> list[Array]:
        return self.products.multiply(self.evaluate(x, count), weights, ALL)

    def _grouped(
        self, x: Input, stacks: Sequence[Any], tiles: TokenTiles, tokens: Array | None
    ) -> list[Array]:
        plain = self.evaluate(x, tiles.sizes.sum())
        owners = np.where(tiles.is_real, np.asarray(tiles.run)[:, None], -1).ravel()
        shares = [Share(np.flatnonzero(owners == n), n) for n in range(stacks[0].shape[0])]
        flat = plain if tokens is None else plain[tokens.ravel()]
        outs = self.products.multiply(flat, stacks, shares)
        return [out.reshape(*tiles.tokens.shape, -1) for out in outs]

    def paged_attention(
        self,
        q: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        *more: Any,
        **named: Any,
    ) -> Array:
        """Rows are whole windows here, and plain attention over each is many times as fast."""
        plain = AttentionParams(params.format, params.scale, params.window)
        if params != plain or any(its is not None for its in (*more, *named.values())):
            return super().paged_attention(q, kv_cache, pages, params, *more, **named)
        rows = zip(jnp.split(q, np.asarray(pages.starts[1:-1])), pages.table, strict=True)
        with jax.disable_jit(False):
            return jnp.vstack([_attend(own, kv_cache[blocks], params) for own, blocks in rows])


@partial(jax.jit, static_argnames="params")
def _attend(q: Array, blocks: Array, params: AttentionParams) -> Array:
    k, v = jnp.einsum("bhktd->kbthd", blocks).reshape(2, -1, blocks.shape[1], q.shape[2])
    reach = (params.window - 1, 0) if params.window else None
    return jax.nn.dot_product_attention(
        q, k[: len(q)], v[: len(q)], scale=params.scale, is_causal=True, local_window_size=reach
    )


class _PlainKV(FloatKV):
    """Held as floats, which a gradient can pass through."""

    def block(self, kv_heads: int, head_dim: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(super().block(kv_heads, head_dim).shape, self.dtype)


@dataclass
class _PassingCache(Cache):
    """A layer's cache lasts only while the layer runs, unless later layers read it too."""

    shared: frozenset[CacheSpec] = frozenset()
    held: dict[CacheSpec, Array] = field(default_factory=dict)

    def update(self, spec: CacheSpec, inputs: Sequence[Array], update: Update) -> Array:
        number, _ = self.layout.locate(spec)
        if spec not in self.held:
            like = self.layout.kv_caches(self.pages[0].table.size)[number]
            self.held[spec] = jnp.zeros(like.shape, like.dtype)
        arrays: Any = {number: self.held[spec]}
        # Uncompiled, the reference's loops have known lengths, and so they have gradients.
        with jax.disable_jit(isinstance(inputs[0], jax.core.Tracer)):
            out = (own := Cache(self.layout, arrays, self.pages)).update(spec, inputs, update)
        self.held[spec] = own.kv_caches[number]
        return out

    def around(self, layer: Layer) -> Layer:
        def run(x: Array) -> Array:
            out = layer(x)
            for spec in self.held.keys() - self.shared:
                del self.held[spec]
            self.inputs.clear()
            return out

        return run


@dataclass(frozen=True)
class _Context(ForwardContext):
    ops: _Ops
    cache: _PassingCache
    advance: Callable[[int], None] = field(kw_only=True)

    def through(self, layers: Sequence[Layer], x: Array) -> list[Array]:
        """Only the last layer's output is kept."""
        for layer in layers:
            x = self.ops.products.run_layer(self.cache.around(layer), x).block_until_ready()
            self.advance(1)
        return [x]


def obstacle(bundle: Bundle) -> str | None:
    """Why it cannot be run here, if so."""
    family, config = find_family(bundle.info.family), bundle.info.config
    if family.task is not Task.GENERATE or POOLING in config:
        return "it is no decoder-only model that generates text"
    return "it has n-gram tables" if family.build(config).ngrams else None


def runnable(bundle: Bundle) -> LanguageModel:
    if reason := obstacle(bundle):
        raise ModelError(f"{bundle.info.name} cannot be calibrated or measured, as {reason}")
    return find_family(bundle.info.family).build(bundle.info.config)


class Layerwise:
    """All windows go through each layer together, end to end."""

    def __init__(self, bundle: Bundle) -> None:
        model = runnable(bundle)
        weights = {
            name: Named(name, its.stacked_shape)
            if its.shape[1:]
            else jnp.asarray(bundle.read_whole(name).decode())
            for name, its in declared_weights(model).items()
        }
        self.model: LanguageModel = bind(model, weights)
        self.depth, self.head = len(model.layers), self.model.head.weight.get_value()

    def hidden(
        self, products: Products, windows: Windows, advance: Callable[[int], None]
    ) -> tuple[Array, ForwardContext]:
        """The last layer's output, and the context for the head. `advance` hears of each layer."""
        ids = jnp.asarray(np.concatenate(windows), jnp.int32)
        cache, count = self._cache([len(window) for window in windows]), jnp.int32(len(ids))
        step = _Context(
            _Ops(products=products),
            count,
            cache,
            ids=ids,
            logits_indices=(jnp.arange(len(ids)), count),
            long_rows=jnp.zeros(len(windows), jnp.int32),
            advance=advance,
        )
        positions = jnp.tile(cache.pages[0].positions(len(ids))[1], (self.model.position_axes, 1))
        return self.model(self.model.embed(ids, step), positions, step)[-1], step

    def logits(
        self, bundle: Bundle, windows: Windows, advance: Callable[[int], None]
    ) -> Iterator[Matrix]:
        """For each window."""
        hidden, step = self.hidden(Products(bundle), windows, advance)
        for own in jnp.split(
            hidden, np.cumsum([len(window) for window in windows[:-1]], dtype=int)
        ):
            yield np.asarray(self.model.logits(own, replace(step, count=jnp.int32(len(own)))))

    def _cache(self, lengths: list[int]) -> _PassingCache:
        layout = CacheLayout.of(
            self.model.caches(),
            _PlainKV("float32", "float32"),
            max(lengths),
            Ranks(layers=self.depth),
        )
        width = max(-(-max(lengths) // PAGE_TOKENS), layout.state_blocks)
        table = jnp.arange(len(lengths) * width).reshape(-1, width)
        pages = Pages(jnp.asarray(np.cumsum([0, *lengths])), jnp.asarray(lengths), table)
        users = Counter(m.cache for _, m in modules(self.model) if isinstance(m, Stateful))
        shared = frozenset(spec for spec, count in users.items() if count > 1)
        return _PassingCache(layout, [], [pages] * len(layout.groups), shared=shared)


def on_the_host() -> Any:
    """A context in which JAX works beside NumPy, so that a GPU's memory sets no limit."""
    return jax.default_device(jax.devices("cpu")[0])
