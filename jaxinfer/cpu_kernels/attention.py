"""Paged attention: an online softmax over each row's pages. Unwritten slots may hold anything."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.cpu_kernels.functions import exp
from jaxinfer.cpu_kernels.inputs import rotate
from jaxinfer.cpu_kernels.kv_cache import Batch, Cache, store_kv
from jaxinfer.cpu_kernels.kv_pages import hadamard
from jaxinfer.cpu_kernels.language import (
    Int,
    Lanes,
    Ref,
    Value,
    Var,
    call,
    ceil_div,
    constant,
    copy,
    full,
    lane_numbers,
    lanes,
    loop,
    maximum,
    minimum,
    routine,
    scratch,
    vectors,
    when,
    where,
    while_true,
)
from jaxinfer.cpu_kernels.small_products import add_product
from jaxinfer.cpu_kernels.threads import parallel
from jaxinfer.quant.kv import PAGE_TOKENS

# Queries that share one pass over a KV head's pages: some tokens times the heads of its group.
_TILE_QUERIES = 48
# A context is summed in segments, which several threads share when the tiles are few. They are
# always cut and merged alike, so a result depends on neither the batch nor the thread count.
_SEGMENT_PAGES = 4
_SEGMENT_TOKENS = _SEGMENT_PAGES * PAGE_TOKENS
NO_PEAK = -1e30

_QUERY = np.dtype([(name, np.int64) for name in ("token", "head", "position", "begin", "end")])


class Queries(NamedTuple):
    q: Any  # [tokens, heads, dim]
    scale: Any
    window: Any  # a query sees this many tokens, itself included, or with 0 all
    ahead: Any  # and so many of those after it
    own_ahead: Any  # [tokens] in place of that, or None
    bias: Any  # [heads, 2 * reach] by the distance to a key, or None
    sinks: Any  # [heads], or None


class _Tile(NamedTuple):
    row: Value
    head: Value  # of keys and values
    queries: Ref  # of `_QUERY`, with the positions that each sees

    @property
    def size(self) -> Value:
        return self.queries.shape[0]

    @property
    def begin(self) -> Value:
        return self.queries["begin", 0]

    @property
    def end(self) -> Value:
        return self.queries["end", self.size - 1]

    def segments(self) -> tuple[Value, Value]:
        return self.begin // _SEGMENT_TOKENS, ceil_div(self.end, _SEGMENT_TOKENS)

    def its(self, array: Ref) -> Iterator[tuple[Value, Ref]]:
        """A loop over the queries, with the row of each in [tokens, heads, width]."""
        for n in loop(self.size):
            yield n, array[self.queries["token", n], self.queries["head", n]]


class _Tiles:
    """Those of one KV head lie together."""

    def __init__(self, batch: Batch, cache: Cache, given: Queries) -> None:
        self._batch, self._cache, self._given = batch, cache, given
        self._group = given.q.shape[1] // cache.heads
        tiles, height, longest = Var(0), Var(0), Var(0)
        for row in loop(batch.rows):
            queries = self._queries(row)
            tiles += ceil_div(queries, _TILE_QUERIES)
            height.set(maximum(height, minimum(queries, _TILE_QUERIES)))
            longest.set(maximum(longest, where(queries > 0, batch.lengths[row], 0)))
        self._each_head, self.height, self.longest = tiles.get(), height.get(), longest.get()
        self.count = cache.heads * self._each_head

    def _queries(self, row: Int) -> Value:
        return self._batch.new_tokens(row) * self._group

    def find(self, number: Value) -> _Tile:
        batch, given, group = self._batch, self._given, self._group
        head, first, row = number // self._each_head, Var(number % self._each_head), Var(0)
        first *= _TILE_QUERIES
        for _ in while_true(lambda: first >= self._queries(row)):
            first -= ceil_div(self._queries(row), _TILE_QUERIES) * _TILE_QUERIES
            row += 1
        count = minimum(_TILE_QUERIES, self._queries(row) - first)
        queries = scratch(_QUERY, _TILE_QUERIES)[:count]
        for n in loop(count):
            query, token = queries[n], batch.starts[row] + (first + n) // group
            query["token"], query["head"] = token, head * group + (first + n) % group
            next = batch.position(row, token) + 1
            query["begin"] = where(given.window > 0, maximum(0, next - given.window), 0)
            ahead = given.ahead if given.own_ahead is None else given.own_ahead[token]
            query["position"], query["end"] = next - 1, minimum(next + ahead, batch.lengths[row])
        return _Tile(row.get(), head, queries)

    def load(self, tile: _Tile) -> Ref:
        """Its queries, scaled, and rotated if the keys are."""
        keys = self._cache.keys
        q = scratch(np.float32, _TILE_QUERIES, keys.dim)
        for n, given in tile.its(self._given.q):
            for part in vectors(keys.dim):
                q[n, part] = given[part] * self._given.scale
            if keys.is_rotated:
                hadamard(q[n])
        return q[: tile.size]


class Rotation(NamedTuple):
    cos: Any
    sin: Any
    q: Any  # this and the next are scratch
    k: Any


def attend(
    threads: Value,
    batch: Batch,
    given: Queries,
    k: Ref,
    v: Ref,
    out: Ref,
    cache: Cache,
    rotation: Rotation | None,
) -> None:
    if rotation is not None:
        rotate(threads, batch.tokens, rotation.cos, rotation.sin, [given.q, k], list(rotation[2:]))
        given, k = given._replace(q=rotation.q), rotation.k
    store_kv(threads, batch, cache, k, v)
    paged_attention(threads, batch, cache, given, out)


def score(threads: Value, batch: Batch, cache: Cache, given: Queries, out: Ref) -> None:
    tiles = _Tiles(batch, cache, given)
    for task in parallel(tiles.count, threads):
        tile, scores = tiles.find(task), scratch(np.float32, _TILE_QUERIES, PAGE_TOKENS)
        q = tiles.load(tile)
        for page in loop(ceil_div(tile.end, PAGE_TOKENS)):
            keys, _ = cache.pages(batch, tile.row, page, tile.head)
            add_product(scores, 0, q, cache.keys.read(keys))
            for n, own in tile.its(out):
                copy(own[page * PAGE_TOKENS :], scores[n], PAGE_TOKENS)


def _partial(dim: int) -> np.dtype[Any]:
    """A query's weighted sum of a segment's values, with its peak score and its total weight."""
    fields = [("sums", np.float32, dim), ("peak", np.float32), ("total", np.float32)]
    return np.dtype([*fields, ("unused", np.float32, -(dim + 2) % 16)])


@routine
def paged_attention(threads: Value, batch: Batch, cache: Cache, given: Queries, out: Ref) -> None:
    tiles, type = _Tiles(batch, cache, given), _partial(cache.values.dim)
    segments, address = ceil_div(tiles.longest, _SEGMENT_TOKENS), Var(0)
    shape = tiles.count, segments, tiles.height
    with when((threads > 1) & (segments > 1) & (tiles.count < 4 * threads)):
        address.set(call("aligned_alloc", 64, math.prod(shape) * type.itemsize, like=address))
    shared, is_shared = Ref.to(address.get(), type, *shape), address != 0
    with when(is_shared):
        for task in parallel(tiles.count * segments, threads):
            tile, segment = tiles.find(task // segments), task % segments
            first, last = tile.segments()
            with when((first <= segment) & (segment < last)):
                partials = shared[task // segments, segment].cast(type, _TILE_QUERIES)
                _attend_segment(batch, cache, tile, tiles.load(tile), given.bias, segment, partials)

    for task in parallel(tiles.count, threads):
        tile, own = tiles.find(task), scratch(type, _TILE_QUERIES)
        q, merged = tiles.load(tile), _Merged(tile, cache, given.sinks, out)
        for segment in loop(*tile.segments()):
            with when(~is_shared):
                _attend_segment(batch, cache, tile, q, given.bias, segment, own)
            where_it_is = where(is_shared, shared[task, segment].pointer, own.pointer)
            merged.add(Ref.to(where_it_is, type, None))
        merged.finish()
    call("free", address)


@routine
def _attend_segment(
    batch: Batch, cache: Cache, tile: _Tile, q: Ref, bias: Ref | None, segment: Value, out: Ref
) -> None:
    scores = scratch(np.float32, _TILE_QUERIES, PAGE_TOKENS)
    totals = scratch(np.float32, _TILE_QUERIES, lanes())
    shrinks = scratch(np.float32, _TILE_QUERIES)
    for n in loop(tile.size):
        out["peak", n], totals[n, Lanes()] = NO_PEAK, 0.0
        copy(out["sums", n], None)
    first = maximum(segment * _SEGMENT_PAGES, tile.begin // PAGE_TOKENS)
    last = minimum((segment + 1) * _SEGMENT_PAGES, ceil_div(tile.end, PAGE_TOKENS))
    for page in loop(first, last):
        base, (keys, values) = page * PAGE_TOKENS, cache.pages(batch, tile.row, page, tile.head)
        add_product(scores, 0, q, cache.keys.read(keys))
        for n in loop(tile.size):
            if bias is not None:
                first_key = bias.shape[1] // 2 + base - tile.queries["position", n]
                for part in vectors(PAGE_TOKENS):
                    scores[n, part] += bias[tile.queries["head", n], part + first_key]
            begin, end = (tile.queries[edge, n] - base for edge in ("begin", "end"))
            shrinks[n] = _soften(scores[n], begin, end, out[n], totals[n])
        weights = scores[: tile.size, : minimum(PAGE_TOKENS, tile.end - base)]
        add_product(out["sums"], shrinks, weights, cache.values.read(values))
    for n in loop(tile.size):
        out["total", n] = totals[n, Lanes()].sum()


def _soften(scores: Ref, begin: Value, end: Value, partial: Ref, total: Ref) -> Value:
    """Turns a page of scores into weights, zero outside [begin, end), and updates the running peak
    and total. Gives the factor by which earlier pages' weights shrink under the new peak."""
    starts, peak, seen = range(0, PAGE_TOKENS, lanes()), partial["peak"], []
    slots, width = lane_numbers() - begin.astype(np.int32), (end - begin).astype(np.uint32)
    peaks = full(peak)
    for start in starts:
        is_seen = (slots + start).view(np.uint32) < width
        seen.append(where(is_seen, scores[Lanes(start)], -math.inf))
        peaks = maximum(peaks, seen[-1])
    partial["peak"] = raised = peaks.max()
    shrink = Var(1.0)
    with when(raised > peak):
        shrink.set(exp(peak - raised))
    weights = total[Lanes()] * shrink
    for start, score in zip(starts, seen, strict=True):
        scores[Lanes(start)] = weight = exp(score - raised)
        weights += weight
    total[Lanes()] = weights
    return shrink


