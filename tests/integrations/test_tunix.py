"""Tunix's own trainer and sampler say what is right. `make test-integrations` runs these."""

from functools import partial
from importlib import import_module

import jax
import numpy as np
import optax
import pytest
import transformers
from flax import nnx

from tests.support.tiny import save_tiny

tunix = pytest.importorskip("tunix")

import qwix  # noqa: E402
from tunix.rl import common  # noqa: E402
from tunix.rl.rollout.vanilla_rollout import VanillaRollout  # noqa: E402

from jaxinfer.integrations.tunix import JaxinferRollout  # noqa: E402

EXACT = {"precision": "exact"}
PROMPTS = ["Hello there", "A rather longer</s> prompt", "Hello there"]
SIZES = {"num_layers": 2, "vocab_size": 260, "embed_dim": 64, "hidden_dim": 96}
SIZES |= {"num_heads": 4, "head_dim": 16, "num_kv_heads": 2, "rope_theta": 10**6, "norm_eps": 1e-6}


@pytest.fixture
def mesh():
    auto = (jax.sharding.AxisType.Auto,) * 2
    with (mesh := jax.make_mesh((1, 2), ("fsdp", "tp"), auto)):
        yield mesh


def actor_of(folder, family, mesh):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    save_tiny(
        folder, family.replace("llama3", "llama"), head_dim=16, vocab_size=260, rope_parameters=rope
    )
    model, params = (import_module(f"tunix.models.{family}.{n}") for n in ("model", "params"))
    actor = params.create_model_from_safe_tensors(
        str(folder), model.ModelConfig(**SIZES), mesh, np.float32
    )
    (folder / "model.safetensors").unlink()
    return actor, transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def assert_agree(rollout, actor):
    config = tunix.RolloutConfig(
        12,
        temperature=0.8,
        top_k=50,
        max_prompt_length=32,
        return_logprobs=True,
        seed=jax.random.key(0),
    )
    out, pad = rollout.generate(PROMPTS, config), rollout.pad_id()
    assert out.tokens[0].tolist() != out.tokens[2].tolist()
    replies = np.array([np.pad(x, (0, 12 - len(x)), constant_values=pad) for x in out.tokens])
    given = *nnx.split(actor), out.left_padded_prompt_tokens, replies, pad, rollout.eos_id()
    expected = common.compute_per_token_logps(*given, temperature=0.8)
    np.testing.assert_allclose(np.concatenate(out.logprobs), expected[replies != pad], atol=1e-3)
    found, expected = (
        rollout.get_per_token_logps(*given[2:4]),
        common.compute_per_token_logps(*given),
    )
    np.testing.assert_allclose(found, expected * (replies != pad), atol=1e-3)


def moved(actor, kind):
    random = np.random.default_rng(0)
    noisy = jax.tree.map(
        lambda x: x + 0.05 * random.standard_normal(x.shape), nnx.state(actor, kind)
    )
    nnx.update(actor, noisy)
    return noisy


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3"])
def test_it_samples_what_the_trainer_computes(tmp_path, mesh, family):
    actor, tokenizer = actor_of(tmp_path, family, mesh)
    tokenizer, greedy = (
        tunix.TokenizerAdapter(tokenizer),
        tunix.RolloutConfig(12, top_p=None, max_prompt_length=16),
    )
    rollout = JaxinferRollout(actor, tokenizer, mesh, greedy, model=tmp_path, engine=EXACT)
    own = VanillaRollout(actor, tokenizer, tunix.CacheConfig(64, 2, 2, 16))
    ours, theirs = (its.generate(PROMPTS, greedy) for its in (rollout, own))
    assert ours.text == theirs.text
    np.testing.assert_array_equal(ours.left_padded_prompt_tokens, theirs.left_padded_prompt_tokens)
    rollout.update_params(moved(actor, nnx.Param))
    assert_agree(rollout, actor)


def test_lora_becomes_an_adapter(tmp_path, mesh):
    base, tokenizer = actor_of(tmp_path, "qwen3", mesh)
    provider = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=8.0)
    actor = qwix.apply_lora_to_model(base, provider, **base.get_model_input(), rngs=nnx.Rngs(0))
    given = actor, tunix.TokenizerAdapter(tokenizer), mesh, tunix.RolloutConfig()
    rollout = JaxinferRollout(*given, model=tmp_path, lora_alpha=8, engine=EXACT)
    rollout.update_params(moved(actor, nnx.LoRAParam), (nnx.LoRAParam,))
    assert_agree(rollout, actor)


def test_grpo_raises_a_reward(tmp_path, mesh):
    actor, tokenizer = actor_of(tmp_path, "qwen3", mesh)
    steps, means = 30, []

    def letters(prompts, completions, **_):
        rewards = [np.mean([c in "abcdefghijklm" for c in text or " "]) for text in completions]
        means.append(np.mean(rewards))
        return rewards

    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(
            [tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT], mesh
        ),
        rollout_engine=partial(JaxinferRollout, model=tmp_path),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-2), max_steps=steps, eval_every_n_steps=steps
        ),
        rollout_config=tunix.RolloutConfig(16, temperature=1, max_prompt_length=32, seed=0),
    )
    cluster = tunix.RLCluster(
        actor=actor, reference=nnx.clone(actor), tokenizer=tokenizer, cluster_config=config
    )
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=8, beta=0.0), [letters])
    learner.train([{"prompts": np.array(PROMPTS[:2])} for _ in range(steps)])
    print("Mean rewards:", np.round(means, 2))
    assert np.mean(means[:3]) < 0.25 and np.mean(means[-3:]) > 0.6
