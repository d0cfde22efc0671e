"""Choosing blocks, and attending to them, against NumPy on scattered pages that begin as NaN."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jaxinfer.ops import AttentionParams, Pages, StatePlace, block_index
from jaxinfer.quant.kv import KV_FORMATS
from tests.ops.test_attention import poisoned_arena
from tests.support import kv

TABLE = np.random.default_rng(0).permutation(48).reshape(2, 24).astype(np.int32)


def steps(scenario, *inputs):
    """Each step's pages, its tokens' rows and positions, and the padded inputs there."""
    lengths = np.zeros(2, np.int32)
    for counts in scenario:
        places = [(row, lengths[row] + n) for row in (0, 1) for n in range(counts[row])]
        lengths, starts = lengths + np.int32(counts), np.cumsum([0, *counts], dtype=np.int32)
        padding = (2 if max(counts) == 1 else max(map(sum, scenario)) + 3) - len(places)
        taken = (x[tuple(np.transpose(places))] for x in inputs)
        padded = [np.concatenate([x, np.full((padding, *x.shape[1:]), np.nan, "f")]) for x in taken]
        yield Pages(starts, lengths, TABLE), places, padded


@pytest.mark.parametrize(
    ("name", "kv_heads", "is_latent"),
    [("bf16", 2, False), ("float32", 1, True), ("int8", 1, True), ("k8v4", 2, False)],
)
def test_sparse_attention(ops, name, kv_heads, is_latent):
    random, how = np.random.default_rng(0), AttentionParams(KV_FORMATS[name], 0.15, sparse=True)
    k, v = kv.representable(name, *random.standard_normal((2, 2, 150, kv_heads, 64), "f"))
    q = random.standard_normal((2, 150, 6, 128 if is_latent else 64), "f")
    keys, values = [np.concatenate([k, v], axis=-1)] * 2 if is_latent else (k, v)
    kv_cache = poisoned_arena(how.format, TABLE.size, kv_heads, 64)

    @jax.jit
    def run(q, k, v, positions, kv_cache, pages):
        kv_cache = ops.store_kv(k, v, kv_cache, pages, how)
        return ops.sparse_attention(q, positions, kv_cache, pages, how, 64), kv_cache

    for pages, places, given in steps([[140, 3], [1, 1], [0, 70]], q, k, v):
        positions = np.full((len(given[0]), 75), -1, np.int32)
        for token, (_, at) in enumerate(places):
            positions[token, : at + 1] = random.permutation(at + 1)[:75]
        out, kv_cache = run(*given, positions, kv_cache, pages)
        for token, (row, at) in enumerate(places):
            seen = row, positions[token, : at + 1]
            its_keys, its_values = (x[seen].repeat(6 // kv_heads, axis=1) for x in (keys, values))
            weights = softmax(np.einsum("hd,shd->hs", q[row, at], its_keys) * how.scale, axis=1)
            expected = np.einsum("hs,shd->hd", weights, its_values)
            tolerance = 4e-2 if getattr(ops, "operands", None) == "bfloat16" else 2e-5
            np.testing.assert_allclose(out[token], expected, rtol=0, atol=tolerance)


def test_the_best_blocks_and_the_tail_are_chosen(monkeypatch):
    monkeypatch.setattr(block_index, "_MOST_SPAN", 64)
    random = np.random.default_rng(0)
    q, x = (random.standard_normal((2, 700, *shape), "f") for shape in [(16, 8), (8,)])
    weights = random.standard_normal((2, 700, 16), "f")
    rings, kv_cache = np.full((2, TABLE.size, 16, 8), 2**32 - 1, np.uint32)

    @jax.jit
    def run(q, weights, x, rings, kv_cache, pages):
        blocks, rings = block_index.recent(x, rings, pages, StatePlace(0, 128), 4, 19)
        kv_cache = block_index.store(blocks.sum(axis=1), kv_cache, pages)
        return block_index.choose(q, weights, kv_cache, pages, 24), rings, kv_cache

    for pages, places, given in steps([[601, 2], [1, 1], [1, 0], [1, 1], [6, 70]], q, weights, x):
        chosen, rings, kv_cache = run(*given, rings, kv_cache, pages)
        for token, (row, at) in enumerate(places):
            keys = x[row, : (at + 1) // 4 * 4].reshape(-1, 4, 8).sum(axis=1)
            best = np.argsort(-weights[row, at] @ np.maximum(q[row, at] @ keys.T, 0))[:6]
            expected = [*(4 * best[:, None] + range(4)).ravel(), *range(4 * len(keys), at + 1)]
            actual = np.asarray(chosen[token]).tolist()
            assert sorted(actual[: len(expected)]) == sorted(expected)
            assert set(actual[len(expected) :]) <= {-1}
