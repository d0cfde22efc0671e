"""Tags and URLs, and `pull`, `list` and `rm`."""

import os
import shutil
import subprocess
import sys
from pathlib import PurePosixPath

import pytest
from huggingface_hub import constants

import jaxinfer
from jaxinfer.config.hub_ids import from_url
from jaxinfer.converters.hub_models import chosen_gguf
from jaxinfer.loader.settings import configure
from jaxinfer.loader.sources import open_model
from tests.support.gguf_files import Type, save_gguf, split_gguf
from tests.support.tiny import edit_json

FILES = """
    M-BF16.gguf M-F16.gguf M-IQ4_XS.gguf M-Q4_K_M.gguf M-UD-Q4_K_M.gguf M-Q4_K_S.gguf m.q5_0.gguf
    mmproj-F16.gguf mmproj-Q8_0.gguf imatrix.gguf config.json README.md
    Q8_0/M-Q8_0-00002-of-00002.gguf Q8_0/M-Q8_0-00001-of-00002.gguf
"""


def listing(names):
    return dict.fromkeys(map(PurePosixPath, names.split()), 1)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "M-Q4_K_M.gguf"),
        (":latest", "M-Q4_K_M.gguf"),
        (":q4_k_s", "M-Q4_K_S.gguf"),
        (":UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        (":F16", "M-F16.gguf"),
        (":Q5_0", "m.q5_0.gguf"),
        (":Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
        (":q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_picks_a_file(tag, file):
    assert chosen_gguf(f"a/b@v1{tag}", listing(FILES)) == f"a/b@v1:{file}"


def test_an_unknown_tag_lists_the_known():
    with pytest.raises(jaxinfer.Error, match=r"tagged Q4_K: .* BF16, F16, IQ4_XS, Q4_K_M, "):
        chosen_gguf("a/b:Q4_K", listing(FILES))
    with pytest.raises(jaxinfer.Error, match="one of F16, Q2_K"):
        chosen_gguf("a/b", listing("M-F16.gguf M-Q2_K.gguf"))
    assert chosen_gguf("a/b", listing("only.gguf mmproj.gguf")) == "a/b:only.gguf"
    for name in ("m-Q4_K_M-imatrix.gguf", "m_Q4_K_M_imat.gguf"):
        assert chosen_gguf("a/b", listing(f"{name} m-imatrix.gguf F16.gguf")) == f"a/b:{name}"


def test_other_weights_and_a_folder_win_over_a_tag():
    assert chosen_gguf("a/b", listing(f"{FILES} model.safetensors")) == "a/b"
    assert chosen_gguf("a/b:F16", listing(f"{FILES} F16/model.onnx")) == "a/b:F16"
    assert chosen_gguf("a/b:F16", listing(f"{FILES} F16/own.gguf")) == "a/b:F16/own.gguf"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://huggingface.co/a/b-GGUF", "a/b-GGUF"),
        ("https://huggingface.co/a/b-GGUF/?library=x#top", "a/b-GGUF"),
        ("hf.co/a/b-GGUF:Q8_0", "a/b-GGUF:Q8_0"),
        ("HTTPS://HuggingFace.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1/onnx", "a/b@refs/pr/1:onnx"),
        ("https://huggingface.co/a/b/blob/main/x/c%2B.gguf", "a/b:x/c+.gguf"),
        ("https://huggingface.co/a/b/resolve/v1/c.gguf?download=true", "a/b@v1:c.gguf"),
        ("https://huggingface.co/a/b?show_file_info=c.gguf", "a/b:c.gguf"),
        ("https://huggingface.co.example/a/b", "https://huggingface.co.example/a/b"),
    ],
)
def test_a_url_is_a_hub_id(url, name):
    assert from_url(url) == name


@pytest.fixture
def ggufs(hub, tiny):
    shutil.rmtree(folder := hub.root / "main")
    folder.mkdir()
    save_gguf(tiny, folder / "m-Q4_K_M.gguf")
    split_gguf(save_gguf(tiny, folder / "m-F16.gguf", Type.F16), folder / "Q8_0", 8)
    return hub


def test_a_tag_is_pulled_listed_run_offline_and_removed(ggufs, command, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    assert command("pull", "me/model")[1].startswith("me/model:m-Q4_K_M.gguf is ready: llama")
    assert command("pull", f"{constants.ENDPOINT}/me/model:Q8_0")[0] == 0
    assert len(ggufs.fetched) == 4 and "m-F16.gguf" not in ggufs.fetched
    ggufs.interfere = lambda *_: pytest.fail("a pulled model needs no request")
    assert command("run", "me/model:Q8_0", "hi", "--max-tokens=1")[0] == 0
    names = [line.split()[0] for line in command("list")[1].splitlines()]
    assert names == ["NAME", "me/model:Q8_0/cut-00001-of-00003.gguf", "me/model:m-Q4_K_M.gguf"]
    assert configure("me/model", log_level="error").settings.server.model_id == "me/model"

    assert command("rm", "me/model", "me/other")[0] == 2
    assert "hf cache rm model/me/model" in command("rm", "me/model:Q8_0", names[2])[1]
    assert len(command("list")[1].splitlines()) == 1
    assert not [*(tmp_path / "cache").glob("models/*"), *(tmp_path / "cache").glob("packed/*")]
    assert len(list((tmp_path / "downloads").rglob("*.gguf"))) == 4


def test_a_local_folder_wins_over_a_hub_id(ggufs, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, folder := tmp_path / "me" / "model:Q8_0")
    assert configure("me/model:Q8_0", log_level="error").settings.model.path == str(folder)


def test_pull_follows_a_branch_and_a_start_does_not(hub, command):
    def context():
        with jaxinfer.load("me/model") as llm:
            return llm._processor.plan.max_context

    edit_json(hub.root / "v1" / "config.json", max_position_embeddings=128)
    assert context() == 512
    hub.main = "v1"
    assert context() == 512
    assert command("pull", "me/model")[0] == 0
    assert context() == 128
    hub.interfere = lambda *_: 400
    assert command("pull", "me/model")[0] == 2
    assert context() == 128


def test_an_evicted_model_is_made_again_from_its_commit_with_no_network(
    hub, tiny, tmp_path, command, monkeypatch
):
    edit_json(hub.root / "v1" / "config.json", max_position_embeddings=128)
    assert command("pull", "me/model")[0] == 0
    hub.main = "v1"
    assert command("inspect", "me/model")[0] == 0  # which moves the hub library's own record
    os.utime(next((tmp_path / "cache" / "models").iterdir()), (1, 1))
    with monkeypatch.context() as patch:
        patch.setenv("JAXINFER_CACHE_LIMIT", "1KiB")
        assert command("pull", tiny)[0] == 0
        assert "me/model" not in command("list")[1]
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert trained_context() == 512
    assert command("pull", "me/model")[0] == 0
    assert trained_context() == 128


def test_a_pull_that_fails_leaves_the_earlier_choice(ggufs, tiny, command, monkeypatch):
    (usual := ggufs.root / "main" / "m-Q4_K_M.gguf").unlink()
    assert "Q8_0" in command("pull", "me/model")[1]
    save_gguf(tiny, usual)
    shutil.rmtree(ggufs.root / "v1")
    shutil.copytree(ggufs.root / "main", ggufs.root / "v1")
    ggufs.main, ggufs.is_gated = "v1", True
    assert command("pull", "me/model")[0] == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert trained_context() == 512
    drafter = "--set=speculative.backend=draft", "--set=speculative.model=me/absent"
    assert "me/absent" in command("pull", tiny, *drafter)[2]


def trained_context():
    settings = configure("me/model", log_level="error").settings
    return open_model(settings.model).info.config["max_position_embeddings"]


def test_the_hubs_library_prints_nothing(hub):
    own = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    given = {name: value for name, value in os.environ.items() if "VERBOSITY" not in name}
    pull = [sys.executable, "-m", "jaxinfer", "pull", "me/model"]
    done = subprocess.run(pull, env=given | own, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
