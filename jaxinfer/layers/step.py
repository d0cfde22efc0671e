"""What a layer may know about the step being run."""

from dataclasses import dataclass

from jax import Array

from jaxinfer.layers.cache import CacheLayout
from jaxinfer.ops import Attending, Backend, Pages
from jaxinfer.quant.kv import PAGE_TOKENS


@dataclass
class Cache:
    """The arenas while a step is traced. Each layer replaces its own with the updated one."""

    layout: CacheLayout
    arenas: list[Array]
    pages: list[Pages]  # for each group


@dataclass(frozen=True)
class Step:
    ops: Backend
    count: Array  # how many tokens are not padding
    cache: Cache

    @property
    def max_context(self) -> int:
        """The longest sequence that is served, in whole pages."""
        return self.cache.pages[0].table.shape[-1] * PAGE_TOKENS

    def attend(
        self, layer: int, q: Array, k: Array, v: Array, scale: float, soft_cap: float | None = None
    ) -> Array:
        """Adds k and v to the cache that `layer` declared, and attends over it."""
        layout, arenas = self.cache.layout, self.cache.arenas
        group, arena = layout.places[layer]
        arena, slot = (0, arena) if layout.is_stacked else (arena, 0)
        how = Attending(layout.format, scale, layout.groups[group].window, soft_cap, slot)
        out, arenas[arena] = self.ops.attend(q, k, v, arenas[arena], self.cache.pages[group], how)
        return out
