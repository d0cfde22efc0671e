"""Whatever is wrong, the error names it and nothing is left behind."""

import json
import pickle
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import torch

import jaxinfer
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters import conversion
from jaxinfer.converters.conversion import convert
from jaxinfer.errors import OutOfReach
from tests.support.tiny import edit_json

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1\n"


def assert_refused(source, tmp_path, message):
    (outputs := tmp_path / "outputs").mkdir(exist_ok=True)
    with pytest.raises(jaxinfer.Error, match=message):
        convert(Model(str(source)), outputs / "out")
    assert not list(outputs.iterdir())


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.gguf", POINTER, "Git LFS pointer"),
        ("model.onnx", POINTER, "Git LFS pointer"),
        ("model.safetensors", POINTER, "Git LFS pointer"),
        ("model.safetensors", (2**60).to_bytes(8, "little") + b"{}", "is truncated"),
        ("MODEL.NINFER", b"NINFER\0\2", "packed for NInfer"),
        ("model.pkl", pickle.dumps({}), "is a pickle"),
        ("model.safetensors", pickle.dumps({"weights": [1]}), "is a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_weights(tiny_copy, tmp_path, file, content, message):
    (tiny_copy / file).write_bytes(content)
    assert_refused(tiny_copy / file, tmp_path, message)


def test_a_tokenizer_that_is_a_pointer(tiny_copy, tmp_path):
    (tiny_copy / "tokenizer.json").write_bytes(POINTER)
    assert_refused(tiny_copy, tmp_path, r"tokenizer\.json is a Git LFS pointer")


def test_nothing_in_the_folder_is_executed(tiny_copy, tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    torch.save({"weight": Payload()}, tiny_copy / "pytorch_model.bin")
    (tiny_copy / "mine.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(tiny_copy / "config.json", auto_map={"AutoModelForCausalLM": "mine.Model"})
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(marker)!r}) }}}}"
    (tiny_copy / "chat_template.jinja").write_text(escape)
    with jaxinfer.load(tiny_copy) as llm, pytest.raises(jaxinfer.Error, match="unsafe"):
        llm.generate("hi")
    (tiny_copy / "model.safetensors").unlink()
    assert_refused(tiny_copy, tmp_path, r"pytorch_model\.bin is a pickle")
    assert not marker.exists()


def test_a_disk_without_room_is_noticed_before_writing(tiny, tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert_refused(tiny, tmp_path, "needs .* KiB, and its disk has 1 KiB free")


def test_a_write_that_fails_midway_leaves_nothing(tiny, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, {limits[1]}));"
        "from jaxinfer.cli import main; main()"
    )
    # Without -B, the limit would leave truncated bytecode for every later process.
    command = [sys.executable, "-B", "-c", script, "convert", tiny, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "File too large" in done.stderr
    assert not list(tmp_path.iterdir())


def test_two_processes_convert_one_model_into_the_cache(tiny_copy, cache):
    script = (
        "import sys; from jaxinfer.loader.sources import Model, open_model;"
        "print(flush=True); input();"
        "print(len(list(open_model(Model(sys.argv[1])).read_tensors())))"
    )
    source = tiny_copy.rename(tiny_copy.with_name("contested"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pair = [subprocess.Popen([sys.executable, "-c", script, source], **pipes) for _ in range(2)]
    for process in pair:
        process.stdout.readline()
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda p: p.communicate("\n")[0], pair)) == ["21\n"] * 2
    assert len(list((cache / "models").glob("contested-*"))) == 1


@pytest.mark.parametrize(("second", "failures"), [(None, 0), ("int8", 1)])
def test_a_race_for_one_output_is_lost_only_to_another_model(
    tiny, tmp_path, monkeypatch, second, failures
):
    both_checked = threading.Barrier(2)
    monkeypatch.setattr(conversion, "require_room", lambda *_: both_checked.wait(60))
    with ThreadPoolExecutor() as threads:
        models = [Model(str(tiny)), Model(str(tiny), quantize=second)]
        runs = [threads.submit(convert, model, tmp_path / "out") for model in models]
    assert [type(run.exception()) for run in runs if run.exception()] == [OutOfReach] * failures
    assert len(list(read_checkpoint(tmp_path / "out").read_tensors())) == 21
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize(
    "file",
    ["", "model.safetensors", "config.json", "generation_config.json", "chat_template.jinja"],
)
def test_a_loop_of_links_is_named(tiny_copy, tmp_path, file):
    loop = tiny_copy / (file or "loop")
    loop.unlink(missing_ok=True)
    loop.symlink_to(loop.name)
    assert_refused(tiny_copy if file else loop, tmp_path, f"{loop.name}: Too many levels")


@pytest.mark.parametrize("out", ["loop", "loop/out"])
def test_a_loop_of_links_as_the_output(tiny, tmp_path, out):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(jaxinfer.Error, match="Too many levels"):
        convert(Model(str(tiny)), tmp_path / out)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]},
        {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]},
        {"dtype": "F64", "shape": [1], "data_offsets": [8, 0]},
        {"dtype": "F32", "shape": [2]},
    ],
)
def test_a_header_that_the_safetensors_library_refuses(tiny_copy, tmp_path, entry):
    header, path = json.dumps({"x": entry}).encode(), tiny_copy / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(path, "numpy")
    assert_refused(tiny_copy, tmp_path, "is truncated or is not a safetensors file")
