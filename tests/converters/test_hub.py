"""Hub ids, against a stand-in for the hub on this machine."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import nullcontext
from pathlib import PurePosixPath
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters import hub as hub_module
from jaxinfer.converters.locating import CONVERTER_VERSION, projector_of
from jaxinfer.loader import cache_folder, conversion_folders
from jaxinfer.loader.settings import configure
from jaxinfer.loader.sources import open_model
from tests.conftest import ROOT
from tests.support.gguf_files import save_gguf, split_gguf
from tests.support.hub import COMMITS, serving
from tests.support.onnx_files import build_onnx
from tests.support.tiny import byte_tokenizer, edit_json


def opened(name):
    return open_model(configure(name, log_level="error").settings.model)


def test_a_revision_is_pinned(hub):
    edit_json(hub.root / "v1" / "config.json", max_position_embeddings=100)
    for name, context in [("me/model", 512), ("me/model@v1", 100), (f"me/model@{'b' * 40}", 100)]:
        assert opened(name).info.config["max_position_embeddings"] == context
    with pytest.raises(jaxinfer.Error, match="no such revision"):
        opened("me/model@v2")


@pytest.mark.parametrize("name", ["me/model", "me/model:one.gguf"])
def test_a_503_is_tried_again_at_each_kind_of_request(hub, tiny, monkeypatch, name):
    def refuse_once(method, action, file):
        if action in ("revision", "tree") or file.endswith((".safetensors", ".gguf")):
            is_first = (method, action) not in refused
            refused.add((method, action))
            return 503 * is_first

    save_gguf(tiny, hub.root / "main" / "one.gguf")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    refused, hub.interfere = set(), refuse_once
    assert len(opened(name).tensors) == 21
    assert refused >= {("GET", "revision"), ("GET", "resolve")}


def test_a_503_does_not_bring_back_an_earlier_download(hub, tmp_path, monkeypatch):
    opened("me/model")
    shutil.rmtree(tmp_path / "cache")
    edit_json(hub.root / "v1" / "config.json", max_position_embeddings=100)
    monkeypatch.setattr(hub_module, "_WAITS", [0])
    statuses = iter([503])
    hub.main, hub.interfere = "v1", lambda *_: next(statuses, None)
    assert open_model(Model("me/model")).info.config["max_position_embeddings"] == 100


def test_a_hub_that_stays_down_is_an_error(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_WAITS", [0, 0])
    hub.interfere = lambda *_: 503
    with pytest.raises(jaxinfer.Error, match=r"did not provide it: .*503"):
        opened("me/model")


@pytest.mark.parametrize("name", ["me/model", "me/model:one.gguf"])
def test_a_branch_that_moves_during_a_download_gives_one_revision(hub, tiny, name):
    def move(method, action, file):
        if action == "resolve":
            hub.main = "v1"

    edit_json(hub.root / "v1" / "config.json", max_position_embeddings=100)
    tensors = load_file(tiny / "model.safetensors")
    save_file({n: 0 * t for n, t in tensors.items()}, hub.root / "v1" / "model.safetensors")
    for revision in COMMITS:
        save_gguf(hub.root / revision, hub.root / revision / "one.gguf")
    hub.interfere = move
    bundle = open_model(Model(name))
    assert (hub.main, bundle.info.config["max_position_embeddings"]) == ("v1", 512)
    assert all(tensor.decode().any() for _, tensor in bundle.read_tensors())


def test_an_adapters_repository_says_what_it_is(hub):
    shutil.rmtree(folder := hub.root / "main")
    folder.mkdir()
    edit_json(folder / "adapter_config.json", base_model_name_or_path="me/base")
    with pytest.raises(jaxinfer.Error, match=r"me/model is a PEFT adapter.*Load me/base"):
        opened("me/model")


def test_a_private_model_needs_the_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(jaxinfer.Error, match="needs a token: set HF_TOKEN"):
        opened("me/model")


def test_a_gguf_fetches_only_itself_and_its_other_parts(hub, tiny):
    whole = save_gguf(tiny, hub.root / "main" / "one.gguf")
    assert opened("me/model:one.gguf").info.name == "me/model:one.gguf"
    assert hub.fetched == {"one.gguf"}
    with pytest.raises(jaxinfer.Error, match="no such file"):
        opened("me/model:other.gguf")
    parts = [f"cut/{part.name}" for part in split_gguf(whole, hub.root / "main" / "cut", 8)]
    assert len(opened(f"me/model:{parts[0]}").tensors) == 21
    assert hub.fetched == {"one.gguf", *parts}


def test_the_projector_of_a_gguf_may_be_at_the_root(hub):
    for name in ("mmproj-F32.gguf", "mmproj-F16.gguf"):
        (hub.root / "main" / name).write_text(name)
    assert projector_of(Model("me/model:Q8/a.gguf", vision=True)) == "me/model:mmproj-F16.gguf"


def test_an_onnx_folder_fetches_no_other_weights(hub, tiny):
    folder = build_onnx(tiny, hub.root / "main" / "cpu" / "int4-v1.5", "int4")
    edit_json(folder / "genai_config.json", engine={"static_batching": {"max_batch_size": 2}})
    name = "me/model:cpu/int4-v1.5"
    assert configure(name, log_level="error").settings.engine.max_concurrency == 2
    assert opened(name).tensors["lm_head.weight"].format.bits == 4
    assert all(path.startswith("cpu/") for path in hub.fetched)


def test_offline_uses_what_was_downloaded(hub, tmp_path, monkeypatch):
    expected = opened("me/model").info
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(hub.root)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("me/model").info == expected
    with pytest.raises(jaxinfer.Error, match="HF_HUB_OFFLINE is set"):
        opened("me/model@v1")


def test_a_named_safetensors_file_is_the_only_one_fetched(hub):
    tensors = load_file(hub.root / "main" / "model.safetensors")
    save_file({n: 0 * t for n, t in tensors.items()}, hub.root / "main" / "zero.safetensors")
    assert not any(t.decode().any() for _, t in opened("me/model:zero.safetensors").read_tensors())
    assert not any("model.safetensors" in name for name in hub.fetched)
    for name, message in [("typo.safetensors", "no such file"), ("a.bin", "never read")]:
        with pytest.raises(jaxinfer.Error, match=message):
            opened(f"me/model:{name}")


def test_a_file_that_only_the_index_names_is_fetched_and_read(hub):
    tensors = load_file(single := hub.root / "main" / "model.safetensors")
    name = "model.norm.weight"
    save_file({name: (apart := tensors.pop(name))}, single.with_name("more.safetensors"))
    save_file(tensors, single)
    listed = dict.fromkeys(tensors, single.name) | {name: "more.safetensors"}
    single.with_suffix(".safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    assert (
        dict(opened("me/model").read_tensors())["norm.weight"].decode().tolist() == apart.tolist()
    )


def test_merges_are_fetched_only_without_a_tokenizer_json(hub):
    for revision in COMMITS:
        byte_tokenizer().model.save(str(hub.root / revision))
    assert opened("me/model").tokenizer_json and "merges.txt" not in hub.fetched
    (hub.root / "v1" / "tokenizer.json").unlink()
    edit_json(hub.root / "v1" / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert opened("me/model@v1").tokenizer_json and "merges.txt" in hub.fetched


def test_weights_that_a_repository_has_twice_are_fetched_once(hub):
    """As in openai/whisper-large-v3."""
    for name in ("model.fp32-00001-of-00002.safetensors", "model.safetensors.index.fp32.json"):
        (hub.root / "main" / name).write_text("unwanted")
    opened("me/model")
    assert [name for name in hub.fetched if "safetensors" in name] == ["model.safetensors"]


def test_a_gated_model_says_where_to_accept_its_terms(hub):
    hub.is_gated = True
    with pytest.raises(jaxinfer.Error, match=f"accept its terms at {constants.ENDPOINT}/me/model,"):
        opened("me/model")


@pytest.mark.parametrize("name", ["me/model", "me/model:one.gguf"])
def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub, tiny, name):
    def rename(writer):
        writer.kv_data[0]["general.architecture"].value = "mamba"

    edit_json(hub.root / "main" / "config.json", model_type="mamba")
    save_gguf(tiny, hub.root / "main" / "one.gguf", edit=rename)
    with pytest.raises(jaxinfer.Error, match=r"'mamba' is not supported; jaxinfer runs llama, "):
        opened(name)
    assert not any(file.endswith((".safetensors", ".gguf")) for file in hub.fetched)


def test_a_tensor_that_cannot_run_is_found_in_its_header(hub):
    tensors = load_file(path := hub.root / "main" / "model.safetensors")
    save_file(tensors | {"model.extra.weight": tensors["model.norm.weight"]}, path)
    with pytest.raises(jaxinfer.Error, match=r"^me/model\b.*model.extra.weight"):
        opened("me/model")
    assert "model.safetensors" not in hub.fetched


def test_a_hub_that_serves_no_ranges_only_costs_the_early_check(hub, tiny, command):
    hub.takes_ranges, name = False, "me/model:int4"
    build_onnx(tiny, hub.root / "main" / "int4", "int4")
    assert "does not serve a part of a file" in command("inspect", name)[2]
    assert opened(name).info.family == "llama"


@pytest.mark.parametrize("path", ["", ":one.gguf", ":int4"])
def test_inspect_downloads_no_weights(hub, tiny, command, capsys, path):
    save_gguf(tiny, hub.root / "main" / "one.gguf")
    build_onnx(tiny, hub.root / "main" / "int4", "int4")
    capsys.readouterr()
    local = json.loads(command("inspect", hub.root / "main" / path[1:], "--json", "--tensors")[1])
    code, out, err = command("inspect", f"me/model{path}", "--json", "--tensors")
    assert not err
    differing = {key for key, value in json.loads(out).items() if value != local[key]}
    assert (code, differing) == (0, {"source", "verdict"})
    assert hub.peeked and not any(re.search("safetensors|gguf|onnx", n) for n in hub.fetched)


def test_the_bar_counts_each_byte_that_xet_reports_once(hub, monkeypatch):
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    def download(*_, tqdm_class, **__):
        named = {"reconstruction_desc": "", "transfer_desc": "", "log_level": 0}
        with XetDownloadProgressReporter(**named, total=9, tqdm_class=tqdm_class) as reporter:
            counts = dict.fromkeys(["total_bytes", "total_bytes_completed"], 9)
            rates = ["total_bytes_completion_rate", "total_transfer_bytes_completion_rate"]
            report = counts | dict.fromkeys([*rates, "total_transfer_bytes_completed"], 5)
            reporter.update_progress(SimpleNamespace(**report))

    counted = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(hub_module, "progress", lambda *_: nullcontext(counted.append))
    hub_module.download("me/model", {PurePosixPath("a"): 9})
    assert sum(counted) == 9


@pytest.fixture(scope="module")
def left_by_4fb9084(tiny, tmp_path_factory):
    """A folder with a local model, and the cache in which that commit converted it and a hub id."""
    home = tmp_path_factory.mktemp("earlier")
    archive = subprocess.run(["git", "archive", "4fb9084"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the commit 4fb9084")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=home, check=True)
    subprocess.run([home / "scripts" / "stage", home / "stage"], check=True)
    script = (
        "import sys; from jaxinfer.sources import Model, open_model;"
        "[open_model(Model(name)) for name in sys.argv[1:]]"
    )
    with pytest.MonkeyPatch.context() as patch, serving(tiny, home, patch):
        settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
        settings["PYTHONPATH"] = sysconfig.get_path("purelib")  # -S leaves our own install out
        command = [sys.executable, "-S", "-c", script, "me/model", tiny]
        subprocess.run(command, cwd=home / "stage", env=os.environ | settings, check=True)
    return home / "cache"


@pytest.fixture
def older(left_by_4fb9084, hub, tmp_path):
    shutil.copytree(left_by_4fb9084, tmp_path / "cache")
    return {entry.source: entry.path for entry in cache_folder.conversions()}


def test_older_conversions_are_made_again_once_and_then_pruned(older, hub, tiny, command):
    assert command("cache")[1].count("by an older jaxinfer") == 2
    assert "Removed 0 conversions" in command("cache", "prune")[1]
    for name in ("me/model", str(tiny)):
        assert opened(name).info.origin.converter == CONVERTER_VERSION
        assert opened(older[name]).info.origin.converter == 0
    assert "Removed 2 conversions" in command("cache", "prune")[1]
    assert not any(folder.exists() for folder in older.values())
    shutil.rmtree(hub.root)
    assert opened("me/model").info.origin.converter == CONVERTER_VERSION


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
@pytest.mark.parametrize("hindrance", ["offline", "token", "weights", "room"])
def test_an_older_conversion_stands_in_while_its_source_is_out_of_reach(
    older, hub, llm, monkeypatch, caplog, hindrance
):
    weights = hub.root / "main" / "model.safetensors"
    with monkeypatch.context() as patch:
        if hindrance == "offline":
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif hindrance == "token":
            patch.setenv("HF_TOKEN", "wrong")
        elif hindrance == "weights":
            weights.unlink()
        else:
            full = shutil.disk_usage(hub.root)._replace(free=0)
            patch.setattr(shutil, "disk_usage", lambda _: full)
        with jaxinfer.load("me/model", engine={"precision": "exact"}) as loaded:
            assert (loaded.logits([1, 2, 3]) == llm.logits([1, 2, 3])).all()
        assert "Using an older jaxinfer's conversion" in caplog.text
    if weights.exists():
        assert opened("me/model").info.origin.converter == CONVERTER_VERSION


def test_an_older_conversion_of_a_local_source_stands_in_only_for_the_same_files(
    older, tiny, monkeypatch
):
    full = shutil.disk_usage(tiny)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert opened(tiny).info.origin.converter == 0
    monkeypatch.setattr(conversion_folders, "stamp", lambda _: "of other files")
    with pytest.raises(jaxinfer.Error, match="its disk has 0 B free"):
        opened(tiny)
    assert older[str(tiny)].exists()  # a start that fails removes nothing
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full._replace(free=2**40))
    opened(tiny)
    assert not older[str(tiny)].exists()


def test_an_older_conversion_does_not_stand_in_for_a_source_that_is_refused(older, hub):
    edit_json(hub.root / "main" / "config.json", model_type="mamba")
    with pytest.raises(jaxinfer.Error, match="'mamba' is not supported"):
        opened("me/model")
    assert read_checkpoint(older["me/model"]).info.family == "llama"
