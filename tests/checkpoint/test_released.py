"""Checkpoints that 4fb9084 wrote, each beside the logits that it gave for `IDS`.

They are of a random llama and a random Flash Next, and transformers gave the same logits to 2e-6.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxinfer

RELEASED = Path(__file__).with_name("released")
IDS = list(range(3, 15))


@pytest.mark.parametrize("format", [1, 2])
def test_it_opens_and_gives_the_same_logits(format, hasty):
    folder = RELEASED / f"format-{format}"
    assert json.loads((folder / "manifest.json").read_text())["jaxinfer_format"] == format
    with jaxinfer.load(folder, engine={"precision": "exact"}) as llm:
        np.testing.assert_allclose(llm.logits(IDS), np.load(f"{folder}.npy"), rtol=0, atol=1e-3)
