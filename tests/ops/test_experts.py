import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxinfer.ops import Adapters, Gating
from jaxinfer.ops.backend import ADAPTER_HEADER
from jaxinfer.quant import NVFP4, Affine, Float8, Floats, Table
from tests.support.matrices import arranged, random_matrix


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("experts", "chosen"), [(256, 8), (5, 5), (19, 1)])
def test_route(ops, experts, chosen, normalize):
    scores = 3 * np.random.default_rng(0).standard_normal((40, experts), np.float32)
    scores[0], scores[1, 1:], scores[39] = 1, -np.inf, np.nan
    ids, shares = jax.jit(lambda s: ops.route(s, chosen, normalize, np.int32(40)))(scores)
    best = np.argsort(-scores[:39], axis=1, kind="stable")[:, :chosen]
    expected = np.take_along_axis(softmax(scores[:39].astype(np.float64), axis=1), best, 1)
    expected /= expected.sum(axis=1, keepdims=True) if normalize else 1
    np.testing.assert_array_equal(ids[:39], best)
    np.testing.assert_allclose(shares[:39], expected, rtol=3e-6)
    assert set(np.asarray(ids[39])) <= set(range(experts))


@pytest.mark.parametrize(
    ("experts", "shape", "count", "height"),
    [(256, (1, 8), 1, 8), (130, (9, 3), 7, 2), (5, (47, 3), 45, 16), (3, (2, 2), 0, 8)],
)
def test_tokens_are_grouped_by_expert_in_their_order(ops, experts, shape, count, height):
    if not hasattr(ops, "_by_expert"):
        pytest.skip("the CPU kernels make no tiles")
    ids = np.random.default_rng(0).integers(experts + 1, size=shape, dtype=np.int32)
    ids[::2, 0], ids[count:, 1], ids[count:, -1] = experts - 1, 2**30, -7
    group = jax.jit(lambda ids, count: ops._by_expert(ids, experts, count, height))
    starts, run, tokens, sizes, places = map(np.asarray, group(ids, np.int32(count)))
    is_real = np.arange(height) < sizes[:, None]

    assert starts[0] == 0
    assert is_real.sum() == (ids[:count] < experts).sum()
    for expert in range(experts):
        its, tiles = np.nonzero(ids[:count] == expert), slice(*starts[expert : expert + 2])
        slots = starts[expert] * height + np.arange(len(its[0]))
        assert run[tiles].tolist() == [expert] * -(-len(slots) // height)
        assert places[its].tolist() == slots.tolist()
        assert tokens.ravel()[slots].tolist() == its[0].tolist()
        assert is_real.ravel()[slots].all()
    for indices, size in [(run, experts), (tokens, len(ids)), (places, tokens.size)]:
        assert 0 <= indices.min() <= indices.max() < size


@pytest.mark.parametrize(
    ("format", "hidden", "inner", "bucket", "count", "gating"),
    [
        (Floats("bfloat16"), 96, 40, 3, 2, Gating("gelu")),
        (Float8(), 64, 160, 1, 1, Gating(limit=0.01)),
        (NVFP4(), 288, 64, 150, 141, Gating()),
        (Affine(4, 32, 8, has_min=True), 256, 256, 8, 5, Gating()),
        (Table("mxfp4"), 96, 64, 8, 5, Gating("quick_gelu", 1.0, shift=1.0)),  # with biases
        (Float8(), 64, 96, 8, 5, Gating("relu")),  # with no gate
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_mix_experts_reads_only_the_chosen(ops, format, hidden, inner, bucket, count, gating):
    experts, random = 4, np.random.default_rng(0)
    shapes = [(experts, inner, hidden)] * (1 + (gating.activation != "relu")) + [
        (experts, hidden, inner)
    ]
    stacks, values = [], []
    for seed, shape in enumerate(shapes):
        matrix, exact = random_matrix(format, (experts * shape[1], shape[2]), seed)
        for unread in [part for part in matrix.parts.values() if part.dtype.kind != "u"][:1]:
            unread[2 * shape[1] : 3 * shape[1]] = np.nan
        with np.errstate(invalid="ignore"):
            stacks.append(arranged(ops, matrix, shape))
        values.append(exact.reshape(shape))
    x = random.standard_normal((bucket, hidden), np.float32) / np.float32(hidden**0.5)
    ids = np.array([random.permutation([0, 1, 3])[:2] for _ in x], np.int32)
    shares = random.uniform(size=ids.shape).astype(np.float32)
    x[count:], ids[count:] = np.nan, 2**30

    biases = [random.normal(0, gating.shift, shape[:2]).astype("f") for shape in shapes]
    flat = [bias.ravel() for bias in biases if gating.shift]

    out, own = (
        jax.jit(ops.mix_experts)(x, ids, shares, stacks, np.int32(count), gating, flat),
        ids[:count],
    )
    inners = [
        np.einsum("tcoi,ti->tco", w[own], x[:count]) + b[own]
        for w, b in zip(values[:-1], biases, strict=False)
    ]
    gate, up = inners[0], inners[-1]
    if limit := gating.limit:
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)
    opening = {"silu": gate, "gelu": (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)}
    opening |= {"quick_gelu": 1.702 * gate, "relu": np.copysign(np.inf, gate)}
    gated = gate * expit(opening[gating.activation]) * (up + gating.shift)
    each = np.einsum("tcoi,tci->tco", values[-1][own], gated) + biases[-1][own]
    expected = (shares[:count, :, None] * each).sum(axis=1)
    is_exact = getattr(ops, "exact", False) or getattr(ops, "operands", "") == "float32"
    bound = (1e-5 if is_exact else 0.03) * np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_array_less(np.abs(out[:count] - expected) / bound, 1)


@pytest.mark.exhaustive(when=lambda ops: ops == "mosaic-small")
def test_an_id_past_the_last_expert_adds_nothing(ops):
    random, shape = np.random.default_rng(0), (3, 64, 64)
    stacks = [arranged(ops, random_matrix(Float8(), (192, 64), n)[0], shape) for n in range(3)]
    x, shares = random.standard_normal((4, 64), np.float32) / 8, np.ones((4, 2), np.float32)

    def mix(ids, shares):
        return jax.jit(ops.mix_experts)(x, ids, shares, stacks, np.int32(4))

    ids = np.int32([[3, 1], [3, 3], [2, 0], [0, 3]])
    expected = mix(np.where(ids < 3, ids, np.int32([0, 1])), shares * (ids < 3))
    np.testing.assert_allclose(mix(ids, shares), expected, 0, 1e-5 * np.abs(expected).max())
    assert not np.any(mix(0 * ids + 3, shares))


@pytest.mark.parametrize(
    ("format", "bucket", "count"), [(Floats("bfloat16"), 1, 1), (NVFP4(), 80, 71)]
)
def test_project_heads(ops, format, bucket, count):
    matrix, values = random_matrix(format, (3 * 40, 64), 0)
    x = np.random.default_rng(0).standard_normal((bucket, 3, 64), np.float32)
    x[count:] = np.nan
    out = jax.jit(ops.project_heads)(x, arranged(ops, matrix, (3, 40, 64)), np.int32(count))
    expected = np.einsum("hoi,thi->tho", values.reshape(3, 40, 64), x[:count])
    is_exact = getattr(ops, "exact", False) or getattr(ops, "operands", "") == "float32"
    bound = (1e-5 if is_exact else 0.03) * np.abs(expected).max()
    np.testing.assert_allclose(out[:count], expected, rtol=0, atol=bound)


@pytest.mark.parametrize(("tokens", "size", "rounds"), [(1, 4, 20), (130, 3, 2)])
def test_balance(ops, tokens, size, rounds):
    expected = np.random.default_rng(0).uniform(size=(tokens, size, size)) ** 4
    out = jax.jit(lambda x: ops.balance(x, rounds, 1e-3))(expected.astype(np.float32))
    for axis in [1, *[2, 1] * (rounds - 1)]:
        expected /= expected.sum(axis, keepdims=True) + 1e-3
    np.testing.assert_allclose(out, expected, rtol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_adapt(ops, dtype):
    random, rank, inputs = np.random.default_rng(0), 6, 70
    used, slots = np.array([6, 0, 2]), np.int32([0] * 8 + [-1, 2, 2, 1, 0, -1] + [2] * 6)
    header = np.pad(used[:, None], [(0, 0), (1, ADAPTER_HEADER - 2)])
    x, bank = random.standard_normal((20, inputs), np.float32), np.ones((3, 5))
    outs, offsets, expected = [], [], []
    for outputs in (45, 200):
        down, up = (random.standard_normal((3, rank, n)).astype(dtype) for n in (inputs, outputs))
        down, up = (
            w.astype(float) * (np.arange(rank) < used[:, None])[..., None] for w in (down, up)
        )
        outs.append(random.standard_normal((20, outputs), np.float32))
        offsets.append(bank.shape[1])
        bank = np.hstack([bank, header, down.reshape(3, -1), up.reshape(3, -1)])
        added = np.einsum("ti,tri,tro->to", x, down[slots], up[slots])
        expected.append(outs[-1] + added * (slots >= 0)[:, None])

    def adapt(x, outs, *held):
        return ops.adapt(x, outs, Adapters(*held, rank), offsets, np.int32(19))

    got = jax.jit(adapt)(x, outs, bank.astype(dtype), slots)
    tolerance = 0.2 if jax.default_backend() == "gpu" else 1e-4  # there in TF32, on sums up to 80
    np.testing.assert_allclose(np.hstack(got)[:19], np.hstack(expected)[:19], 0, tolerance)
