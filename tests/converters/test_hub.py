"""Hub ids, against a stand-in for the hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.config.schema import Model
from jaxinfer.converters.locating import projector_of
from jaxinfer.sources import configure, open_model
from tests.support.gguf_files import save_gguf, split_gguf
from tests.support.onnx_files import build_onnx
from tests.support.tiny import edit_json

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """One private repository, with a folder for each revision."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[3:]
        action, revision, *file = parts or ["revision", "main"]
        name = next((n for n, commit in COMMITS.items() if revision in (n, commit)), None)
        if self.headers["Authorization"] != "Bearer made-up":
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if name is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        root = self.server.root / name
        files = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "revision":
            listing = {
                "id": "me/model",
                "sha": COMMITS[name],
                "siblings": [{"rfilename": f} for f in files],
            }
        elif action == "tree":
            listing = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": oids[f]} for f in files
            ]
        elif (path := "/".join(file)) in files:
            self.server.fetched |= {path} if self.command == "GET" else set()
            return self.answer(
                200, files[path], {"ETag": oids[path], "X-Repo-Commit": COMMITS[name]}
            )
        else:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.answer(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path / "hub", set()
        for revision in COMMITS:
            shutil.copytree(tiny, server.root / revision)
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def opened(name):
    return open_model(configure(name, log_level="error").settings.model)


def test_a_revision_is_pinned(hub):
    edit_json(hub.root / "v1" / "config.json", max_position_embeddings=100)
    for name, context in [("me/model", 512), ("me/model@v1", 100), (f"me/model@{'b' * 40}", 100)]:
        assert opened(name).info.config["max_position_embeddings"] == context
    with pytest.raises(jaxinfer.Error, match="no such revision"):
        opened("me/model@v2")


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
