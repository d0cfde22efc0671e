"""What a layer may know about the step being run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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

    def attend(self, kv: PagedKV, q: Array, k: Array, v: Array, scale: float) -> Array:
        """Adds k and v to that cache, and attends over it."""
        how = partial(Attending, self.cache.layout.format, scale, kv.window, None)
        return self.cache.update(
            kv, lambda arena, pages, slot: self.ops.attend(q, k, v, arena, pages, how(slot))
        )

    def recur(
        self, state: State, advance: Callable[[Array, Pages, StatePlace], tuple[Array, Array]]
    ) -> Array:
        """`advance` is an operation of `ops` that lacks only the whereabouts of that state."""
        layout = self.cache.layout
        place = partial(StatePlace, layout.places[state].first_page, state.page_floats(layout.page))
        return self.cache.update(
            state, lambda arena, pages, slot: advance(arena, pages, place(slot))
        )
