import json
import os
import shutil

import pytest

import jaxinfer
from jaxinfer.config.schema import Model
from jaxinfer.converters.gguf.header import Stored
from jaxinfer.loader.sources import open_model
from tests.support.gguf_files import Type, save_gguf
from tests.support.oracle import load_oracle
from tests.support.tiny import edit_json


@pytest.fixture
def run(command, cold_cache):
    return command


def test_inspect_reads_no_weights_and_converts_nothing(run, tiny, tmp_path, monkeypatch):
    path = save_gguf(tiny, tmp_path / "model.gguf", Type.Q4_0)
    monkeypatch.delattr(Stored, "read")
    code, out, _ = run("inspect", path, "--json")
    facts = json.loads(out)
    assert (code, facts["format"], facts["runs"], facts["num_layers"]) == (0, "GGUF", True, 2)
    assert facts["parameters"] == load_oracle(tiny).num_parameters()
    assert facts["types"]["F32"] == {"tensors": 5, "bytes": 5 * 64 * 4}
    assert "blk.1.ffn_up.weight  Q4_0 [96, 64]" in run("inspect", path, "--tensors")[1]
    drafting = ["backend=draft", f"model={path}", "proposal_head=optimized"]
    assert "Will run" in run("inspect", path, *(f"--set=speculative.{s}" for s in drafting))[1]
    assert not list((tmp_path / "cache" / "models").iterdir())


def test_inspect_says_what_will_not_run_and_why(run, tiny_copy, tmp_path):
    assert run("convert", tiny_copy, tmp_path / "out")[0] == 0
    assert "Will run" in run("inspect", tmp_path / "out")[1]
    code, out, _ = run("inspect", tmp_path / "out", "--set=engine.max_context=9999")
    assert code == 1 and "Will not run: engine.max_context is 9999" in out
    assert "does not reason" in run("inspect", tiny_copy, "--set=generation.thinking=true")[1]
    edit_json(tiny_copy / "config.json", model_type="xlnet")
    code, out, _ = run("inspect", tiny_copy)
    assert code == 1 and "21 tensors" in out and "Will not run: the architecture 'xlnet'" in out


def test_inspect_shows_onnx(run, data):
    for name, code in [("gpt2", 0), ("lfm2", 1)]:
        actual, out, _ = run("inspect", data / "onnx" / f"tiny-random-{name}-fp32", "--json")
        assert (actual, json.loads(out)["architecture"]) == (code, name)


def test_cache_lists_and_prunes(run, tiny, tmp_path):
    def cached():
        return sorted(path.name.split("-")[0] for path in (tmp_path / "cache" / "models").iterdir())

    for name in ["changed", "gone", "kept", "named", "old"]:
        with jaxinfer.load(shutil.copytree(tiny, tmp_path / name)) as llm:
            llm.generate("hi", max_tokens=1)
    shutil.rmtree(tmp_path / "gone")
    edit_json(tmp_path / "changed" / "config.json", rms_norm_eps=1e-3)
    os.utime(next((tmp_path / "cache" / "models").glob("old-*")), (0, 0))
    listing = run("cache")[1]
    assert listing == run("cache", "list")[1]
    assert "5 conversions" in listing and "gone (stale: its source is gone)" in listing

    assert "Would remove 2 conversions" in run("cache", "prune", "--dry-run")[1]
    assert len(cached()) == 5
    for arguments, left in [
        ([], ["kept", "named", "old"]),
        ([tmp_path / "named"], ["kept", "old"]),
        (["--older-than", 30], ["kept"]),
    ]:
        assert run("cache", "prune", *arguments)[0] == 0
        assert cached() == left and list((tmp_path / "cache" / "executables").iterdir())
    assert run("cache", "prune", "../../kept")[0] == 2
    run("cache", "prune", "--executables")
    assert cached() == ["kept"] and not list((tmp_path / "cache" / "executables").iterdir())
    run("cache", "prune", "--all")
    assert cached() == [] and (tmp_path / "kept").exists()


def test_pruning_leaves_what_the_user_keeps_in_the_cache_folder(run, tiny, tmp_path):
    models, notes = tmp_path / "cache" / "models", tmp_path / "cache" / "executables" / "notes"
    shutil.copytree(tiny, models / "my-finetune")
    assert run("convert", tiny, models / "kept")[0] == 0
    notes.parent.mkdir(exist_ok=True)
    notes.write_text("mine")
    notes.with_name("0" * 32).write_text("mine too")
    shutil.copytree(models / "kept", models / f"tiny-{'0' * 16}")
    (models / f"run-{'1' * 16}" / "weights" / "0").mkdir(parents=True)
    (models / ".jaxinfer-partial-mine").mkdir()
    mine = sorted((tmp_path / "cache").glob("*/*"))
    open_model(Model(str(tiny)))
    (ours,) = set(models.iterdir()) - set(mine)
    shutil.copytree(ours, copy := models / f"backup{ours.name}")
    (ours / "manifest.json").write_text("{")
    assert "stale: it is damaged" in run("cache")[1]
    assert "Removed 1 conversion " in run("cache", "prune")[1]
    assert "Removed 0 conversions (0 B), 0 executables" in run("cache", "prune", "--all")[1]
    assert sorted((tmp_path / "cache").glob("*/*")) == sorted([*mine, copy])


def test_inspect_notices_a_missing_shard_and_a_stop_that_is_no_token(run, tiny, tmp_path):
    code, out, _ = run("inspect", tiny, '--set=generation.stop_tokens=["User: hi"]')
    assert code == 1 and "not one token" in out
    run("convert", tiny, tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "weights" / "0")
    code, out, err = run("inspect", tmp_path / "out")
    assert code != 0 and "weights/0 is missing" in out + err
