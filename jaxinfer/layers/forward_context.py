"""What a layer may know about the step being run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.layers.cache import CacheLayout, CacheSpec, PagedKV, RecurrentState
from jaxinfer.layers.ranks import SINGLE_RANK, Ranks
from jaxinfer.ops import (
    NO_TRANSFORM,
    Adapters,
    AttentionParams,
    Backend,
    Input,
    Pages,
    QKTransform,
    StatePlace,
    merge_heads,
)
from jaxinfer.ops.indices import divide
from jaxinfer.quant.kv import PAGE_TOKENS

T = TypeVar("T")
Layer = Callable[[Array], Array]
Update = Callable[[Sequence[Array], Array, Pages, int], tuple[Array, Array]]


class OwnedRows(NamedTuple):
    """With `adp`, the rows whose caches this rank has. They are neighbours."""

    rows: tuple[Array, Array]  # the first, and that after the last
    starts: Array  # of all rows, once its own tokens come first
    gathering: Array  # the token at each place then
    scattering: Array  # and the place of each token
    is_owned: Array  # by token

    @staticmethod
    def of(rows: tuple[Array, Array], starts: Array, tokens: int) -> "OwnedRows":
        """Once for all layers. `jnp.roll` by an array takes ever longer to trace."""
        start, end, each = starts[rows[0]], starts[rows[1]], jnp.arange(tokens)
        orders = [divide(each + shift, tokens)[1] for shift in (start, tokens - start)]
        found = starts.clip(start, end) - start, *orders, (start <= each) & (each < end)
        return OwnedRows(rows, *lax.optimization_barrier(found))  # or each use compiles them anew

    def run(
        self, update: Update, inputs: Sequence[Array], kv_cache: Array, pages: Pages, slot: int
    ) -> tuple[Array, Array]:
        """On those rows alone. The result is zero for the tokens of others."""
        own = pages._replace(
            starts=self.starts, lengths=pages.lengths * (jnp.diff(self.starts) > 0)
        )
        out, kv_cache = update([x[self.gathering] for x in inputs], kv_cache, own, slot)
        is_owned = jnp.expand_dims(self.is_owned, range(1, out.ndim))
        return jnp.where(is_owned, out[self.scattering], 0), kv_cache


@dataclass
class Cache:
    """The KV caches while a step is traced. Each layer replaces its own with the updated one."""

    layout: CacheLayout
    kv_caches: list[Array]
    pages: list[Pages]  # for each group, and last for the source, if the model reads one
    owned: OwnedRows | None = None
    inputs: dict[RecurrentState, Sequence[Array]] = field(
        default_factory=dict
    )  # that advanced each state
    queries: dict[PagedKV, Array] = field(default_factory=dict)  # that each layer put to the source

    def update(self, spec: CacheSpec, inputs: Sequence[Array], update: Update) -> Array:
        """`update(inputs, KV cache, pages, slot)` gives a result and the KV cache."""
        place, (number, slot) = self.layout.places[spec], self.layout.locate(spec)
        kv_cache, pages = self.kv_caches[number], self.pages[place.group]
        if place.view:
            parts = self.layout.page.size // math.prod(place.view)
            if self.layout.is_stacked:
                kv_cache, slot = (
                    kv_cache.reshape(len(kv_cache), -1, *place.view),
                    slot * parts + place.part,
                )
            else:
                kv_cache = kv_cache.reshape(-1, *place.view)
                pages = pages._replace(table=pages.table * parts + place.part)
        run = partial(self.owned.run, update) if self.owned else update
        out, kv_cache = run(inputs, kv_cache, pages, slot)
        self.kv_caches[number] = kv_cache.reshape(self.kv_caches[number].shape)
        return out

    def read_source(
        self, kv: PagedKV, operation: Callable[..., Array], q: Array, pages: Pages, scale: float
    ) -> Array:
        kv_cache, slot = self.layout.locate(kv)
        params = AttentionParams(self.layout.format, scale, slot=slot, causal=False)
        return operation(q, self.kv_caches[kv_cache], pages, params)

    def only_if(self, condition: Array, work: Callable[[], T]) -> T:
        """Where the condition is false, the cache stays as it is and the result is zeros."""

        def run(kv_caches: list[Array]) -> tuple[list[Array], Any]:
            self.kv_caches, self.inputs = list(kv_caches), {}
            result = work()
            return self.kv_caches, (result, list(self.inputs.values()))

        def skip(kv_caches: list[Array]) -> tuple[list[Array], Any]:
            return kv_caches, jax.tree.map(jnp.zeros_like, shapes)

        kv_caches, earlier = self.kv_caches, self.inputs
        _, shapes = jax.eval_shape(run, kv_caches)
        self.kv_caches, (result, inputs) = lax.cond(condition, run, skip, kv_caches)
        self.inputs = earlier | dict(zip(self.inputs, inputs, strict=True))
        return result


@dataclass(frozen=True)
class LayerContext:
    """All that a layer needs if it has no KV cache and no recurrent state."""

    ops: Backend
    count: Array  # how many tokens are not padding
    ranks: Ranks = field(default=SINGLE_RANK, kw_only=True)
    adapters: Adapters | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class ForwardContext(LayerContext):
    cache: Cache
    additions: Sequence[Array] = ()  # to the outputs of the first layers, from a vision tower
    ids: Any = None  # [tokens], with -1 for those that stand for an image or audio
    looked_up: Any = None  # by layer, [tokens, width] from the model's tables on disk
    logits_indices: Any = None  # the tokens that are to have logits, and how many of those are real
    long_rows: Any = None  # [rows] whether each sequence is past the model's short context
    ahead: Any = None  # [tokens] how many of its picture's tokens follow each, if there is a tower
    bias: Array | None = None  # of the scores in `attend`, as `Backend.paged_attention` takes it

    @property
    def reach(self) -> int:
        """The slots of a row of the first table."""
        return self.cache.pages[0].table.shape[1] * PAGE_TOKENS

    def is_long(self, tokens: int) -> Array:
        """Whether each token's sequence is."""
        return self.long_rows[self.cache.pages[0].rows_of(jnp.arange(tokens))] > 0

    def offsets(self, tokens: int) -> Array:
        """How many tokens of its own row come before each."""
        pages, each = self.cache.pages[0], jnp.arange(tokens)
        return each - pages.starts[pages.rows_of(each)]

    def at_logits(self, tokens: int) -> tuple[Array, "ForwardContext"]:
        """Those tokens, and a step of them alone, which may only read the cache.

        They are the last of their rows. Padding is past the last token.
        """
        logits_indices, count = self.logits_indices
        logits_indices = jnp.where(jnp.arange(len(logits_indices)) < count, logits_indices, tokens)
        starts = (logits_indices < self.cache.pages[0].starts[:, None]).sum(axis=1)
        pages = [each._replace(starts=starts) for each in self.cache.pages]
        owned = self.cache.owned and OwnedRows.of(
            self.cache.owned.rows, starts, len(logits_indices)
        )
        cache = replace(self.cache, kv_caches=list(self.cache.kv_caches), pages=pages, owned=owned)
        adapters = self.adapters and self.adapters._replace(
            slots=self.adapters.slots[logits_indices]
        )
        return logits_indices, replace(
            self, count=count, cache=cache, adapters=adapters, ahead=None
        )

    def through(self, layers: Sequence[Layer], x: Array) -> list[Array]:
        """Each layer's output. Of those, only the ones that are used go to other stages."""
        added = [partial(_plus, *pair) for pair in zip(layers, self.additions, strict=False)]
        layers = [*added, *layers[len(added) :]]
        if (ranks := self.ranks).pp == 1:
            return _outputs(layers, x)
        outputs = []
        for stage, numbers in groupby(range(len(layers)), ranks.stage_of):
            own = self.on_stage(stage, partial(_outputs, [layers[n] for n in numbers], x))
            outputs += [ranks.broadcast(output, stage) for output in own]
            x = ranks.send_to_next(own[-1], stage)
        return outputs

    def on_stage(self, stage: int, work: Callable[[], T]) -> T:
        if self.ranks.pp == 1:
            return work()
        return self.cache.only_if(self.ranks.is_stage(stage), work)

    def attend(
        self,
        kv: PagedKV,
        q: Array,
        k: Array,
        v: Array,
        scale: float,
        transform: QKTransform = NO_TRANSFORM,
        sinks: Array | None = None,
    ) -> Input:
        """Adds k and v to that cache, and attends over it. Gives the heads side by side."""
        if self.bias is not None:
            q, k, gates = transform(self.ops, q, k, self.count)
            self.store(kv, k, v)
            return merge_heads(self.attend_stored(kv, q, scale), gates)

        def run(q: Array, k: Array, v: Array, *others: Any) -> tuple[Input, Array]:
            *angles, kv_cache, pages, params = others
            mixed, kv_cache = self.ops.attend(
                q, k, v, kv_cache, pages, params, transform._replace(angles=angles), sinks
            )
            return self.ops.evaluate(mixed, self.count) if self.cache.owned else mixed, kv_cache

        return self._on_kv(kv, (q, k, v, *transform.angles), scale, run)

    def store(self, kv: PagedKV, k: Array, v: Array) -> None:
        """Only adds k and v."""
        self._on_kv(kv, (k, v), 1.0, lambda k, *others: (k, self.ops.store_kv(k, *others)))

    def attend_stored(self, kv: PagedKV, q: Array, scale: float) -> Array:
        """Over a cache that has this step's tokens already."""

        def read(
            q: Array, kv_cache: Array, pages: Pages, params: AttentionParams
        ) -> tuple[Array, Array]:
            return self.ops.paged_attention(q, kv_cache, pages, params, self.bias), kv_cache

        return self._on_kv(kv, [q], scale, read)

    def sparse_attention(self, kv: PagedKV, q: Array, positions: Array, scale: float) -> Array:
        """Over that cache, but only at those positions."""

        def read(
            q: Array, positions: Array, kv_cache: Array, pages: Pages, params: AttentionParams
        ) -> Any:
            return self.ops.sparse_attention(
                q, positions, kv_cache, pages, params, kv.head_dim
            ), kv_cache

        return self._on_kv(kv, (q, positions), scale, read)

    def _on_kv(
        self, kv: PagedKV, inputs: Sequence[Array], scale: float, operation: Callable[..., Any]
    ) -> Array:
        params = self.cache.layout.attention(kv, scale)

        ahead = [self.ahead] if kv.sees_pictures_whole and self.ahead is not None else []

        def update(given: Sequence[Array], kv_cache: Array, pages: Pages, slot: int) -> Any:
            pages = pages._replace(ahead=given[-1]) if ahead else pages
            return operation(*given[: len(inputs)], kv_cache, pages, params._replace(slot=slot))

        return self.cache.update(kv, [*inputs, *ahead], update)

    def cross_attention(self, kv: PagedKV, q: Array, scale: float) -> Array:
        """Attends over each row's source, whose keys and values are in pages of that cache."""
        self.cache.queries[kv] = q
        return self.cache.read_source(kv, self.ops.paged_attention, q, self.cache.pages[-1], scale)

    def cross_attention_weights(
        self, kv: PagedKV, logits_indices: Array, count: Array, scale: float
    ) -> Array:
        """The weights [indices, heads, source] with which those tokens did so."""
        pages, q = self.cache.pages[-1], self.cache.queries[kv][logits_indices]
        is_earlier = (logits_indices < pages.starts[:, None]) & (
            jnp.arange(len(logits_indices)) < count
        )
        pages = pages._replace(starts=is_earlier.sum(axis=1))
        scores = self.cache.read_source(kv, self.ops.score, q, pages, scale)
        lengths = pages.lengths[pages.rows_of(jnp.arange(len(logits_indices)))]
        return jax.nn.softmax(scores, where=jnp.arange(scores.shape[2]) < lengths[:, None, None])

    def recur(
        self,
        state: RecurrentState,
        inputs: Sequence[Array],
        operation: Callable[..., Any],
        *fixed: Any,
    ) -> Array:
        """Runs `operation(*inputs, *fixed, KV cache, pages, place)`. The inputs are by token."""
        self.cache.inputs[state] = inputs
        layout = self.cache.layout
        place = partial(StatePlace, layout.places[state].first_page, state.page_floats(layout.page))

        def update(inputs: Sequence[Array], kv_cache: Array, pages: Pages, slot: int) -> Any:
            return operation(*inputs, *fixed, kv_cache, pages, place(slot))

        return self.cache.update(state, inputs, update)


def _outputs(layers: Sequence[Layer], x: Array) -> list[Array]:
    return [x := layer(_written(x)) for layer in layers]


def _written(x: Array) -> Array:
    """XLA:GPU would rather sum the residual stream anew, from the branches of earlier layers."""
    return lax.platform_dependent(x, cpu=lambda x: x, default=lax.optimization_barrier)


def _plus(layer: Layer, addition: Array, x: Array) -> Array:
    return layer(x) + addition
