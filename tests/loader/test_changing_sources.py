"""Sources that change while they convert, and between uses."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer import api
from jaxinfer.config.schema import Model
from jaxinfer.converters import conversion, peft
from jaxinfer.converters.gguf import header
from jaxinfer.converters.onnx import file as onnx_file
from jaxinfer.converters.safetensors import shards
from jaxinfer.loader import cache_folder, provenance
from jaxinfer.loader.sources import open_model, open_proposal_head
from jaxinfer.platform.storage import cache_root
from jaxinfer.quant.pieces import Piece
from tests.support.adapters import save_adapter
from tests.support.gguf_files import save_gguf
from tests.support.onnx_files import build_onnx
from tests.support.tiny import edit_json, save_tiny
from tests.support.vision import save_seeing
from tests.support.vision_files import save_gguf_pair

# For each kind, what MODEL names within its folder, and a file that it reads.
SOURCES = {
    "safetensors": ("", "model.safetensors"),
    "config": ("", "config.json"),
    "tokenizer": ("", "tokenizer.json"),
    "sharded": ("", "model-00002-of-00002.safetensors"),
    "gguf": ("model.gguf", "model.gguf"),
    "genai": ("", "model.onnx.data"),
    "optimum": ("onnx/graph.onnx", "onnx/any name"),
    "above": ("onnx/graph.onnx", "config.json"),
}


@pytest.fixture(scope="module")
def originals(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("originals")
    folders = dict.fromkeys(["safetensors", "config", "tokenizer"], tiny)
    folders["sharded"] = save_tiny(home / "sharded", "llama", shard_size="250KB")
    (home / "gguf").mkdir()
    folders["gguf"] = save_gguf(tiny, home / "gguf" / "model.gguf").parent
    folders["genai"] = build_onnx(tiny, home / "genai", "fp32")
    optimum = shutil.copytree(tiny, home / "optimum", ignore=lambda *_: ["model.safetensors"])
    (optimum / "onnx").mkdir()
    graph, external = onnx.load(home / "genai" / "model.onnx"), {"save_as_external_data": True}
    onnx.save(graph, optimum / "onnx" / "graph.onnx", location="any name", **external)
    return folders | {"optimum": optimum, "above": optimum}


@pytest.fixture(params=SOURCES)
def source(request, originals, tmp_path):
    folder = shutil.copytree(originals[request.param], tmp_path / "model")
    named, file = SOURCES[request.param]
    return Model(str(folder / named)), folder / file


def other_bytes(file):
    """As many, and still valid."""
    data = file.read_bytes()
    if file.suffix == ".json":
        return data.replace(b": 512", b": 256").replace(b"<|turn|>", b"<|burn|>")
    return data[:-64] + bytes(64)


def rename_over(file):
    (new := file.with_name("new.tmp")).write_bytes(other_bytes(file))
    shutil.copystat(file, new)
    new.replace(file)


def overwrite(file):
    status = file.stat()
    file.write_bytes(other_bytes(file))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(file):
    os.truncate(file, 0)


def before_first_call(monkeypatch, owner, name, act):
    def once(*arguments):
        monkeypatch.setattr(owner, name, usual)
        act()
        return usual(*arguments)

    usual = getattr(owner, name)
    monkeypatch.setattr(owner, name, once)


def kept(model):
    return [c.path for c in cache_folder.conversions() if c.source == model.path]


def essence(bundle):
    return bundle.checksum, bundle.info.config, bundle.tokenizer_json


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path, monkeypatch):
    if "llm" not in request.fixturenames:  # whose programs are compiled already
        monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("change", [rename_over, overwrite, cut_short, Path.unlink])
def test_a_change_during_a_conversion_is_one_error(source, monkeypatch, change):
    model, file = source
    before_first_call(monkeypatch, conversion, "write_checkpoint", lambda: change(file))
    with pytest.raises(jaxinfer.Error, match=f"{file} changed while it was being read"):
        open_model(model)
    assert not list((cache_root() / "models").iterdir())


@pytest.mark.parametrize(
    ("source", "owner", "name"),
    [
        ("safetensors", shards, "_listed"),
        ("gguf", header._Parser, "header"),
        ("optimum", onnx_file, "_without"),
    ],
    indirect=["source"],
)
def test_a_file_that_is_cut_short_while_its_header_is_read(source, monkeypatch, owner, name):
    model, file = source
    file = file if Path(model.path).is_dir() else Path(model.path)
    before_first_call(monkeypatch, owner, name, lambda: cut_short(file))
    with pytest.raises(jaxinfer.Error, match=f"{file} changed while"):
        open_model(model)


def test_an_adapter_that_changes_while_it_loads(tiny, tmp_path, monkeypatch):
    save_adapter(tiny, tmp_path / "adapter")
    info, file = open_model(Model(str(tiny))).info, tmp_path / "adapter/adapter_model.safetensors"
    before_first_call(monkeypatch, shards.Stored, "read", lambda: rename_over(file))
    with pytest.raises(jaxinfer.Error, match=f"{file} changed while"):
        peft.read_adapter(file.parent, info)


def test_only_other_content_costs_a_conversion(source, tmp_path, monkeypatch):
    model, file = source
    first, (folder,) = essence(open_model(model)), kept(model)
    with monkeypatch.context() as patch:
        patch.delattr(conversion, "save")
        file.chmod(0o600)
        os.link(file, tmp_path / "backup")
        home = tmp_path / "model"
        shutil.copytree(home.rename(tmp_path / "unmounted"), home)
        assert essence(open_model(model)) == first
        patch.delattr(provenance, "_content")  # nor is the source read again
        for name in ("results.json", "optimizer.safetensors", "trainer_state.json", "other.gguf"):
            (file.parent / name).write_text("{}")
        assert essence(open_model(model)) == first
    (rename_over if file.suffix == ".json" else overwrite)(file)
    assert essence(open_model(model)) != first and kept(model) == [folder]


def test_an_mmproj_is_part_of_its_source(tmp_path, monkeypatch):
    save_gguf_pair(save_seeing(tmp_path / "seeing", "qwen3_vl"), tmp_path)
    (path,) = set(tmp_path.glob("*.gguf")) - {file := tmp_path / "mmproj-F32.gguf"}
    first = open_model(model := Model(str(path), vision=True)).checksum
    overwrite(file)
    assert open_model(model).checksum != first and len(kept(model)) == 1
    before_first_call(monkeypatch, conversion, "write_checkpoint", lambda: rename_over(file))
    with pytest.raises(jaxinfer.Error, match=f"{file} changed while"):
        conversion.convert(model, tmp_path / "out")


def test_a_file_that_appears_is_noticed(tiny_copy):
    assert "Hello" not in open_model(model := Model(str(tiny_copy))).chat_template
    (tiny_copy / "chat_template.jinja").write_text("Hello")
    assert open_model(model).chat_template == "Hello"


def test_all_that_was_made_of_the_old_source_goes(tiny_copy):
    def head():
        return open_proposal_head(model, open_model(model), 64).read_piece("weight", Piece())

    model = Model(str(tiny_copy))
    open_model(Model(model.path, quantize="int8"))
    before = head()
    assert len(kept(model)) == 3
    negate(tiny_copy)
    assert (head().decode() * before.decode()).sum() < 0 and len(kept(model)) == 2


def test_an_empty_mount_point_costs_no_conversion(tiny_copy, tmp_path):
    open_model(Model(str(tiny_copy)))
    (kept,) = (c.path for c in cache_folder.conversions() if c.source == str(tiny_copy))
    tiny_copy.rename(tmp_path / "away")
    tiny_copy.mkdir()
    with pytest.raises(jaxinfer.Error):
        open_model(Model(str(tiny_copy)))
    assert (kept / "manifest.json").exists()


def test_a_source_that_is_away_keeps_its_conversion(tiny_copy, tmp_path):
    open_model(model := Model(str(tiny_copy)))
    tiny_copy.rename(tmp_path / "away")
    with pytest.raises(jaxinfer.Error, match="cannot open the model"):
        open_model(model)
    assert len(kept(model)) == 1


def negate(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = np.negative(tensors["lm_head.weight"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("named", ["folder", "toml", "checkpoint"])
def test_generate_answers_with_what_is_there_now(tiny_copy, tmp_path, llm, monkeypatch, named):
    def answer():
        return jaxinfer.generate(model, "hi", max_tokens=4, temperature=0).token_ids

    def publish():
        if named == "checkpoint":
            shutil.rmtree(model, ignore_errors=True)
            conversion.convert(Model(str(tiny_copy)), model)

    monkeypatch.setattr(api, "_kept", {})
    model = {"folder": tiny_copy, "toml": tmp_path / "a.toml"}.get(named, tmp_path / "out")
    (template := tmp_path / "template").write_text("{{ messages[0].content }}")
    (tmp_path / "a.toml").write_text('[model]\npath = "copy"\nchat_template = "template"')
    publish()
    first = answer()
    with monkeypatch.context() as patch:
        patch.delattr(api, "load")
        edit_json(tiny_copy / "results.json", loss=1)
        assert answer() == first
    negate(tiny_copy)
    publish()
    assert (second := answer()) != first
    if named == "toml":
        template.write_text("Something else")
        assert answer() != second
        model.write_text('[model]\npath = "./missing/"')
        with pytest.raises(jaxinfer.Error, match="missing"):
            answer()
