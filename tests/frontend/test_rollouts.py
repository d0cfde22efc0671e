"""What a training loop or an asyncio program asks of generation."""

import asyncio

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxinfer
from tests.engine.test_loop import wait_until_idle
from tests.support.oracle import load_oracle, oracle_greedy, random_ids

IDS = random_ids(20)
SAMPLED = {"temperature": 1, "max_tokens": 8, "ignore_eos": True}


@pytest.mark.parametrize("array", [jnp.array, np.array, torch.tensor])
def test_ids_may_be_any_array(llm, array):
    expected = llm.generate(IDS, seed=0, **SAMPLED).token_ids
    replies = llm.generate_batch(array([IDS, IDS]), seed=0, **SAMPLED)
    assert [reply.token_ids for reply in replies] == [expected] * 2
    np.testing.assert_array_equal(llm.logits(array(IDS)), llm.logits(IDS))
    assert llm.score([(array(IDS), array(expected))]) == llm.score([(IDS, expected)])
    with pytest.raises(jaxinfer.Error, match=r"1\.5 is not a token id"):
        llm.generate(array([1.5]))


def test_a_prompts_own_options_win(llm, tiny):
    each = [{"temperature": 0}, None, {"seed": 5, "n": 2, "max_tokens": 3}]
    greedy, plain, short = llm.generate_batch([IDS] * 3, options=each, seed=1, **SAMPLED)
    assert greedy.token_ids == oracle_greedy(load_oracle(tiny), IDS, 8)
    assert plain.token_ids == llm.generate(IDS, seed=1, **SAMPLED).token_ids
    alone = llm.generate(IDS, **SAMPLED | each[2])
    assert [its.token_ids for its in (short, *short.others)] == [
        its.token_ids for its in (alone, *alone.others)
    ]
    for wrong in ([{}], {"a": 1, "b": 2}, 3):
        with pytest.raises(jaxinfer.Error, match="a dict for each of 2 prompts"):
            llm.generate_batch([IDS] * 2, options=wrong)


def test_tasks_share_batches_and_give_what_blocking_calls_do(llm):
    options = SAMPLED | {"max_tokens": 200, "n": 2}

    async def streamed(seed):
        deltas = llm.astream(IDS, seed=seed, **options)
        return "".join([delta.text async for delta in deltas if delta.index == 1])

    async def run():
        return await asyncio.gather(llm.agenerate(IDS, seed=0, **options), streamed(1))

    before = llm._processor.engine.counters
    whole, text = asyncio.run(run())
    after = llm._processor.engine.counters
    assert after.rows - before.rows > 2 * (after.steps - before.steps)
    assert whole.others[0].token_ids == llm.generate(IDS, seed=0, **options).others[0].token_ids
    assert text == llm.generate(IDS, seed=1, **options).others[0].text
    with pytest.raises(jaxinfer.Error, match="temperature"):
        asyncio.run(llm.agenerate(IDS, temperature=-1))


@pytest.mark.parametrize("streams", [False, True])
def test_a_cancelled_task_cancels_its_request(llm, streams):
    options, engine = SAMPLED | {"max_tokens": 490, "n": 64}, llm._processor.engine

    async def read():
        return [delta async for delta in llm.astream(IDS, **options)]

    async def run():
        task = asyncio.create_task(read() if streams else llm.agenerate(IDS, **options))
        while engine.counters.generated_tokens == before:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(wait_until_idle, llm)

    before = engine.counters.generated_tokens
    asyncio.run(run())
    assert engine.counters.generated_tokens - before < 490 * 64 / 2
