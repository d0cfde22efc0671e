"""What a layer may know about the step being run."""

from dataclasses import dataclass

from jax import Array

from jaxinfer.layers.cache import CacheLayout
from jaxinfer.ops import Backend, Pages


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

    def attend(self, layer: int, q: Array, k: Array, v: Array, scale: float) -> Array:
        """Adds k and v to the cache that `layer` declared, and attends over it."""
        cache, layout = self.cache, self.cache.layout
        group, arena = layout.places[layer]
        out, cache.arenas[arena] = self.ops.attend(
            q,
            k,
            v,
            cache.arenas[arena],
            cache.pages[group],
            format=layout.format,
            scale=scale,
            window=layout.groups[group].window,
        )
        return out
