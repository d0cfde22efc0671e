"""Sinks, latent attention and Mamba-2 under speculation, where wrong drafts must leave no trace."""

import pytest

import jaxinfer
from tests.support.oracle import load_oracle, oracle_greedy, random_ids
from tests.support.tiny import OTHERS, save_tiny


@pytest.mark.exhaustive(when=lambda name: name != "nemotron_h")
@pytest.mark.parametrize("name", ["nemotron_h", "gpt_oss", "deepseek_v3"])
def test_a_drafter_changes_no_token(tmp_path, tiny, hasty, name):
    oracle = load_oracle(save_tiny(tmp_path, OTHERS[name][0], **OTHERS[name][1]))
    prompt = random_ids(70)
    with jaxinfer.load(
        tmp_path,
        engine={"precision": "exact"},
        speculative={"backend": "draft", "model": str(tiny)},
    ) as llm:
        out = llm.generate(prompt, max_tokens=40, temperature=0, ignore_eos=True)
    assert out.token_ids == oracle_greedy(oracle, prompt, 40, eos_token_id=None)
    assert out.timings.drafted_tokens
