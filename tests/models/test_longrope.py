"""Each token is drawn with the table that transformers takes for the sequence so far."""

import numpy as np
import pytest

import jaxinfer
from tests.models.test_families import CASES
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.tiny import edit_json, save_tiny

ORIGINAL = 100  # more than a page, so that there is a prefix to reuse
EXACT = {"precision": "exact", "max_concurrency": 4, "prefill_chunk": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("longrope"), "phi3", **CASES["phi3 longrope"][1])
    edit_json(folder / "config.json", original_max_position_embeddings=ORIGINAL)
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    return load_oracle(folder)


@pytest.fixture(scope="module")
def phi(folder):
    with jaxinfer.load(folder, engine=EXACT) as llm:
        yield llm


def greedy(oracle, prompt, count, **options):
    return oracle_greedy(oracle, prompt, count, use_cache=False, eos_token_id=None, **options)


@pytest.mark.parametrize("length", [20, ORIGINAL, ORIGINAL + 1, 200])
def test_a_prompts_length_chooses_the_table_for_all_of_its_chunks(phi, oracle, length):
    ids = random_ids(length)
    np.testing.assert_allclose(phi.logits(ids), oracle_logits(oracle, ids), rtol=0, atol=1e-3)


def test_replies_grow_past_the_original_context_beside_others(phi, oracle):
    prompts = [random_ids(length, seed=length) for length in (20, 92, 99, 100, 101)]
    outs = phi.generate_batch(prompts, max_tokens=16, ignore_eos=True)
    assert [out.token_ids for out in outs] == [greedy(oracle, prompt, 16) for prompt in prompts]


def test_a_prefix_is_reused_only_with_its_own_table(phi, oracle):
    ids, reused = random_ids(150, seed=7), []
    for length in (80, 150, 90, 120):
        out = phi.generate(ids[:length], max_tokens=4, ignore_eos=True)
        assert out.token_ids == greedy(oracle, ids[:length], 4)
        reused.append(out.usage.cached_tokens)
    assert reused == [0, 0, 80, 119]


def test_beams_grow_past_it(phi, oracle):
    out = phi.generate(prompt := random_ids(95), max_tokens=12, num_beams=3, ignore_eos=True)
    assert out.token_ids == greedy(oracle, prompt, 12, num_beams=3)


@pytest.mark.parametrize("batching", ["continuous", "static"])
def test_drafts_stop_at_it(folder, oracle, batching):
    """The bias makes replies repeat themselves, so that drafts are accepted."""
    prompts, engine = [random_ids(n) for n in (88, 89, 90)], EXACT | {"batching": batching}
    with jaxinfer.load(folder, engine=engine, speculative={"backend": "ngram"}) as llm:
        outs = llm.generate_batch(prompts, max_tokens=20, logit_bias={5: 50}, logprobs=0)
    for prompt, out in zip(prompts, outs, strict=True):
        assert out.timings.accepted_tokens
        for count, entry in enumerate(out.logprobs):
            logits = oracle_logits(oracle, prompt + [5] * count)[-1]
            assert entry.logprob == pytest.approx(logits[5] - np.logaddexp.reduce(logits), abs=1e-3)
