import json

import numpy as np
import pytest
import torch

from jaxinfer.cli import main
from tests.support.oracle import kl_divergence, load_oracle, oracle_logits
from tests.support.tiny import save_tiny

TEXT = "To be, or not to be: that is the question. " * 3
EXACT = "engine.precision=exact"


@pytest.fixture
def perplexity(tmp_path, capsys):
    def run(*arguments, text=TEXT):
        (tmp_path / "text").write_text(text, "utf-8-sig")
        with pytest.raises(SystemExit) as exited:
            main(["perplexity", f"--text={tmp_path / 'text'}", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        return err if exited.value.code else json.loads(out)

    return run


def test_perplexity_matches_transformers_window_by_window(perplexity, tiny, llm):
    ids, oracle = torch.tensor([llm.tokenizer.encode(TEXT)]), load_oracle(tiny)
    loss = np.mean([oracle(w, labels=w).loss.item() for w in (ids[:, :51], ids[:, 50:101])])
    figures = perplexity(tiny, "--window=50", "--tokens=100", "--set", EXACT)
    assert figures == {"tokens": 100, "perplexity": pytest.approx(np.exp(loss), rel=1e-4)}


def test_kl_against_another_model(perplexity, tiny, llm, tmp_path):
    other, ids = save_tiny(tmp_path / "other", "qwen2"), llm.tokenizer.encode(TEXT)[:-1]
    expected = kl_divergence(*(oracle_logits(load_oracle(m), ids) for m in (other, tiny)))
    figures = perplexity(tiny, "--set", EXACT, "--against", other, "--against-set", EXACT)
    assert figures["mean_kl"] == pytest.approx(expected.mean(), rel=1e-4)
    assert figures["max_kl"] == pytest.approx(expected.max(), rel=1e-4)


def test_kl_against_another_setting(perplexity, tiny):
    figures = perplexity(tiny, "--set=model.quantize=int8", "--against-set", EXACT)
    assert 0 < figures["mean_kl"] < 0.01
    assert figures["same_top_token"] > 0.8


def test_too_little_text(perplexity, tiny):
    assert "too short" in perplexity(tiny, text="a")
