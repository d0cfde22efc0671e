from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxinfer.ops import NO_TRANSFORM, AttentionParams, Pages, QKTransform, kv_records
from jaxinfer.quant.kv import KV_FORMATS, PAGE_TOKENS
from tests.support import kv
from tests.support.matrices import E2M1, E4M3

# A scenario is a list of steps, and a step gives the number of new tokens in each row.
EDGES = [[0, 62, 63, 64, 127], [1, 1, 1, 1, 1], [1, 0, 1, 1, 1]]
RAGGED = [[70, 0, 3], [1, 131, 64], [200, 1, 0]]
SEVERAL = [[60, 300], [5, 3]]
LONG = [[340], [1], [1]]

# The scenario, heads, KV heads, head size, KV type, window, and what else is special.
CASES = {
    "page edges": (EDGES, 4, 2, 64, "bf16", None),
    "page edges, float32": (EDGES, 9, 3, 20, "float32", None),
    "page edges, int8": (EDGES, 3, 1, 128, "int8", None),
    "page edges, windowed nvfp4": (EDGES, 2, 2, 64, "nvfp4", 64),
    "ragged": (RAGGED, 3, 1, 128, "bf16", None),
    "ragged, windowed float32": (RAGGED, 2, 2, 128, "float32", 70),
    "ragged, windowed bf16": (RAGGED, 2, 1, 256, "bf16", 70),
    "ragged, fp8": (RAGGED, 2, 2, 64, "fp8", None),
    "ragged, small heads": (RAGGED, 50, 1, 16, "bf16", 1),
    "several tokens a row": (SEVERAL, 4, 1, 64, "bf16", None),
    "several tokens a row, k8v4": (SEVERAL, 2, 1, 128, "k8v4", None),
    "several tokens a row, small nvfp4": (SEVERAL, 2, 1, 32, "nvfp4", None),
    "one long row": (LONG, 2, 1, 128, "bf16", None),
    "one long row, windowed int8": (LONG, 1, 1, 256, "int8", 130),
    "one long row, small heads": (LONG, 4, 1, 32, "bf16", None),
    "one long row, nvfp4": (LONG, 1, 1, 256, "nvfp4", None),
    "more heads than a tile": ([[3, 2], [1, 1]], 72, 1, 64, "bf16", None),
    "a block that sees itself": ([[60, 250], [16, 7]], 8, 1, 64, "bf16", None, "acausal"),
    "the same in a window": ([[60, 250], [16, 7]], 2, 1, 64, "int8", 70, "acausal"),
    "sinks": (LONG, 6, 2, 64, "bf16", None, "sinks"),
    "sinks, windowed int8": (SEVERAL, 8, 1, 64, "int8", 128, "sinks"),
    "heads of 512": ([[60, 130], [5, 1]], 4, 2, 512, "bf16", None),
    "heads of 512, one long row": (LONG, 8, 1, 512, "bf16", 130),
    "latent": ([[60, 130], [5, 1]], 20, 1, 288, "bf16", None, "latent"),
    "latent, one long row": (LONG, 2, 1, 96, "bf16", None, "latent"),
    "latent, float32": (EDGES, 3, 1, 40, "float32", None, "latent"),
    "biased in decoding too": (SEVERAL, 2, 2, 64, "bf16", None, "bias"),
    "pictures": ([[70, 3], [90, 1]], 2, 1, 64, "bf16", 50, "pictures"),
}


