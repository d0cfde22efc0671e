import jax
import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxinfer.decoding.params import NOT_FINITE, SamplingParams
from jaxinfer.decoding.sampling import Draws, kept_weights, sample

SETTINGS = [
    SamplingParams(temperature, top_k, top_p)
    for temperature in (0.3, 1.0, 1.7)
    for top_k in (0, 1, 40, 5000)
    for top_p in (0.0, 0.5, 0.95, 1.0)
]


def expected_probabilities(logits, params):
    scores = torch.tensor(logits[None], dtype=torch.float64)
    scores = TemperatureLogitsWarper(params.temperature)(None, scores)
    if params.top_k:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    if params.top_p < 1:
        scores = TopPLogitsWarper(params.top_p)(None, scores)
    return softmax(scores[0].numpy())


def draw(logits, draws):
    logits = np.broadcast_to(np.float32(logits), (len(draws), np.shape(logits)[-1]))
    return np.asarray(jax.jit(sample)(logits, Draws.pack(draws, len(draws))))


def test_filters_match_transformers_with_every_setting_in_one_batch():
    logits = 2 * np.random.default_rng(0).standard_normal((len(SETTINGS), 3001), np.float32)
    draws = Draws.pack([(params, 0) for params in SETTINGS], len(SETTINGS))
    weights = np.asarray(jax.jit(kept_weights)(logits - logits.max(axis=1, keepdims=True), draws))
    for row, kept, params in zip(logits, weights, SETTINGS, strict=True):
        np.testing.assert_allclose(
            kept / kept.sum(), expected_probabilities(row, params), rtol=1e-4
        )


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_frequencies_follow_the_distribution(varied):
    logits, count = np.random.default_rng(1).standard_normal(700), 20_000
    pairs = [(n, 9) if varied == "seed" else (9, n) for n in range(count)]
    tokens = draw(logits, [(SamplingParams(0.8, 300, 0.9, seed), at) for seed, at in pairs])
    expected = count * expected_probabilities(logits, SamplingParams(0.8, 300, 0.9))
    seen = np.bincount(tokens, minlength=700)
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_greedy_takes_the_first_of_the_best():
    assert draw(
        [1, 7, -np.inf, 7], [(SamplingParams(), 0), (SamplingParams(top_p=0.1), 0)]
    ).tolist() == [1, 1]


def test_both_halves_of_a_seed_count_and_neighbours_do_not():
    logits, seeds = np.zeros(50_000), [5, 5 + 2**32, 5 + 2**63]
    together = draw(logits, [(SamplingParams(1.0, seed=seed), 3) for seed in seeds])
    assert len(set(together)) == 3
    neighbour = (SamplingParams(0.5, 10, 0.3), 0)
    assert draw(logits, [neighbour, (SamplingParams(1.0, seed=seeds[1]), 3)])[1] == together[1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_fails_alone(temperature):
    logits = [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [0, 90, 1]]
    tokens = draw(logits, [(SamplingParams(temperature, top_p=0.9), 0)] * 4)
    assert tokens.tolist() == [NOT_FINITE] * 3 + [1]


def test_nothing_is_sorted():
    program = jax.jit(sample).lower(np.zeros((2, 1000), np.float32), Draws.pack([], 2)).as_text()
    assert "stablehlo.sort" not in program
    assert "chlo.top_k" not in program
