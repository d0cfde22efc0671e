from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jaxinfer.ops import Pages
from jaxinfer.quant.kv import KV_FORMATS, PAGE_TOKENS

# Each case is a list of steps, and a step gives the number of new tokens in each row.
STEPS = {
    "decode around page edges": [[0, 62, 63, 64, 127], [1, 1, 1, 1, 1], [1, 0, 1, 1, 1]],
    "ragged prefill over cached pages": [[70, 0, 3], [1, 131, 64], [200, 1, 0]],
    "several tokens a decode row": [[60, 300], [5, 3]],
}
# heads, KV heads, head size, window
SHAPES = [(4, 2, 64, None), (9, 3, 20, None), (2, 2, 128, 70), (50, 1, 16, 1)]


def attention(q, k, v, scale, window):
    """The last len(q) queries of one sequence, in float64."""
    k, v = (a.astype(np.float64).repeat(q.shape[1] // a.shape[1], axis=1) for a in (k, v))
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    visible = (distance >= 0) & (distance < (window or np.inf))
    scores = np.where(visible, np.einsum("thd,shd->hts", q, k) * scale, -np.inf)
    return np.einsum("hts,shd->thd", softmax(scores, axis=-1), v)


@pytest.mark.parametrize("format", KV_FORMATS.values(), ids=KV_FORMATS)
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), SHAPES)
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_attend(ops, format, heads, kv_heads, dim, window, steps):
    random, rows, scale = np.random.default_rng(0), len(steps[0]), 1.7 * dim**-0.5
    longest = max(np.sum(steps, axis=0))
    q, k, v = (
        random.standard_normal((rows, longest, n, dim), "f") for n in (heads, *[kv_heads] * 2)
    )
    stored_k, stored_v = (a.astype(jnp.dtype(format.dtype)) for a in (k, v))

    pages = -(-longest // PAGE_TOKENS) + 1
    table = random.permutation(rows * pages).reshape(rows, pages).astype(np.int32)
    block = format.block(kv_heads, dim)
    arena = np.full((rows * pages, *block.shape), np.iinfo(block.dtype).max, block.dtype)  # NaNs
    attend = jax.jit(partial(ops.attend, format=format, scale=scale, window=window))
    tolerance = 4e-2 if getattr(ops, "operands", None) == "bfloat16" else 2e-5

    lengths = np.zeros(rows, np.int32)
    for counts in steps:
        spans = [slice(length, length + n) for length, n in zip(lengths, counts, strict=True)]
        lengths, starts = lengths + np.int32(counts), np.cumsum([0, *counts], dtype=np.int32)
        bucket = rows if max(counts) == 1 else 368
        padding = ((0, bucket - starts[-1]), (0, 0), (0, 0))
        flat = [
            np.pad(
                np.vstack([*map(np.ndarray.__getitem__, a, spans)]), padding, constant_values=np.nan
            )
            for a in (q, k, v)
        ]
        out, arena = attend(*flat, arena, Pages(starts, lengths, table))
        for row in np.flatnonzero(counts):
            context = (row, slice(lengths[row]))
            expected = attention(
                q[row, spans[row]], stored_k[context], stored_v[context], scale, window
            )
            actual = np.asarray(out)[starts[row] : starts[row + 1]]
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
