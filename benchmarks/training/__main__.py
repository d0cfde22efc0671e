"""SmolLM2 in bfloat16, beside a copy of its arrays, Tunix's sampler, and lm-eval's `hf` model."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download

import jaxinfer
from benchmarks.training.tasks import write_tasks
from jaxinfer.platform.machine import cpu_features

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, REPLIES, REPLY_TOKENS = 4, 200, 8, 128


def interleaved(runs: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Prints medians, each also over ours, which is the first. A round before those compiles."""

    def seconds(run: Callable[[], object]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - began

    each = [list(map(seconds, runs.values())) for _ in range(1 + rounds)][1:]
    medians = list(map(statistics.median, zip(*each, strict=True)))
    for name, median in zip(runs, medians, strict=True):
        print(f"| {name} | {median:.3f} | {median / medians[0]:.2f} |", flush=True)


def updates() -> None:
    with jaxinfer.load(MODEL) as llm:
        for dtype in ("bfloat16", "float32"):
            weights = {name: jnp.array(x, dtype) for name, x in jaxinfer.read_weights(MODEL)}
            runs: dict[str, Callable[[], object]] = {
                f"`update_weights` from {dtype}": partial(llm.update_weights, weights),
                "A copy by JAX": partial(jax.tree.map, jnp.copy, weights),
                "A copy by NumPy": partial(jax.tree.map, np.array, weights),
            }
            interleaved(runs, 7)


def rollouts() -> None:
    import tunix
    from transformers import AutoTokenizer
    from tunix.models.llama3 import model, params
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    from jaxinfer.integrations.tunix import JaxinferRollout

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = tunix.TokenizerAdapter(AutoTokenizer.from_pretrained(folder))
    sizes = model.ModelConfig(30, 49152, 576, 1536, 9, 64, 3, 100_000, 1e-5, weight_tying=True)
    actor = params.create_model_from_safe_tensors(folder, sizes, dtype=jnp.bfloat16)
    never = [tokenizer.encode("<repo_name>")[0]]  # so that every reply has its full length
    config = tunix.RolloutConfig(REPLY_TOKENS, max_prompt_length=PROMPT_TOKENS, eos_tokens=never)
    ours = JaxinferRollout(actor, tokenizer, None, config, model=folder)
    theirs = VanillaRollout(
        actor, tokenizer, tunix.CacheConfig(PROMPT_TOKENS + REPLY_TOKENS, 30, 3, 64)
    )
    ids = tokenizer.encode((Path(__file__).parents[2] / "docs" / "architecture.md").read_text())
    texts = [tokenizer.decode(ids[n * 300 :][: PROMPT_TOKENS - 2]) for n in range(PROMPTS)]

    def roll(rollout: Any) -> None:
        ours.llm.update_weights({"model.norm.weight": actor.final_norm.w})  # no prefix is left
        out = rollout.generate([text for text in texts for _ in range(REPLIES)], config)
        assert sum(map(len, out.tokens)) == PROMPTS * REPLIES * REPLY_TOKENS

    interleaved({"Rollouts": partial(roll, ours), "Tunix's sampler": partial(roll, theirs)}, 2)


def evaluation() -> None:
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    from jaxinfer.integrations.lm_eval import JaxinferLM

    models = {"lm-eval, exact": JaxinferLM(jaxinfer.load(MODEL, engine={"precision": "exact"}))}
    # Without such instructions, torch takes many times as long in bfloat16.
    for dtype in ["float32", *["bfloat16"] * ("bf16" in cpu_features())]:
        models[f"Its `hf` model in {dtype}"] = HFLM(MODEL, dtype=dtype, device="cpu", batch_size=16)
    models["lm-eval, fast"] = JaxinferLM(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), 64)
        manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)

        def evaluate(model: Any) -> None:
            if isinstance(model, JaxinferLM):  # which empties its prefix cache
                model.llm.sleep()
                model.llm.wake()
            tasks = manager.all_subtasks
            done = lm_eval.simple_evaluate(
                model, None, tasks, task_manager=manager, bootstrap_iters=0
            )
            print(done["results"], file=sys.stderr)

        interleaved({name: partial(evaluate, model) for name, model in models.items()}, 2)


if __name__ == "__main__":
    print("| Work | Seconds | Over ours |\n|---|---|---|")
    parts = {part.__name__: part for part in (updates, rollouts, evaluation)}
    for name in sys.argv[1:] or parts:
        parts[name]()
