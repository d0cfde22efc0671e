"""Whatever is drafted, a reply is the one that it would have been."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import jaxinfer
from jaxinfer.spec_decode.proposers import NgramProposer
from tests.support.oracle import load_oracle, oracle_logits, random_ids
from tests.support.scripted import TOOLS
from tests.support.tiny import HYBRIDS, save_tiny

pytestmark = pytest.mark.usefixtures("hasty")

ENGINE = {"precision": "exact", "prefill_chunk": 128, "max_concurrency": 4}
NGRAM = {"backend": "ngram", "draft_tokens": 4}
SAMPLED = {"temperature": 0.9, "seed": 5}
OPTIONS = [
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0, "max_tokens": 3},
    SAMPLED | {"top_k": 9, "top_p": 0.8, "min_p": 0.1},
    SAMPLED | {"presence_penalty": 1.5, "frequency_penalty": 0.7, "logit_bias": {5: 4}},
    {"temperature": 0, "repetition_penalty": 1.8, "no_repeat_ngram_size": 2, "prompt_logprobs": 1},
    SAMPLED | {"regex": "[a-f]{9}-[0-9]{4}", "ignore_eos": False},
    SAMPLED | {"json_schema": {"type": "array", "items": {"enum": [1, 20]}}, "ignore_eos": False},
    SAMPLED | {"stop_token_ids": list(range(0, 256, 5)), "min_tokens": 7},
    {"temperature": 0, "num_beams": 2, "max_tokens": 6},
]


def facts(out):
    said = out.token_ids, out.text, out.reasoning, out.finish_reason, out.stop_string
    return *said, out.usage, [(call.name, call.arguments) for call in out.tool_calls]


def assert_same(coach, plain, drafting, requests):
    """All are asked at once."""
    prompts = [plain._processor.tokenize(prompt, options) for prompt, options in requests]
    expected = [plain.generate(prompt, **options) for prompt, options in requests]
    coach.texts = [ids + out.token_ids for ids, out in zip(prompts, expected, strict=True)]
    with ThreadPoolExecutor(len(requests)) as threads:
        actual = list(threads.map(lambda pair: drafting.generate(pair[0], **pair[1]), requests))
    assert list(map(facts, actual)) == list(map(facts, expected))
    for outs in zip(actual, expected, strict=True):
        ours, theirs = ([entry.logprob for entry in out.logprobs or []] for out in outs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    return actual


@pytest.mark.parametrize(
    ("name", "kv_dtype"), [("qwen3_5", "float32"), ("gemma3", "float32"), ("qwen3_5", "int8")]
)
def test_every_option_in_one_batch_and_then_the_next_turn(coach, tmp_path, name, kv_dtype):
    model, engine = (
        save_tiny(tmp_path, HYBRIDS[name][0], **HYBRIDS[name][1]),
        {"kv_dtype": kv_dtype},
    )
    length = {"max_tokens": 40, "ignore_eos": True}
    requests = [(random_ids(40 + 9 * n, seed=n), length | o) for n, o in enumerate(OPTIONS)]
    if kv_dtype == "int8":  # a sum in another order may round a key the other way
        requests = [(prompt, options | {"logprobs": None}) for prompt, options in requests]
    with (
        jaxinfer.load(model, engine=ENGINE | engine) as plain,
        jaxinfer.load(model, engine=ENGINE | engine, speculative=NGRAM) as drafting,
    ):
        outs = assert_same(coach, plain, drafting, requests)
        assert sum(out.timings.accepted_tokens for out in outs) > 100
        turns = [([*text, 3, 4], length | OPTIONS[0]) for text in coach.texts[:4]]
        outs = assert_same(coach, plain, drafting, turns)
        assert [out.usage.cached_tokens for out in outs] == [len(text) - 3 for text, _ in turns]


def test_stops_budgets_and_calls_within_an_accepted_run(coach, scripted):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    requests = [
        *[("plain", {"max_tokens": n}) for n in range(1, 16)],
        *[("plain", {"stop": [stop]}) for stop in ("Hel", "world", "🦙", "Q:")],
        *[("plain", {"thinking_budget": n}) for n in (1, 2, 3)],
        ("plain", {"reasoning_stop": ["it."]}),
        ("plain", {"thinking_budget": 2, "choice": ["yes", "no"]}),
        ("calls", {"tools": tools, "tool_choice": "required"}),
    ]
    apart = {"context_cache": {"prefix_reuse": False}}
    with (
        jaxinfer.load(scripted, **apart) as plain,
        jaxinfer.load(scripted, speculative=NGRAM, **apart) as drafting,
    ):
        outs = [assert_same(coach, plain, drafting, [request])[0] for request in requests * 2]
    assert sum(out.timings.accepted_tokens for out in outs) > 3 * len(outs)


def test_samples_follow_the_distribution_of_the_model(coach, tiny):
    """Of the second and third tokens, for which the drafts are a likely pair."""
    oracle, prompt, expected = load_oracle(tiny), random_ids(9), {(): 1.0}
    for _ in range(3):
        grown = {}
        for reply, chance in expected.items():
            logits = oracle_logits(oracle, [*prompt, *reply])[-1]
            best = np.argsort(-logits)[:3]
            shares = zip(best.tolist(), softmax(logits[best].astype(float) / 1.3), strict=True)
            grown |= {(*reply, token): chance * share for token, share in shares}
        expected = grown
    coach.texts = [[*prompt, *reply] for reply in sorted(expected, key=expected.get, reverse=True)]
    coach._right = iter(lambda: 15, None)
    asked = {"temperature": 1.3, "top_k": 3, "max_tokens": 4, "ignore_eos": True}
    with jaxinfer.load(tiny, engine=ENGINE, speculative=NGRAM) as llm:
        outs = [llm.generate(prompt, seed=seed, **asked) for seed in range(1500)]

    counts = Counter(tuple(out.token_ids[:3]) for out in outs)
    assert counts.keys() <= expected.keys()
    observed = [counts[reply] for reply in expected]
    assert chisquare(observed, len(outs) * np.array(list(expected.values()))).pvalue > 0.01
    assert {out.timings.accepted_tokens for out in outs} == {0, 1, 2}


def test_drafts_that_keep_failing_are_soon_given_up(tiny, monkeypatch):
    monkeypatch.setattr(NgramProposer, "drafts", lambda _, __, count, ___: [260] * count)
    monkeypatch.setattr(NgramProposer, "is_promising", lambda *_: True)
    with jaxinfer.load(tiny, engine=ENGINE, speculative=NGRAM) as llm:
        out = llm.generate([1], max_tokens=400, ignore_eos=True, logit_bias={260: -100})
    assert out.timings.accepted_tokens == 0
    assert 15 < out.timings.drafted_tokens < 50
