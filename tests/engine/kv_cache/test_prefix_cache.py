"""Reuse, the host tier and pausing change no logit, on dense, hybrid and windowed models."""

import json

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import jaxinfer
from jaxinfer.engine.kv_cache.snapshots import snapshots
from tests.support.oracle import load_oracle, oracle_logits, random_ids
from tests.support.tiny import EOS, FLAGSHIPS, HYBRIDS, save_tiny

MODELS = (
    {"llama": ("llama", {})} | {name: HYBRIDS[name] for name in ("qwen3_5", "gemma3")} | FLAGSHIPS
)
RECURRENT = ("qwen3_5", "qwen4_exp", "glm5_next")
ENGINE = {"precision": "exact", "prefill_chunk": 128, "max_concurrency": 4}
ASKED = {"max_tokens": 12, "ignore_eos": True, "temperature": 0, "logprobs": 20}
P, A, B = random_ids(150), random_ids(30, seed=1), random_ids(90, seed=2)


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, config = MODELS[request.param]
    return save_tiny(tmp_path_factory.mktemp("models") / request.param, family, **config)


def assert_cold(model, prompt, out):
    """The 20 best logprobs of each step are those of one uncached pass of transformers."""
    logits = oracle_logits(load_oracle(model), prompt + out.token_ids)[len(prompt) - 1 : -1]
    assert out.token_ids == logits.argmax(axis=1).tolist()
    expected = -np.sort(-log_softmax(logits, axis=1))[:, :20]
    actual = [[best.logprob for best in step.top] for step in out.logprobs]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
    return out.usage.cached_tokens


def cramped(model, **cache):
    """With room for little more than one request of 320 tokens."""
    engine = ENGINE | {"max_context": 320}
    with jaxinfer.load(model, engine=engine) as llm:
        layout = llm._processor.plan.kv.layout
    engine["context_capacity"] = (layout.blocks_for(320) + 1) * layout.block_bytes
    return jaxinfer.load(model, engine=engine, context_cache=cache)


def test_a_hit_gives_the_logits_of_a_cold_run(model):
    with jaxinfer.load(model, engine=ENGINE, context_cache={"checkpoint_interval": 80}) as llm:

        def cached(prompt, **options):
            return assert_cold(model, prompt, llm.generate(prompt, **ASKED, **options))

        reply = llm.generate(P + A, **ASKED).token_ids
        assert cached(P + B) == (80 if model.name in RECURRENT else 150)
        assert cached(P + A) == 179
        assert cached(P + A[::-1]) == 150
        assert cached(P + A + reply + B) == 191
        assert [cached(P + A, cache_salt=salt) for salt in ("a", "b", "a")] == [0, 0, 179]


def test_the_next_turn_of_a_conversation_is_cached_despite_a_side_request(model):
    with jaxinfer.load(model, engine=ENGINE) as llm:
        messages = [{"role": "user", "content": "Tell me more. " * 20}]
        first = llm.generate(messages, max_tokens=60, ignore_eos=True)
        llm.generate("A title, please", max_tokens=5)
        messages += [{"role": "assistant", "content": "Edited"}, {"role": "user", "content": "?"}]
        ids = llm._processor.tokenize(messages, {})
        cached = assert_cold(model, ids, llm.generate(messages, **ASKED))
        assert cached >= first.usage.prompt_tokens - len("assistant: ") - 1


def test_without_reuse_nothing_is_kept(model):
    with jaxinfer.load(model, engine=ENGINE, context_cache={"prefix_reuse": False}) as llm:
        assert [llm.generate(P, **ASKED).usage.cached_tokens for _ in range(2)] == [0, 0]
        assert not llm._processor.engine.schedulers[0].prefix_cache.tiers.device


