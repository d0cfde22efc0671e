import shutil
import signal
import stat
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import jaxinfer
from jaxinfer.checkpoint.layout import is_checkpoint
from jaxinfer.checkpoint.writer import write_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters.conversion import convert, read_source
from jaxinfer.loader.sources import open_model
from tests.support.tiny import edit_json

KILLED_HALFWAY = """
import os, signal, sys
from pathlib import Path
from jaxinfer.checkpoint.writer import write_checkpoint
from jaxinfer.converters.conversion import read_source
write_checkpoint(read_source(sys.argv[1]), Path(sys.argv[2]), lambda _: os.kill(os.getpid(), 9))
"""


@pytest.fixture
def checkpoint(tiny, tmp_path):
    convert(Model(str(tiny)), tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_a_checkpoint_stands_alone(checkpoint, llm):
    with jaxinfer.load(checkpoint, engine={"precision": "exact"}) as loaded:
        assert loaded.generate("hi", max_tokens=8).text == llm.generate("hi", max_tokens=8).text


def test_plain_orbax_reads_the_weights(checkpoint, tiny):
    tree = ocp.PyTreeCheckpointer().restore(checkpoint / "weights" / "0")
    expected = load_file(tiny / "model.safetensors")["model.norm.weight"]
    np.testing.assert_array_equal(tree["norm.weight"]["values"], expected)


def test_a_killed_conversion_leaves_no_checkpoint_and_the_next_cleans_up(tiny, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, tiny, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    (leftover,) = tmp_path.iterdir()
    assert leftover.name.startswith(".")
    with pytest.raises(jaxinfer.Error):
        jaxinfer.load(leftover)
    convert(Model(str(tiny)), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert is_checkpoint(tmp_path / "out")


def test_an_existing_output_is_left_alone(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jaxinfer.Error, match="already exists"):
        convert(Model(str(tiny)), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["models [new]", "a\\b*?", "x.__lock", "\udcff", "模" * 85])
def test_any_folder_name_works(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / name / "cache"))
    source, out = shutil.copytree(tiny, tmp_path / name / name), tmp_path / name / "out"
    convert(Model(str(source)), out)
    expected = load_file(tiny / "model.safetensors")["model.norm.weight"]
    for model in (source, out):
        found = dict(open_model(Model(str(model))).read_tensors())["norm.weight"]
        np.testing.assert_array_equal(found.decode(), expected)
    tree = ocp.PyTreeCheckpointer().restore(out.rename(tmp_path / "plain") / "weights" / "0")
    np.testing.assert_array_equal(tree["norm.weight"]["values"], expected)


def test_a_private_folder_stays_private_throughout(tiny, tmp_path):
    def look(_):
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir())

    modes = set()
    (tmp_path / "out").mkdir(0o700)
    write_checkpoint(read_source(str(tiny)), tmp_path / "out", look)
    look(None)
    assert modes == {0o700} and is_checkpoint(tmp_path / "out")


def test_truncated_weights_are_reported(checkpoint):
    largest = max((checkpoint / "weights").rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(jaxinfer.Error, match="is damaged") as raised:
        jaxinfer.load(checkpoint)
    assert len(str(raised.value)) < 600


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"jaxinfer_format": 99}, "format 99: upgrade"), ({"shards": []}, "is damaged")],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(checkpoint, changes, message):
    edit_json(checkpoint / "manifest.json", **changes)
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(checkpoint)