def attention(q, k, v, how, bias=None, sinks=None, ahead=0):
    """The last len(q) queries of one sequence, in float64."""
    k, v = (a.astype(np.float64).repeat(q.shape[1] // a.shape[1], axis=1) for a in (k, v))
    if how.latent:
        k, v = (both := np.concatenate([k, v], axis=2)), both[..., : how.latent]
    scores = np.einsum("thd,shd->hts", q, k) * how.scale
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    visible = ((distance >= -np.reshape(ahead, (-1, 1))) | (not how.causal)) & (
        distance < (how.window or np.inf)
    )
    if how.ahead is not None:
        visible &= -distance <= how.ahead
    if bias is not None:
        scores += bias[:, bias.shape[1] // 2 - distance]
    nothing = np.full(len(scores), -np.inf) if sinks is None else sinks
    scores = np.dstack([np.where(visible, scores, -np.inf), nothing[:, None].repeat(len(q), 1)])
    return np.einsum("hts,shd->thd", softmax(scores, axis=-1)[..., :-1], v)


def attending(ops, how, transform=NO_TRANSFORM, bias=None, sinks=None):
    def attend(q, k, v, kv_cache, pages):
        if how.latent or bias is not None:
            kv_cache = ops.store_kv(k, v, kv_cache, pages, how)
            return ops.paged_attention(q, kv_cache, pages, how, bias), kv_cache
        mixed, kv_cache = ops.attend(q, k, v, kv_cache, pages, how, transform, sinks)
        return ops.evaluate(mixed, pages.starts[-1]).reshape(*q.shape[:2], -1), kv_cache

    return jax.jit(attend)


def poisoned_arena(format, blocks, kv_heads, dim):
    block = format.block(kv_heads, dim)
    return np.full((blocks, *block.shape), np.iinfo(block.dtype).max, block.dtype)


def within_pictures(tokens):
    """How many of its picture follow each, if every 5 of text have 37 after them."""
    each = np.arange(tokens, dtype=np.int32)
    return np.minimum(41 - each % 42, tokens - 1 - each) * (each % 42 >= 5)


def is_slow(ops, case):
    """The variants of a scenario that take long to compile or to interpret."""
    scenario, _, variant = case.partition(", ")
    if scenario in ("heads of 512", "latent", "biased in decoding too"):
        return "mosaic" in ops and (case, ops) != ("latent", "mosaic")
    if ops == "mosaic-small":
        return scenario in ("page edges", "one long row", "sinks") and variant.startswith(
            ("window", "int8")
        )
    return bool(variant) and (
        ops == "reference-bf16" or (ops, scenario) == ("reference", "page edges")
    )


@pytest.mark.exhaustive(when=is_slow)
@pytest.mark.parametrize("case", CASES)
def test_attend(ops, case):
    steps, heads, kv_heads, dim, name, window, *special = CASES[case]
    if hasattr(ops, "tuning") and (name == "float32" or dim < 32):
        pytest.skip("the GPU kernel is never chosen for this")
    random, rows, longest = np.random.default_rng(0), len(steps[0]), max(np.sum(steps, axis=0))
    latent = (2 * dim - 1) // 64 * 64 * ("latent" in special)
    sizes = (heads, 2 * dim if latent else dim), *[(kv_heads, dim)] * 2
    q, k, v = (random.standard_normal((rows, longest, *its), "f") for its in sizes)
    k, v = kv.representable(name, k, v)

    how = AttentionParams(KV_FORMATS[name], 1.7 * q.shape[3] ** -0.5, window, latent=int(latent))
    how, pages = how._replace(causal="acausal" not in special), -(-longest // PAGE_TOKENS) + 1
    added = {"sinks": random.uniform(2, 7, heads).astype("f")}
    added["bias"] = random.standard_normal((heads, 2 * pages * PAGE_TOKENS), "f")
    added = {key: its for key, its in added.items() if key in special}
    table = random.permutation(rows * pages).reshape(rows, pages).astype(np.int32)
    kv_cache = poisoned_arena(how.format, rows * pages, kv_heads, dim)
    attend = attending(ops, how, **added)
    tolerance = 4e-2 if getattr(ops, "operands", None) == "bfloat16" else 2e-5

    lengths = np.zeros(rows, np.int32)
    for counts in steps:
        spans = [slice(length, length + n) for length, n in zip(lengths, counts, strict=True)]
        lengths, starts = lengths + np.int32(counts), np.cumsum([0, *counts], dtype=np.int32)
        bucket = rows if max(counts) == 1 else max(map(sum, steps)) + 5
        padding = ((0, bucket - starts[-1]), (0, 0), (0, 0))
        new = ([a[row, span] for row, span in enumerate(spans)] for a in (q, k, v))
        flat = [np.pad(np.vstack(a), padding, constant_values=np.nan) for a in new]
        aheads = [within_pictures(n) * ("pictures" in special) for n in counts]
        ahead = np.pad(np.hstack(aheads), padding[0]) if "pictures" in special else None
        out, kv_cache = attend(*flat, kv_cache, Pages(starts, lengths, table, None, ahead))
        for row in np.flatnonzero(counts):
            context = (row, slice(lengths[row]))
            expected = attention(
                q[row, spans[row]], k[context], v[context], how, ahead=aheads[row], **added
            )
            actual = np.asarray(out)[starts[row] : starts[row + 1]]
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.exhaustive
def test_a_row_too_wide_for_one_block_is_merged_by_several(ops, monkeypatch):
    if not hasattr(ops, "tuning"):
        pytest.skip("only the GPU kernels merge splits")
    monkeypatch.setattr("jaxinfer.pallas_kernels.rows.WIDEST_MERGE", 256)
    jax.clear_caches()
    test_attend(ops, "ragged, windowed bf16")


@pytest.mark.parametrize(
    ("counts", "group", "dim", "turned", "gated"),
    [([5, 2], 2, 128, 128, False), ([1, 3], 1, 256, 64, True), ([2, 1], 3, 64, 24, True)],
)
def test_heads_are_normed_turned_and_gated(ops, counts, group, dim, turned, gated):
    random, tokens = np.random.default_rng(0), sum(counts)
    q, gates, k, v = (random.standard_normal((tokens, n, dim), "f") for n in (group, group, 1, 1))
    norms = random.uniform(0.5, 1.5, (2, dim)).astype("f")
    angles = random.uniform(0, 6, (tokens, turned // 2)).astype("f")
    name, tolerance = (
        ("bf16", 4e-2) if getattr(ops, "operands", 0) == "bfloat16" else ("float32", 2e-5)
    )
    how, starts = (
        AttentionParams(KV_FORMATS[name], dim**-0.5),
        np.cumsum([0, *counts], dtype=np.int32),
    )
    transform = QKTransform(list(norms), 0.1, [np.cos(angles), np.sin(angles)])
    out, _ = attending(ops, how, transform)(
        np.concatenate([q, gates], axis=2) if gated else q,
        k,
        v,
        poisoned_arena(how.format, 2, 1, dim),
        Pages(starts, np.int32(counts), np.int32([[1], [0]])),
    )

    def positioned(x, weight):
        x = x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=2, keepdims=True) + 0.1) * weight
        a, b, rest = np.split(x, [turned // 2, turned], axis=2)
        pairs = (a + 1j * b) * np.exp(1j * angles[:, None])
        return np.concatenate([pairs.real, pairs.imag, rest], axis=2)

    q, k = map(positioned, (q, k), norms)
    for own in map(slice, starts, starts[1:]):
        expected = attention(q[own], k[own], v[own], how) * (expit(gates[own]) if gated else 1)
        np.testing.assert_allclose(np.asarray(out)[own], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("name", "counts"), [("bf16", [1, 1]), ("int8", [70, 2])])
def test_a_remembered_source_is_recalled_and_scored(ops, name, counts):
    """A row may have more queries than keys."""
    random, lengths = np.random.default_rng(0), np.int32([5, 130])
    k, v = kv.representable(name, *random.standard_normal((2, 135, 2, 64), "f"))
    q = random.standard_normal((sum(counts), 2, 64), "f")
    how = AttentionParams(KV_FORMATS[name], 0.2, causal=False)
    table, keys = np.int32([[4, 0, 0], [3, 1, 2]]), np.int32([0, 5, 135])
    kv_cache = poisoned_arena(how.format, 5, 2, 64)
    kv_cache = jax.jit(partial(ops.store_kv, params=how))(
        k, v, kv_cache, Pages(keys, lengths, table)
    )
    pages = Pages(np.cumsum([0, *counts], dtype=np.int32), lengths, table)
    out, scores = (
        np.asarray(jax.jit(partial(op, params=how))(q, kv_cache, pages))
        for op in (ops.paged_attention, ops.score)
    )
    tolerance = 4e-2 if getattr(ops, "operands", None) == "bfloat16" else 2e-5
    for row, length in enumerate(lengths):
        own, source = slice(*pages.starts[row:][:2]), slice(*keys[row:][:2])
        expected = attention(q[own], k[source], v[source], how)
        np.testing.assert_allclose(out[own], expected, rtol=0, atol=tolerance)
        expected = np.einsum("thd,shd->ths", q[own], k[source]) * how.scale
        np.testing.assert_allclose(scores[own, :, :length], expected, rtol=0, atol=tolerance)


def test_a_result_depends_on_neither_the_threads_nor_the_batch(ops):
    if not hasattr(ops, "isa") or not ops.exact:
        pytest.skip("only the CPU kernels promise this")
    q, k, v = np.random.default_rng(0).standard_normal((3, 700, 1, 64), np.float32)
    how, table = AttentionParams(KV_FORMATS["bf16"], 0.2, 500), np.arange(11, dtype=np.int32)[None]

    def last(threads, count, kv_cache):
        pages = Pages(np.int32([0, count]), np.int32([700]), table)
        attend = attending(replace(ops, threads=threads), how)
        out, kv_cache = attend(q[-count:], k[-count:], v[-count:], kv_cache, pages)
        return np.asarray(out)[-1], kv_cache

    in_prefill, kv_cache = last(2, 700, poisoned_arena(how.format, 11, 1, 64))
    for threads in (1, 64):
        np.testing.assert_array_equal(last(threads, 1, kv_cache)[0], in_prefill)


def read_cpu_page(page, name, dim):
    """The keys and values of one head, by the layout in cpu_kernels/kv_pages.py."""
    data = page.tobytes()
    for by_dim, (kind, _) in zip([True, False], kv.TYPES[name], strict=True):
        width = dim // 2 if kind == "nvfp4" else dim
        groups = {"int8": dim // 64, "fp8": 1, "nvfp4": dim // 16}[kind]
        codes = np.frombuffer(data, np.uint8, 64 * width)
        scales = np.frombuffer(data, "u1" if kind == "nvfp4" else "f2", 64 * groups, codes.size)
        data = data[codes.nbytes + scales.nbytes :]
        codes = codes.reshape(width, 64).T if by_dim else codes.reshape(64, width)
        if kind == "nvfp4":
            values, scales = E2M1[np.hstack([codes & 15, codes >> 4])], E4M3[scales]
        else:
            values = codes.view(np.int8) if kind == "int8" else E4M3[codes]
        yield values * scales.astype(np.float64).reshape(groups, 64).T.repeat(dim // groups, axis=1)


@pytest.mark.exhaustive(
    when=lambda ops, dim: ops == "reference-bf16" or (ops, dim) == ("reference", 256)
)
@pytest.mark.parametrize("name", kv.TYPES)
@pytest.mark.parametrize("dim", [64, 256])
def test_what_is_stored_matches_an_independent_encoder(ops, name, dim):
    # Small integers times powers of two rotate without rounding, and meet many ties.
    random = np.random.default_rng(0)
    sizes = 2.0 ** random.integers(-16, 3, (2, 64, 1, 1))
    k, v = (random.integers(-99, 100, (2, 64, 1, dim)) * sizes).astype(np.float32)
    k[0] = v[0] = 0
    format, pages = KV_FORMATS[name], Pages(np.int32([0, 64]), np.int32([64]), np.int32([[1]]))
    attend = attending(ops, AttentionParams(format, 1e-3))
    page = np.asarray(attend(k, k, v, poisoned_arena(format, 2, 1, dim), pages)[1])[1, 0]

    bits = sum(4.5 if kind == "nvfp4" else 8.25 for kind, _ in kv.TYPES[name])
    assert page.nbytes / 64 < bits * dim / 8 + 16
    if hasattr(ops, "isa"):
        actual = read_cpu_page(page, name, dim)
    else:
        actual = kv_records.decode(format, jax.numpy.asarray(page.swapaxes(0, 1)), dim)
    for read, x, how in zip(actual, (k, v), kv.TYPES[name], strict=True):
        np.testing.assert_array_equal(read, np.multiply(*kv.stored(x[:, 0], *how)))


@pytest.mark.parametrize("window", [None, 20])
def test_whole_texts_with_a_position_bias_or_a_window_on_both_sides(ops, window):
    random, starts = np.random.default_rng(0), np.int32([0, 3, 3, 153])
    q, k, v = random.standard_normal((3, 153, 2, 32), "f")
    k, v = kv.representable("bf16", k, v)
    bias = None if window else random.standard_normal((2, 2 * 3 * PAGE_TOKENS), "f")
    how = AttentionParams(
        KV_FORMATS["bf16"], 0.2, window, causal=False, ahead=window and window - 1
    )
    pages = Pages(starts, np.diff(starts), np.int32([[4, 0, 0], [0, 0, 0], [3, 1, 2]]))
    kv_cache = jax.jit(partial(ops.store_kv, params=how))(
        k, v, poisoned_arena(how.format, 5, 2, 32), pages
    )
    out = np.asarray(
        jax.jit(partial(ops.paged_attention, params=how))(q, kv_cache, pages, bias=bias)
    )
    tolerance = 4e-2 if getattr(ops, "operands", None) == "bfloat16" else 2e-5
    for own in (slice(0, 3), slice(3, 153)):
        expected = attention(q[own], k[own], v[own], how, bias)
        np.testing.assert_allclose(out[own], expected, rtol=0, atol=tolerance)
