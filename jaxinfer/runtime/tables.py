"""A model's n-gram tables. They stay on disk, and the host reads the rows that a step needs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.errors import ModelError
from jaxinfer.layers.ngrams import NGrams
from jaxinfer.quant import Tensor
from jaxinfer.runtime.chunks import Chunk

_READERS = 32  # threads, which only wait for the disk
_FEW_ROWS = 64  # are read sooner than threads could be woken


class Table:
    def __init__(self, ngrams: NGrams, bundle: Bundle) -> None:
        self.ngrams, self._bundle = ngrams, bundle
        prefix, (rows, columns) = f"{TABLES}{ngrams.layer}.", ngrams.shape
        count = sum(name.startswith(prefix) for name in bundle.tensors)
        self._names = [f"{prefix}{shard}" for shard in range(count)]
        shards = [bundle.tensors[name] for name in self._names if name in bundle.tensors]
        self._firsts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        formats, widths = {s.format for s in shards}, {s.shape[1:] for s in shards}
        is_whole = len(shards) == count and self._firsts[-1] >= rows
        if not is_whole or len(formats) != 1 or widths != {(columns,)}:
            raise ModelError(
                f"{bundle.info.name} needs an n-gram table of {rows} by {columns} for layer "
                f"{ngrams.layer}, with all of its shards in one format"
            )

    def read(self, chunks: Sequence[Chunk], tokens: int) -> NDArray[np.float32]:
        """[tokens, width], with zeros for padding. The chunks' tokens must all be known."""
        found = np.zeros((tokens, self.ngrams.width), np.float32)
        if each := [self.ngrams.rows(chunk.before, chunk.tokens) for chunk in chunks]:
            rows, places = np.unique(np.concatenate(each), return_inverse=True)
            values = np.asarray(self._gather(rows).decode())[places].reshape(-1, found.shape[1])
            found[: len(values)] = values
        return found

    def _gather(self, rows: NDArray[Any]) -> Tensor:
        """They are sorted."""
        edges, shards = np.searchsorted(rows, self._firsts), self._shards

        def take(n: Any) -> Tensor:
            return shards[n].take_rows(rows[edges[n] : edges[n + 1]] - self._firsts[n])

        needed = np.flatnonzero(np.diff(edges))
        taken = list(map(take, needed) if len(rows) <= _FEW_ROWS else self._pool.map(take, needed))
        parts = {name: np.concatenate([t.parts[name] for t in taken]) for name in taken[0].parts}
        return Tensor(taken[0].format, (len(rows), taken[0].shape[1]), parts)

    @cached_property
    def _shards(self) -> list[Tensor]:
        return [self._bundle.read_whole(name) for name in self._names]

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_READERS, "tables")
