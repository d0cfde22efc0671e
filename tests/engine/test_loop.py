"""The engine on a tiny model, through the Python API."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.engine.request import Request, Started
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import EngineError
from jaxinfer.runtime.runner import Runner
from tests.support.oracle import random_ids

PROMPTS = [random_ids(n, seed=n) for n in (1, 63, 64, 65, 300, 5, 130, 17, 40, 200)]
GREEDY = {"max_tokens": 70, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "seed": 2**40 + 1}
BLOCK_BYTES = 2 * 2 * 2 * 64 * 16 * 4  # layers, K and V, heads, tokens, head size, float32


def wait_until_idle(llm):
    scheduler, deadline = llm._processor.engine.schedulers[0], time.monotonic() + 30
    while scheduler.pool.available < scheduler.pool.size or scheduler.waiting:
        assert time.monotonic() < deadline, "pages were not returned"
        time.sleep(0.01)


@pytest.mark.parametrize("options", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_batching_chunking_and_preemption_change_no_token(tiny, llm, options):
    alone = [llm.generate(prompt, **options).token_ids for prompt in PROMPTS]
    tight = {"precision": "exact", "prefill_chunk": 128, "context_capacity": 8 * BLOCK_BYTES}
    with jaxinfer.load(tiny, engine=tight) as crowded:
        assert [out.token_ids for out in crowded.generate_batch(PROMPTS, **options)] == alone
        engine = crowded._processor.engine
        assert engine.usage.preemptions > 0
        assert engine.counters.rows > 2 * engine.counters.steps
        wait_until_idle(crowded)


@pytest.mark.parametrize("options", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_steps_that_are_planned_in_a_row_change_no_token(llm, options, monkeypatch):
    def replies():
        whole = llm.generate(PROMPTS[1], **options).token_ids
        end = max(set(whole[:60]), key=whole.index)
        stopped = llm.generate_batch(PROMPTS[:3], **options, stop_token_ids=[end])
        resumed = llm.generate(PROMPTS[1] + stopped[1].token_ids, **options)
        return whole, [reply.token_ids for reply in stopped], resumed.token_ids

    counts, decode = [], Runner.decode
    monkeypatch.setattr(Runner, "decode", lambda *a: counts.append(len(a[1])) or decode(*a))
    in_rows = replies()
    assert max(counts) > 3
    monkeypatch.setattr(Scheduler, "further_steps", 0)
    assert replies() == in_rows


def test_decoding_agrees_with_prefill(llm):
    generated = llm.generate(PROMPTS[1], **GREEDY).token_ids
    assert llm.logits(PROMPTS[1] + generated).argmax(axis=1)[62:-1].tolist() == generated


def test_threads_may_generate_and_score_at_once(llm):
    def work(prompt):
        return llm.generate(prompt, **SAMPLED).token_ids, llm.logits(prompt).argmax(1).tolist()

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        assert list(threads.map(work, PROMPTS)) == [work(prompt) for prompt in PROMPTS]


def test_a_cancelled_request_stops_and_returns_its_pages(llm):
    engine, events = llm._processor.engine, []

    def listener(event):
        events.append(event)
        while not cancels:
            time.sleep(0.001)
        cancels[0]()

    cancels = []
    cancels.append(engine.submit(Request([1, 2], max_tokens=400), listener))
    llm.generate([3], max_tokens=20, ignore_eos=True)
    wait_until_idle(llm)
    assert list(map(type, events)) == [Started]


def test_a_request_whose_logits_are_nan_fails_alone(tiny_copy, llm):
    weights = load_file(tiny_copy / "model.safetensors")
    weights["model.embed_tokens.weight"][260] = np.nan
    save_file(weights, tiny_copy / "model.safetensors")
    expected = llm.generate(PROMPTS[2], **GREEDY).token_ids
    assert 260 not in expected
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as poisoned:
        with ThreadPoolExecutor(1) as thread:
            neighbour = thread.submit(poisoned.generate, PROMPTS[2], **GREEDY)
            with pytest.raises(EngineError, match="not finite"):
                poisoned.generate([260] * 100)
        assert neighbour.result().token_ids == expected
        assert poisoned.generate(PROMPTS[2], **GREEDY).token_ids == expected  # on its old pages


def test_a_listener_that_raises_loses_only_its_own_request(llm):
    llm._processor.engine.submit(Request([1], max_tokens=400), lambda event: 1 / 0)
    assert len(llm.generate([3], **GREEDY).token_ids) == 70
    wait_until_idle(llm)


def test_a_failed_step_fails_its_requests_and_later_ones_at_once(tiny, monkeypatch):
    monkeypatch.setattr(Runner, "_launch", lambda *_: 1 / 0)
    with jaxinfer.load(tiny) as broken:
        for _ in range(2):
            with pytest.raises(EngineError, match="has stopped: division by zero"):
                broken.generate([1])
