"""Against the harness's own `hf` model. `make test-integrations` runs these."""

import json
import subprocess
import sys

import numpy as np
import pytest

import jaxinfer

lm_eval = pytest.importorskip("lm_eval")

from benchmarks.training.tasks import write_tasks  # noqa: E402
from jaxinfer.integrations.lm_eval import JaxinferLM  # noqa: E402


def responses(model, arguments, folder, **options):
    manager = lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False)
    done = lm_eval.simple_evaluate(
        model,
        arguments,
        manager.all_subtasks,
        task_manager=manager,
        device="cpu",
        bootstrap_iters=0,
        **options,
    )
    return {
        task: [its["filtered_resps"] for its in samples]
        for task, samples in done["samples"].items()
    }


@pytest.mark.parametrize(
    ("length", "options"),
    [(256, {"num_fewshot": 0}), (24, {"num_fewshot": 2}), (256, {"apply_chat_template": True})],
)
def test_the_responses_are_those_of_transformers(smollm, tmp_path, length, options):
    import lm_eval.tasks  # noqa: F401

    write_tasks(tmp_path, 5)
    common = f"pretrained={smollm},max_length={length}"
    ours = responses("jaxinfer", f"{common},engine.precision=exact", tmp_path, **options)
    theirs = responses("hf", f"{common},dtype=float32", tmp_path, **options)
    assert ours["sums_written"] == theirs["sums_written"]
    np.testing.assert_allclose(ours["sums_chosen"], theirs["sums_chosen"], atol=1e-3)
    np.testing.assert_allclose(ours["sums_read"], theirs["sums_read"], rtol=1e-4)


def test_the_harness_command_knows_the_model(tiny, tmp_path):
    write_tasks(tmp_path, 2)
    command = [sys.executable, "-m", "jaxinfer.integrations.lm_eval", "--model", "jaxinfer"]
    command += ["--model_args", f"pretrained={tiny}", "--include_path", tmp_path]
    subprocess.run(
        [*command, "--tasks", "sums_chosen", "--output_path", tmp_path / "out"], check=True
    )
    (results,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(results.read_text())["n-samples"]["sums_chosen"]["effective"] == 2


def test_an_argument_that_would_not_act_is_refused(llm):
    with pytest.raises(jaxinfer.Error, match="peft is no argument"):
        JaxinferLM(llm, peft="folder")
