from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from jaxinfer.ops.reference import Reference
from jaxinfer.ops.reference_sampling import kept_weights
from jaxinfer.ops.sampling import NOT_FINITE, SamplingRow
from jaxinfer.sampling.sampler import uniforms

SETTINGS = [
    SamplingRow(temperature, top_k, top_p, min_p)
    for temperature in (0.3, 1.0, 1.7)
    for top_k in (0, 1, 40, 5000)
    for top_p in (0.0, 0.5, 0.95, 1.0)
    for min_p in (0.0, 0.05)
]


@pytest.fixture
def draw(ops):
    if getattr(ops, "exact", False) or ops == Reference("bfloat16"):
        pytest.skip("it draws with the same code as another")

    def run(logits, draws, greedy=False):
        logits = np.broadcast_to(np.float32(logits), (len(draws), np.shape(logits)[-1]))
        return np.asarray(jax.jit(partial(ops.sample, greedy=greedy))(logits, np.float32(draws)))

    return run


def is_interpreted(ops):
    """Then a row takes a fifth of a second, and transformers is not installed."""
    return hasattr(ops, "tuning") and jax.default_backend() == "cpu"


def expected_probabilities(logits, how):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    warpers = [transformers.TemperatureLogitsWarper(how.temperature)]
    warpers += [transformers.TopKLogitsWarper(how.top_k)] if how.top_k else []
    warpers += [transformers.TopPLogitsWarper(how.top_p)] if how.top_p < 1 else []
    warpers += [transformers.MinPLogitsWarper(how.min_p)] if how.min_p else []
    scores = torch.tensor(logits[None], dtype=torch.float64)
    return softmax(transformers.LogitsProcessorList(warpers)(None, scores)[0].numpy())


def with_noise(how, seed, position):
    first, second = uniforms(seed, position)
    return how._replace(strip_uniform=first, token_uniform=second)


def test_filters_match_transformers_with_every_setting_in_one_batch():
    logits = 2 * np.random.default_rng(0).standard_normal((len(SETTINGS), 3001), np.float32)
    below_peak = logits - logits.max(axis=1, keepdims=True)
    weights = np.asarray(jax.jit(kept_weights)(below_peak, SamplingRow(*np.float32(SETTINGS).T)))
    for row, kept, how in zip(logits, weights, SETTINGS, strict=True):
        np.testing.assert_allclose(kept / kept.sum(), expected_probabilities(row, how), rtol=1e-4)


def test_a_draw_keeps_exactly_the_tokens_that_transformers_keeps(ops, draw):
    """With the logits in rising order, uniforms of 0 draw the least likely token that is kept."""
    logits = np.sort(2 * np.random.default_rng(0).standard_normal((len(SETTINGS), 3001), "f"))
    if is_interpreted(ops):
        logits, settings = logits[::7], SETTINGS[::7]
        kept = kept_weights(logits - logits[:, -1:], SamplingRow(*np.float32(settings).T))
    else:
        settings, kept = SETTINGS, map(expected_probabilities, logits, SETTINGS)
    assert draw(logits, settings).tolist() == [np.flatnonzero(row)[0] for row in kept]


def test_the_same_uniforms_draw_the_same_tokens_as_the_reference(ops, draw):
    """With more strips than the GPU kernel reads at once, of which the last is short."""
    if isinstance(ops, Reference) and not hasattr(ops, "tuning"):
        pytest.skip("it is the reference")
    flat = np.random.default_rng(0).standard_normal(9001, np.float32)
    peaked, tied, masked = 6 * flat, flat.round(), np.where(flat > 3, flat, -np.inf)
    cases = [
        (flat, SamplingRow(1.0)),
        (flat, SamplingRow(1.0, top_p=0.9)),
        (flat, SamplingRow(0.7, 30, 0.8)),
        (flat, SamplingRow(1.0, min_p=0.3)),
        (peaked, SamplingRow(2.0, top_p=0.9)),
        (tied, SamplingRow(1.0, top_k=12)),
        (tied, SamplingRow(1.0, top_p=0.1)),
        (masked, SamplingRow(1.0, top_k=50)),
        (np.sort(peaked), SamplingRow(3.0, top_k=300)),
    ]
    logits = np.float32([row for row, _ in cases])
    draws = np.float32([with_noise(how, seed, 0) for seed, (_, how) in enumerate(cases)])
    expected = jax.jit(partial(Reference().sample, greedy=False))(logits, draws)
    assert draw(logits, draws).tolist() == expected.tolist()


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_frequencies_follow_the_distribution(ops, draw, varied):
    if is_interpreted(ops):
        pytest.skip("it would take an hour, and the kernel draws the reference's tokens")
    logits, count, how = (
        np.random.default_rng(1).standard_normal(700),
        20_000,
        SamplingRow(0.8, 300, 0.9, 0.02),
    )
    tokens = draw(
        logits, [with_noise(how, *((n, 9) if varied == "seed" else (9, n))) for n in range(count)]
    )
    expected = count * expected_probabilities(logits, how)
    seen = np.bincount(tokens, minlength=700)
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.01


@pytest.mark.parametrize("greedy", [True, False])
def test_greedy_takes_the_first_of_the_best_unless_a_token_is_forced(draw, greedy):
    logits = [1, 7, -np.inf, *[7] * 40]
    assert draw(
        logits, [SamplingRow(), SamplingRow(top_p=0.1), SamplingRow(forced=2)], greedy
    ).tolist() == [1, 1, 2]


def test_both_halves_of_a_seed_count_and_neighbours_do_not(draw):
    logits, draws = (
        np.zeros(50_000),
        [with_noise(SamplingRow(1.0), s, 3) for s in (5, 5 + 2**32, 5 + 2**63)],
    )
    together = draw(logits, draws)
    assert len(set(together)) == 3
    assert draw(logits, [SamplingRow(0.5, 10, 0.3), draws[1]])[1] == together[1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_fails_alone(draw, temperature):
    logits = [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [0, 90, 1]]
    assert draw(logits, [SamplingRow(temperature, top_p=0.9)] * 4).tolist() == [NOT_FINITE] * 3 + [
        1
    ]


def test_nothing_is_sorted():
    arguments = np.zeros((2, 1000), np.float32), np.float32([SamplingRow()] * 2)
    program = jax.jit(partial(Reference().sample, greedy=False)).lower(*arguments).as_text()
    assert "stablehlo.sort" not in program
    assert "chlo.top_k" not in program
