"""Checkpoints that 4fb9084 wrote, each beside the logits that it gave for `IDS`.

They are of a random llama and a random Flash Next, and transformers gave the same logits to 2e-6.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxinfer
from jaxinfer.checkpoint.reader import read_checkpoint
from tests.support.tiny import edit_json

RELEASED = Path(__file__).with_name("released")
IDS = list(range(3, 15))


@pytest.mark.parametrize("format", [1, 2])
def test_it_opens_and_gives_the_same_logits(format, hasty):
    folder = RELEASED / f"format-{format}"
    assert json.loads((folder / "manifest.json").read_text())["jaxinfer_format"] == format
    with jaxinfer.load(folder, engine={"precision": "exact"}) as llm:
        np.testing.assert_allclose(llm.logits(IDS), np.load(f"{folder}.npy"), rtol=0, atol=1e-3)


def test_one_that_was_written_under_brackets_opens(tmp_path):
    """There, Orbax did not merge its one process's files into an index above them."""
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "models [new]" / "checkpoint")
    shutil.rmtree(folder / "weights" / "0" / "d")
    (folder / "weights" / "0" / "manifest.ocdbt").unlink()
    (shard,) = json.loads((folder / "manifest.json").read_text())["shards"]
    edit_json(folder / "manifest.json", shards=[shard | {"bytes": 0}])
    expected = dict(read_checkpoint(RELEASED / "format-1").read_tensors())
    for name, tensor in read_checkpoint(folder).read_tensors():
        np.testing.assert_array_equal(tensor.decode(), expected.pop(name).decode())
    assert not expected
