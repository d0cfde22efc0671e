"""The real SmolLM2-135M-Instruct against transformers."""

import numpy as np
import pytest
from transformers import AutoTokenizer

import jaxinfer
from tests.conftest import SMOLLM
from tests.support.gguf_files import llama_quantize
from tests.support.oracle import kl_divergence, load_oracle, oracle_greedy, oracle_logits

MESSAGES = [{"role": "user", "content": "Why is the sky blue? Answer in 2 or 3 sentences."}]


@pytest.fixture(scope="module", params=["safetensors", "Q4_K_M"])
def source(request, smollm, tmp_path_factory):
    if request.param == "safetensors":
        return SMOLLM, load_oracle(smollm), 2e-3
    wide, folder = request.getfixturevalue("smollm_gguf"), tmp_path_factory.mktemp("gguf")
    packed = llama_quantize(wide, folder / "smollm.gguf", request.param)
    return packed, load_oracle(packed), 6e-3


def test_exact_logits(source, shakespeare):
    model, oracle, _ = source
    with jaxinfer.load(model, engine={"precision": "exact"}) as llm:
        actual = llm.logits(shakespeare)
    np.testing.assert_allclose(actual, oracle_logits(oracle, shakespeare), rtol=0, atol=1e-3)


@pytest.mark.exhaustive(when=lambda source: source == "Q4_K_M")
def test_exact_greedy_text(source, smollm):
    model, oracle, _ = source
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = oracle_greedy(oracle, prompt, 64)
    with jaxinfer.load(model, engine={"precision": "exact"}) as llm:
        out = llm.generate(MESSAGES, max_tokens=64)
    assert out.token_ids == expected
    assert out.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert out.usage.prompt_tokens == len(prompt)


@pytest.mark.exhaustive(when=lambda isa: isa == "portable")
@pytest.mark.parametrize("isa", ["", "portable"], ids=["best", "portable"])
def test_fast_stays_within_its_kl_limit(source, shakespeare, monkeypatch, isa):
    model, oracle, limit = source
    monkeypatch.setenv("JAXINFER_CPU_ISA", isa)
    with jaxinfer.load(model) as llm:
        divergence = kl_divergence(oracle_logits(oracle, shakespeare), llm.logits(shakespeare))
    print(f"KL: mean {divergence.mean():.2e}, worst {divergence.max():.2e}")
    assert divergence.mean() <= limit
    assert divergence.max() <= 0.1