class _Merged:
    """A tile's results, to which segments are added one by one."""

    def __init__(self, tile: _Tile, cache: Cache, sinks: Ref | None, out: Ref) -> None:
        self._tile, self._values, self._out = tile, cache.values, out
        self._peaks, self._totals = (scratch(np.float32, _TILE_QUERIES) for _ in range(2))
        for n, sums in tile.its(out):
            start = (NO_PEAK, 0.0) if sinks is None else (sinks[tile.queries["head", n]], 1.0)
            self._peaks[n], self._totals[n] = start
            copy(sums, None, self._values.dim)

    def add(self, partials: Ref) -> None:
        for n, sums in self._tile.its(self._out):
            peak, partial = self._peaks[n], partials[n]
            self._peaks[n] = raised = maximum(peak, partial["peak"])
            factors = exp(where(constant([True, False]), peak, partial["peak"]) - raised)
            ours, theirs = factors[0], factors[1]
            for part in vectors(self._values.dim):
                sums[part] = sums[part] * ours + partial["sums", part] * theirs
            self._totals[n] = self._totals[n] * ours + partial["total"] * theirs

    def finish(self) -> None:
        for n, sums in self._tile.its(self._out):
            inverse = 1 / self._totals[n]
            if self._values.is_rotated:
                hadamard(sums[: self._values.dim])
            for part in vectors(self._values.dim):
                sums[part] *= inverse
