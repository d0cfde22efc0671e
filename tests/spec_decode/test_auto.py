"""What drafts with no setting."""

import pytest

import jaxinfer
from tests.support.oracle import random_ids

pytestmark = pytest.mark.usefixtures("hasty")

KEYS = ["is_urgent", "has_attachment", "mentions_price", "needs_reply", "is_spam", "is_polite"]
FLAGS = {
    "type": "object",
    "properties": {key: {"type": "boolean"} for key in KEYS},
    "required": KEYS,
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def plain(tiny):
    with jaxinfer.load(tiny, engine={"precision": "exact"}, speculative={"backend": "none"}) as llm:
        yield llm


def steps_and_tokens(llm, prompts, **options):
    before = llm._processor.engine.counters.steps
    outs = llm.generate_batch(prompts, max_tokens=200, **options)
    return llm._processor.engine.counters.steps - before, [out.token_ids for out in outs]


@pytest.mark.parametrize("requests", [1, 3])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 1, "presence_penalty": 1}])
def test_forced_tokens_share_a_step_and_the_reply_is_the_same(llm, plain, requests, sampling):
    prompts = [random_ids(5, seed=seed) for seed in range(requests)]
    slow, expected = steps_and_tokens(plain, prompts, json_schema=FLAGS, **sampling)
    quick, actual = steps_and_tokens(llm, prompts, json_schema=FLAGS, **sampling)
    assert actual == expected
    assert slow > 120
    assert quick < 30


def test_a_reply_that_repeats_is_drafted(llm, plain):
    options = {"logit_bias": {7: 100}}
    slow, expected = steps_and_tokens(plain, [[1, 2]], **options)
    quick, actual = steps_and_tokens(llm, [[1, 2]], **options)
    assert actual == expected
    assert quick < 30 < 200 <= slow


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": {"prefill_chunk": 128, "max_concurrency": 99}},
        {"speculative": {"draft_tokens": 0}},
    ],
)
def test_it_gives_way_to_other_settings(tiny, settings):
    with jaxinfer.load(tiny, **settings) as llm:
        assert not llm._processor.plan.buckets.verifying()
