"""Against one token at a time in float64, on scattered pages that begin as NaN."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxinfer.ops import DeltaHeads, Pages, StatePlace

# A scenario is a list of steps, and a step gives the number of new tokens in each row.
RAGGED = [[70, 0, 3], [1, 131, 64], [2, 1, 0], [1, 1, 1], [0, 3, 0]]
DECODING = [[1, 1], [1, 0], [1, 1]]
TRIED = [[3, 70], [4, 16], [16, 1]]
MIXED = [[33, 32, 3], [1, 65, 1]]  # on a GPU, only rows of more than 32 tokens go by chunks
PAGE = (2, 2, 64, 128)  # of 16,384 floats


def run(operation, scenario, inputs, floats, page_floats, words=np.uint16):
    """Gives each row's results. `inputs` have each row's tokens along their second axis.

    In TRIED, each step is first a trial, which must give the same and leave no trace.
    """
    tries = scenario is TRIED
    rows, pages = len(scenario[0]), 1 - (-floats // page_floats)
    kv_cache = np.full((rows * pages + 1, *PAGE), 0xFFFF, np.uint16).view(words)
    table = np.random.default_rng(0).permutation(len(kv_cache))[1:].reshape(rows, -1).astype("i")
    step = jax.jit(partial(operation, place=StatePlace(1, page_floats)))
    longest = max(map(sum, scenario)) + 4
    lengths, results = np.zeros(rows, np.int32), [[] for _ in range(rows)]
    for counts, is_trial in [(c, t) for c in scenario for t in ([1, 0] if tries else [0])]:
        starts = np.cumsum([0, *counts], dtype=np.int32)
        padding = next(n for n in (rows, 40, longest) if n >= starts[-1]) - starts[-1]
        taken = [[x[r, lengths[r] :][:n] for r, n in enumerate(counts)] for x in inputs]
        given = [
            np.concatenate([*x, np.full((padding, *x[0].shape[1:]), np.nan, "f")]) for x in taken
        ]
        where = Pages(starts, lengths + np.int32(counts), table, np.full(rows, is_trial, "i"))
        out, after = step(*given, kv_cache=kv_cache, pages=where)
        if is_trial:
            np.testing.assert_array_equal(after, kv_cache)
            tried = np.asarray(out)[: starts[-1]]
            continue
        if tries:
            np.testing.assert_array_equal(tried, np.asarray(out)[: starts[-1]])
        kv_cache, lengths = after, where.lengths
        for row, part in enumerate(np.split(np.asarray(out), starts[1:])[:-1]):
            results[row] += list(part)
    unused = np.asarray(kv_cache)[np.setdiff1d(range(len(kv_cache)), table[:, 1:])]
    assert (unused.view(np.uint16) == 0xFFFF).all()
    return results


@pytest.mark.parametrize(
    ("scenario", "channels", "taps", "has_bias", "page_floats"),
    [
        (RAGGED, 1500, 4, False, 16384),
        (RAGGED, 77, 2, True, 50),
        (DECODING, 64, 5, True, 16384),
        (TRIED, 64, 4, False, 16384),
    ],
)
def test_convolve(ops, scenario, channels, taps, has_bias, page_floats):
    random = np.random.default_rng(0)
    x = random.standard_normal((3, 140, channels), np.float32)
    weight = random.standard_normal((taps, channels), np.float32)
    bias = random.standard_normal(channels, np.float32) if has_bias else None
    padded = np.pad(x.astype(np.float64), ((0, 0), (taps - 1, 0), (0, 0)))
    expected = sum(padded[:, tap : tap + 140] * weight[tap] for tap in range(taps))
    expected = expected + bias if has_bias else expected * expit(expected)

    x, expected = (np.concatenate([y, x[..., :3]], axis=2) for y in (x, expected))  # pass through

    def convolve(x, **where):
        return ops.convolve(x, weight.ravel(), bias, not has_bias, channels, **where)

    floats, words = (taps - 1) * channels, np.uint32 if scenario is DECODING else np.uint16
    for row, actual in enumerate(run(convolve, scenario, [x], floats, page_floats, words)):
        np.testing.assert_allclose(actual, expected[row, : len(actual)], rtol=0, atol=5e-6)


def delta_rule(qkv, log_decay, beta, heads):
    state = np.zeros((heads.values, heads.key_dim, heads.value_dim))
    for token, decay, strength in zip(qkv.astype(np.float64), np.exp(log_decay), beta, strict=True):
        q, k = token[: 2 * heads.keys * heads.key_dim].reshape(2, heads.keys, -1)
        if heads.corrects:
            q, k = (x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6) for x in (q, k))
            q /= np.sqrt(heads.key_dim)
        q, k = (x.repeat(heads.values // heads.keys, axis=0) for x in (q, k))
        v = token[2 * heads.keys * heads.key_dim :].reshape(heads.values, -1)
        state *= decay.reshape(heads.values, -1, 1)
        change = strength[:, None] * (v - heads.corrects * np.einsum("hk,hkv->hv", k, state))
        state += k[:, :, None] * change[:, None]
        yield np.einsum("hk,hkv->hv", q, state)


CASES = {
    "ragged": (RAGGED, DeltaHeads(1, 2, 128, 128), 16384),
    "decoding": (DECODING, DeltaHeads(2, 4, 128, 128), 16384),
    "trials": (TRIED, DeltaHeads(1, 2, 64, 64), 16384),
    "mixed": (MIXED, DeltaHeads(1, 1, 64, 64), 16384),
    "several heads a page": (RAGGED[1:], DeltaHeads(3, 3, 64, 128), 16384),
    "odd sizes across pages": (RAGGED, DeltaHeads(2, 6, 20, 37), 500),
    "by channel": (RAGGED, DeltaHeads(2, 2, 128, 128, True), 16384),
    "by channel, decoding": (DECODING, DeltaHeads(2, 2, 64, 64, True), 16384),
    "mamba-2": (MIXED, DeltaHeads(1, 2, 128, 64, corrects=False), 16384),
    "mamba-2, trials": (TRIED, DeltaHeads(2, 4, 64, 64, corrects=False), 16384),
}


@pytest.mark.exhaustive(
    when=lambda ops, case: (
        "mosaic" in ops and case in ("ragged", "several heads a page", "mamba-2, trials")
    )
)
@pytest.mark.parametrize("case", CASES)
def test_delta_rule(ops, case):
    scenario, heads, page_floats = CASES[case]
    is_mosaic = hasattr(ops, "tuning")
    if is_mosaic and heads.key_dim % 64:
        pytest.skip("the GPU kernel takes whole tiles")
    random, keys = np.random.default_rng(0), 2 * heads.keys * heads.key_dim
    qkv = random.standard_normal((3, 140, keys + heads.values * heads.value_dim), np.float32)
    qkv[1, 20:90, :keys] = qkv[1, 19, :keys]  # one key again and again, the hardest to solve
    qkv[0, 5] = 0
    shape = (3, 140, heads.values, heads.key_dim)[: 3 + heads.decays_by_channel]
    log_decay = -np.exp(random.uniform(-9, 1, shape)).astype(np.float32)
    log_decay[1, 10:100], log_decay[0, 30] = -1e-4, -200
    beta = random.uniform(0, 1, shape[:3]).astype(np.float32)

    operation, floats = partial(ops.delta_rule, heads=heads), heads.values * heads.head_floats
    words = np.uint32 if scenario is MIXED else np.uint16
    results = run(operation, scenario, [qkv, log_decay, beta], floats, page_floats, words)
    for row, actual in enumerate(results):
        expected = np.array(list(delta_rule(qkv[row], log_decay[row], beta[row], heads)))
        share = 2**-6 if is_mosaic else 3e-5  # its chunks multiply in bfloat16
        np.testing.assert_allclose(actual, expected[: len(actual)], 0, share * abs(expected).max())


@pytest.mark.parametrize(
    ("scenario", "value_dim"), [(DECODING[:2], 128), ([[2, 66]], 64)], ids=["decoding", "mixed"]
)
def test_the_norm_of_each_head_is_that_of_the_plain_result(ops, scenario, value_dim):
    random, heads = np.random.default_rng(0), DeltaHeads(1, 2, 64, value_dim)
    qkv = random.standard_normal((2, 66, 2 * (64 + value_dim)), np.float32)
    fading, beta = random.uniform(size=(2, 2, 66, 2)).astype(np.float32)
    weight = random.standard_normal(value_dim, np.float32)

    def results(**norm):
        operation = partial(ops.delta_rule, heads=heads, **norm)
        rows = run(operation, scenario, [qkv, -fading, beta], 2 * heads.head_floats, 4096)
        return np.concatenate(rows, dtype=np.float64)

    plain = results()
    expected = plain / np.sqrt((plain * plain).mean(axis=2, keepdims=True) + 1e-4) * weight
    np.testing.assert_allclose(results(norm=weight, epsilon=1e-4), expected, 1e-5, 1e-6)
