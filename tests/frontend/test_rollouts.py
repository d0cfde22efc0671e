"""What a training loop or an asyncio program asks of generation."""

import asyncio
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList
from transformers import MinPLogitsWarper as MinP
from transformers import RepetitionPenaltyLogitsProcessor as Repetition
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP

import jaxinfer
from tests.engine.test_loop import wait_until_idle
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, save_tiny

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


FILTERS = [
    ({"temperature": 0.7}, [Temperature(0.7)]),
    ({"temperature": 1.5, "top_k": 9, "top_p": 0.8}, [Temperature(1.5), TopK(9), TopP(0.8)]),
    ({"temperature": 1, "min_p": 0.2, "repetition_penalty": 2}, [Repetition(2.0), MinP(0.2)]),
    ({"temperature": 0}, [TopK(1)]),
    ({"temperature": 0.7, "top_k": 3, "logprobs_mode": "tempered_logprobs"}, [Temperature(0.7)]),
    ({"temperature": 0, "logprobs_mode": "tempered_logprobs"}, []),
]


@pytest.mark.parametrize(("options", "processors"), FILTERS)
def test_processed_logprobs_are_those_that_transformers_samples_by(llm, tiny, options, processors):
    asked = {"logprobs": 20, "logprobs_mode": "processed_logprobs", "seed": 3}
    reply = llm.generate(IDS, **SAMPLED | asked | options)
    logits = oracle_logits(load_oracle(tiny), ids := IDS + reply.token_ids)
    for at, found in enumerate(reply.logprobs, len(IDS)):
        given = torch.tensor([ids[:at]]), torch.tensor(logits[at - 1 : at])
        expected = LogitsProcessorList(processors)(*given)[0].log_softmax(0)
        assert len(found.top) == min(20, expected.isfinite().sum())
        for its in [found, *found.top]:
            assert its.logprob == pytest.approx(expected[its.token_id].item(), abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4", "qwen3_5", "gemma3"])
@pytest.mark.exhaustive(when=lambda family: family not in ("llama", "gpt2"))
def test_hidden_states_are_transformers(tmp_path, family):
    kind, config = (HYBRIDS | FLAGSHIPS).get(family, (family, {}))
    folder, ids = save_tiny(tmp_path / "model", kind, **config), random_ids(150)
    with torch.no_grad():
        states = load_oracle(folder)(torch.tensor([ids]), output_hidden_states=True).hidden_states
    expected = torch.cat(states).numpy()
    with jaxinfer.load(folder, engine={"precision": "exact"}) as llm:
        llm.generate(ids, max_tokens=1)  # whose cached prefix has no states
        np.testing.assert_allclose(
            llm.hidden_states(ids, jnp.arange(len(states))), expected, atol=1e-3
        )
        np.testing.assert_allclose(llm.hidden_states(ids[:1]), expected[-1:, :1], atol=1e-3)
        for wrong in ([len(states)], [], 1, np.array(1), [0.5]):
            with pytest.raises(jaxinfer.Error, match="layers must be a list of numbers from -"):
                llm.hidden_states(ids, wrong)


GUEST = """
import os, sys, jax, numpy as np, jaxinfer
from jaxinfer.platform import allocator, machine
for name, value in {
    "enable_x64": True, "numpy_rank_promotion": "raise", "numpy_dtype_promotion": "strict",
    "default_matmul_precision": "bfloat16", "debug_nans": True, "num_cpu_devices": 2,
    "disable_jit": True,
}.items():
    jax.config.update(f"jax_{name}", value)
machine.total_memory = lambda: 2**32
trainer = jax.device_put(np.zeros(2**27, np.float32), may_alias=True)
jax.config.update("jax_transfer_guard", "disallow")
before = dict(jax.config.values), dict(os.environ)
with jax.set_mesh(jax.make_mesh((2,), ("x",))):
    llm = jaxinfer.load(sys.argv[1], engine={"precision": "exact"})
    llm.update_weights(jaxinfer.read_weights(sys.argv[1]))
    print(llm.generate(eval(sys.argv[2]), temperature=0, max_tokens=8, logprobs=1).token_ids)
    assert len(jaxinfer.load(sys.argv[3]).embed(["Hi"])) == 1
assert llm._processor.plan.device.memory == 2**32 - 2**29
assert (dict(jax.config.values), dict(os.environ)) == before
"""


def test_a_trainers_settings_stay_and_do_no_harm_and_its_arrays_are_planned_for(tiny, poolers):
    command = [sys.executable, "-c", GUEST, tiny, str(IDS), poolers["embed"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str(oracle_greedy(load_oracle(tiny), IDS, 8))
