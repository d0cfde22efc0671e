"""What the requests of one call have in common is computed once, and changes no result."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import jaxinfer
from jaxinfer.engine.request import Request
from jaxinfer.frontend import blocking
from jaxinfer.frontend.sharing import with_shared_prefixes
from tests.support.oracle import load_oracle, oracle_logits, random_ids
from tests.support.tiny import HYBRIDS, save_tiny

pytestmark = pytest.mark.usefixtures("hasty")


@pytest.fixture(scope="module", params=["llama", "qwen3_5", "gemma3"])
def pair(request, tmp_path_factory):
    if request.param == "llama":
        yield request.getfixturevalue("llm"), load_oracle(request.getfixturevalue("tiny"))
        return
    family, config = HYBRIDS[request.param]
    folder = save_tiny(tmp_path_factory.mktemp("sharing"), family, **config)
    with jaxinfer.load(folder, engine={"precision": "exact"}) as llm:
        yield llm, load_oracle(folder)


@contextmanager
def prefilling(llm, tokens):
    before = llm._processor.engine.counters.prefill_tokens
    yield
    assert llm._processor.engine.counters.prefill_tokens - before == tokens


def logprobs(oracle, ids):
    return log_softmax(oracle_logits(oracle, ids), axis=1)[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize(("length", "scored"), [(30, None), (150, None), (21, 0), (170, 2)])
def test_n_replies_take_one_prefill(pair, length, scored):
    (llm, oracle), prompt = pair, random_ids(length, seed=length)
    options = {"max_tokens": 4, "temperature": 1, "logprobs": 0, "ignore_eos": True}
    with prefilling(llm, length + 7):  # each other reply runs the last token again
        out = llm.generate(prompt, n=8, prompt_logprobs=scored, cache_salt=f"n{length}", **options)
    for reply in (out, *out.others):
        expected = logprobs(oracle, prompt + reply.token_ids)[-4 if scored is None else 0 :]
        actual = [entry.logprob for entry in (reply.prompt_logprobs or []) + reply.logprobs]
        assert actual == pytest.approx(expected, abs=1e-3)


def test_choices_share_their_question_and_questions_their_examples(pair):
    (llm, oracle), examples = pair, [200, *random_ids(89, seed=1)]
    questions = [[*examples, n, *random_ids(29 + n, seed=n)] for n in (1, 2)]
    pairs = [(question, [n, 5, 6]) for n in range(4) for question in questions]
    with prefilling(llm, 90 + 30 + 31 + 8 * 4):
        scores = llm.score(pairs)
    for (context, choice), score in zip(pairs, scores, strict=True):
        assert score.token_logprobs == pytest.approx(
            logprobs(oracle, context + choice)[-3:], abs=1e-3
        )

    prompts = [context + choice for context, choice in pairs]
    with prefilling(llm, 89 + 31 + 32 + 8 * 4):
        outs = llm.generate_batch(prompts, max_tokens=1, prompt_logprobs=0)
    for prompt, out in zip(prompts, outs, strict=True):
        assert [entry.token_id for entry in out.prompt_logprobs] == prompt[1:]
        actual = [entry.logprob for entry in out.prompt_logprobs]
        assert actual == pytest.approx(logprobs(oracle, prompt), abs=1e-3)


def test_the_others_go_on_if_the_one_that_leads_is_cancelled(llm):
    processor, prompt = llm._processor, random_ids(200, seed=3)
    leader, follower = processor.prepare_batch(
        [prompt] * 2, {"prompt_logprobs": 0, "max_tokens": 1}
    )
    leader.start(processor.engine, lambda _: 1 / 0)
    with ThreadPoolExecutor(1) as threads:
        (out,) = threads.submit(blocking.complete, processor, [follower]).result(60)
    assert [entry.token_id for entry in out.prompt_logprobs] == prompt[1:]


def test_prompts_that_each_add_a_token_still_share_steps():
    requests = with_shared_prefixes([Request([7] * n, 1) for n in range(1, 400)], None)
    assert 20 < len(requests[-1].shared) <= 50


PROMPTS = st.lists(st.sampled_from([[1] * 9, [2] * 9, [3]]), min_size=1, max_size=5)


@given(st.lists(st.tuples(PROMPTS, st.sampled_from([None, 0, 8]), st.sampled_from("ab"))))
def test_a_prefix_is_shared_only_where_it_gives_the_same_results(drawn):
    prompts = [[0] * 9 + [token for run in runs for token in run] for runs, _, _ in drawn]
    given = [
        Request(prompt, 0, scores_from=first, cache_salt=salt)
        for prompt, (_, first, salt) in zip(prompts, drawn, strict=True)
    ]
    requests = with_shared_prefixes(given, short_context=30)
    for prefix in {prefix for request in requests for prefix in request.shared}:
        own, is_scored = [r for r in requests if prefix in r.shared], prefix.scores is None
        assert len(own) > 1
        assert len({tuple(r.prompt[: prefix.length + is_scored]) for r in own}) == 1
        assert len({(r.cache_salt, len(r.prompt) > 30) for r in own}) == 1
        assert all(prefix.length < len(r.prompt) for r in own)
        assert {r.first_logits < prefix.length for r in own} == {is_scored}
        assert not is_scored or len({r.scores_from for r in own}) == 1