def presets(folder, token_ns):
    way = {"batch_ns": 0, "operation_ns": 1000, "ns_per_byte_q32": 0}
    prefill = {"chunk_ns": 0, "token_ns_q32": token_ns * 2**32, "attention_pair_ns_q32": 0}
    machine = {"transfer": dict.fromkeys(["d2h", "h2d", "d2d"], way), "hardware_class": "CPU"}
    content = {"schema_version": 3, "artifact_type": "ninfer_context_cost_presets"}
    content["machines"] = [machine | {"prefill": [{"coefficients": prefill}]}]
    (folder / "costs.json").write_text(json.dumps(content), "utf-8-sig")
    return folder / "costs.json"


@pytest.mark.exhaustive(when=lambda model: model == "glm5_next")
@pytest.mark.parametrize(("token_ns", "cached"), [(None, 179), (10**6, 179), (1, 0)])
def test_an_evicted_context_comes_back_from_the_host_if_that_pays(
    model, tmp_path, token_ns, cached
):
    costs = presets(tmp_path, token_ns) if token_ns else ""
    with cramped(model, host_capacity="64MiB", cost_presets=costs) as llm:
        for prompt in (P + A, random_ids(300, seed=3), random_ids(300, seed=4)):
            llm.generate(prompt, **ASKED)
        assert assert_cold(model, P + A, llm.generate(P + A, **ASKED)) == cached
        assert bool(llm._processor.engine.schedulers[0].prefix_cache.tiers.restored) == bool(cached)


@pytest.mark.exhaustive(when=lambda model: model == "glm5_next")
@pytest.mark.parametrize("host", ["0B", "64MiB"])
def test_paused_requests_resume_with_the_same_result(model, host):
    # With seed 20, two blocks of Flash Next tie to within the rounding of float32.
    prompts = [random_ids(n, seed=max(n, 21)) for n in (20, 30, 40)]
    with jaxinfer.load(model, engine=ENGINE | {"max_context": 320}) as llm:
        layout = llm._processor.plan.kv.layout
    # Two can start, and they cannot both finish.
    blocks = max(layout.blocks_for(320), 2 * layout.blocks_for(64))
    engine = ENGINE | {"max_context": 320, "context_capacity": blocks * layout.block_bytes}
    cache = {"host_capacity": host, "prefix_reuse": False}
    with jaxinfer.load(model, engine=engine, context_cache=cache) as llm:
        outs = llm.generate_batch(prompts, **ASKED | {"max_tokens": 270})
        scheduler = llm._processor.engine.schedulers[0]
    assert scheduler.preemptions
    assert bool(scheduler.prefix_cache.tiers.restored) == (host != "0B")
    assert [assert_cold(model, *pair) for pair in zip(prompts, outs, strict=True)] == [0] * 3


def test_beams_fork_a_recurrent_state(model):
    asked = {"max_new_tokens": 8, "num_beams": 3, "eos_token_id": None, "do_sample": False}
    expected = load_oracle(model).generate(torch.tensor([P]), **asked)[0, len(P) :].tolist()
    with jaxinfer.load(model, engine=ENGINE) as llm:
        for _ in range(2):
            assert llm.generate(P, max_tokens=8, num_beams=3, ignore_eos=True).token_ids == expected


def test_where_a_prompt_is_kept():
    turns = [token for length in (70, 5, 100, 200, 50) for token in [1] * (length - 1) + [EOS]]
    assert snapshots([*turns, 2, 3], {EOS}, 8192) == [70, 375, 425]
    assert snapshots([1] * 300, {EOS}, 128) == [128, 256, 299]
    assert snapshots([1] * 30, {EOS}, 8192) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid"), ('{"schema_version": 9}', "schema_version"), ("{}", "missing required")],
)
def test_bad_cost_presets_stop_the_start(tiny, tmp_path, text, message):
    (tmp_path / "costs.json").write_text(text)
    with pytest.raises(jaxinfer.Error, match=f"cost_presets.*{message}"):
        jaxinfer.load(tiny, context_cache={"cost_presets": tmp_path / "costs.json"})
