"""What a layer may know about the step being run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.cache import CacheLayout, Kept, PagedKV, State
from jaxinfer.ops import Adapters, Attending, Backend, Pages, StatePlace
from jaxinfer.quant.kv import PAGE_TOKENS


@dataclass
class Cache:
    """The arenas while a step is traced. Each layer replaces its own with the updated one."""

    layout: CacheLayout
    arenas: list[Array]
    pages: list[Pages]  # for each group
    inputs: dict[State, Sequence[Array]] = field(default_factory=dict)  # that advanced each state

    def update(self, kept: Kept, run: Callable[[Array, Pages, int], tuple[Array, Array]]) -> Array:
        """`run(arena, pages, slot)` gives a result and the arena."""
        group, arena, _ = self.layout.places[kept]
        arena, slot = (0, arena) if self.layout.is_stacked else (arena, 0)
        out, self.arenas[arena] = run(self.arenas[arena], self.pages[group], slot)
        return out


@dataclass(frozen=True)
class Step:
    ops: Backend
    count: Array  # how many tokens are not padding
    cache: Cache
    adapters: Adapters | None = None

    @property
    def max_context(self) -> int:
        """The longest sequence that is served, in whole pages."""
        return self.cache.pages[0].table.shape[-1] * PAGE_TOKENS

    def offsets(self, tokens: int) -> Array:
        """How many tokens of its own row come before each."""
        pages, each = self.cache.pages[0], jnp.arange(tokens)
        return each - pages.starts[pages.rows_of(each)]

    def attend(self, kv: PagedKV, q: Array, k: Array, v: Array, scale: float) -> Array:
        """Adds k and v to that cache, and attends over it."""
        layout = self.cache.layout
        how = Attending(layout.format, scale, layout.window(kv), causal=kv.causal)
        return self._attend(kv, (q, k, v), how)

    def store(self, kv: PagedKV, k: Array, v: Array) -> None:
        """Only adds k and v. Attending to one token costs too little to need its own kernel."""
        self._attend(kv, (k, k, v), Attending(self.cache.layout.format, 1.0, window=1))

    def _attend(self, kv: PagedKV, qkv: tuple[Array, Array, Array], how: Attending) -> Array:
        return self.cache.update(
            kv,
            lambda arena, pages, slot: self.ops.attend(*qkv, arena, pages, how._replace(slot=slot)),
        )

    def recur(
        self,
        state: State,
        inputs: Sequence[Array],
        advance: Callable[[Array, Pages, StatePlace], tuple[Array, Array]],
    ) -> Array:
        """`advance` is an operation on those inputs that lacks only the state's whereabouts."""
        self.cache.inputs[state] = inputs
        layout = self.cache.layout
        place = partial(StatePlace, layout.places[state].first_page, state.page_floats(layout.page))
        return self.cache.update(
            state, lambda arena, pages, slot: advance(arena, pages, place(slot))
        )
