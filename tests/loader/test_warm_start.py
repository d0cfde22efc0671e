"""What a start takes from the cache, and what it does without."""

import json
import mmap
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import jaxinfer
from jaxinfer.checkpoint import packed_folders
from jaxinfer.config.schema import Model
from jaxinfer.loader import cache_folder, eviction, planning
from jaxinfer.loader.sources import open_model
from jaxinfer.platform import huge_pages
from jaxinfer.runtime.network_plan import NetworkPlan
from tests.support.adapters import save_adapter

IMPORTS = """
import atexit, json, sys
atexit.register(lambda: print("\\n" + json.dumps(list(sys.modules))))
from jaxinfer.cli import main
main()
"""
IDS = [1, 2, 3]


def imported_by(*arguments):
    command = [sys.executable, "-c", IMPORTS, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.returncode, set(json.loads(done.stdout.splitlines()[-1]))


def test_help_lists_and_mistakes_import_no_jax(tiny, llm, tmp_path):
    (config := tmp_path / "c.toml").write_text(f'model.path = "{tiny}"\nengine.max_context = -1')
    for status, *arguments in [
        (0, "--help"),
        (0, "--version"),
        (0, "list"),
        (2, "run", tiny, "--no-such-flag"),
        (2, "run", "/no/model", "hi"),
        (2, "serve", "--config", config),
        (2, "serve", "--config", "~nobody-here/c.toml"),
        (2, "chat", tiny, "--spec=draft"),
    ]:
        code, modules = imported_by(*arguments)
        assert (code, "jax" in modules) == (status, False), arguments


def test_a_warm_start_imports_no_model_and_no_reader(tiny, command):
    arguments = "run", tiny, "hi", "--max-tokens=40", "--temperature=0"
    assert imported_by(*arguments)[0] == 0
    unused = {"flax", "gguf", "av", "PIL", "huggingface_hub", "tensorstore", "rich", "orbax"}
    assert not imported_by(*arguments)[1] & unused


def logits(model, **engine):
    with jaxinfer.load(model, engine=engine) as llm:
        return llm.logits(IDS)


def packed_files(model):
    checkpoint = open_model(Model(str(model))).stamp.folder
    return packed_folders.packed_files(packed_folders.folder_for(checkpoint))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_warm_start_neither_plans_nor_packs(tiny_copy, monkeypatch, kernels):
    expected = logits(tiny_copy, kernels=kernels)
    monkeypatch.setattr(planning, "plan_for", None)
    monkeypatch.setattr(NetworkPlan, "_read", None)
    assert (logits(tiny_copy, kernels=kernels) == expected).all()


def test_a_stored_plan_builds_its_model_for_a_new_program(tiny, cold_cache, tmp_path):
    save_adapter(tiny, tmp_path / "lora")
    load = partial(jaxinfer.load, tiny, adapters={"a": tmp_path / "lora"})
    with load() as first, load() as second:
        shutil.rmtree(tmp_path / "lora")
        for adapter in ("a", None):
            assert (second.logits(IDS, adapter=adapter) == first.logits(IDS, adapter=adapter)).all()


def test_an_older_conversion_that_is_named_as_a_checkpoint_is_in_use(tiny, cold_cache, monkeypatch):
    jaxinfer.load(tiny).close()
    (entry,) = cache_folder.conversions()
    older = replace(entry, used=0, is_superseded=True)
    monkeypatch.setattr(cache_folder, "conversions", lambda: [older])
    eviction.tidy(2**40, 0)
    assert entry.path.exists()
    os.utime(*packed_files(entry.path), (0, 0))
    eviction.tidy(2**40, 0)
    assert not entry.path.exists()


def test_a_plan_warns_at_every_start(tiny, caplog):
    for count in (1, 2):
        jaxinfer.load(tiny, engine={"context_capacity": "64KiB"}).close()
        assert caplog.text.count("max_context is lowered") == count


@pytest.mark.parametrize("is_fast", [True, False])
def test_the_kernels_read_the_file_itself_unless_a_copy_is_faster(tiny_copy, monkeypatch, is_fast):
    expected, (file,) = logits(tiny_copy), packed_files(tiny_copy)
    monkeypatch.setattr(huge_pages, "is_as_fast_as_a_copy", lambda _: is_fast)
    with jaxinfer.load(tiny_copy) as llm:
        address = llm._processor.engine._loops[0]._runner._weights[0].unsafe_buffer_pointer()
        maps = Path("/proc/self/maps").read_text().splitlines()
        assert any(m.startswith(f"{address:x}-") and str(file) in m for m in maps) == is_fast
        assert (llm.logits(IDS) == expected).all()


def test_a_file_on_small_pages_is_not_as_fast_as_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(huge_pages, "_are_enabled", lambda: True)
    (path := tmp_path / "file").write_bytes(bytes(2**24))
    with path.open("rb") as file:
        (memory := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).madvise(
            mmap.MADV_NOHUGEPAGE
        )
    assert not (mapped := np.frombuffer(memory, np.uint8)).any()
    assert not huge_pages.is_as_fast_as_a_copy(mapped)


@pytest.mark.parametrize("damage", ["first", "middle", "checksum", "cut", "empty", "another"])
def test_damaged_packed_weights_never_answer(tiny_copy, scripted, reciter, caplog, damage):
    expected, (file,) = logits(tiny_copy), packed_files(tiny_copy)
    data = bytearray(whole := file.read_bytes())
    if (at := {"first": 0, "middle": len(data) // 2, "checksum": -1}.get(damage)) is not None:
        data[at] ^= 1
    elif damage == "another":  # of the same size, and whole
        logits(other := shutil.copytree(tiny_copy, tiny_copy.with_name("other")))
        data = packed_files(other)[0].read_bytes()
    else:
        del data[-8 * (damage == "cut") :]
    file.unlink()
    file.write_bytes(data)
    assert (logits(tiny_copy) == expected).all()
    assert "Packing the weights again" in caplog.text and file.read_bytes() == whole


def test_a_full_disk_costs_only_the_next_start(tiny_copy, llm, monkeypatch, caplog):
    assert not packed_files(tiny_copy)
    full = shutil.disk_usage(tiny_copy)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert (logits(tiny_copy, precision="exact") == llm.logits(IDS)).all()
    assert "will pack the weights again" in caplog.text and not packed_files(tiny_copy)


def test_a_checkpoint_keeps_one_layout_by_whatever_path(tiny, tmp_path, command):
    command("convert", tiny, tmp_path / "own")
    (tmp_path / "link").symlink_to("own")
    for name, kernels in [("own", "cpu"), ("link", "reference")]:
        jaxinfer.load(tmp_path / name, engine={"kernels": kernels}).close()
        assert len(packed_files(tmp_path / "own")) == 1
    assert packed_files(tmp_path / "link") == packed_files(tmp_path / "own")


def test_the_limit_evicts_only_what_can_be_made_again(hub, tiny, tmp_path, monkeypatch, command):
    def listed():
        return {Path(line.split()[0]).name for line in command("list")[1].splitlines()[1:]}

    local = [shutil.copytree(tiny, tmp_path / name) for name in ("here", "gone", "new")]
    for name in (*local[:2], "me/model", "me/model@v1"):
        jaxinfer.load(name).close()
    shutil.rmtree(local[1])
    next((tmp_path / "downloads").glob(f"*/snapshots/{'b' * 40}/model.safetensors")).unlink()
    (mine := tmp_path / "cache" / "models" / "notes").write_text("mine")
    for path in (tmp_path / "cache").rglob("*"):
        if "weights" not in path.parts:
            os.utime(path, (yesterday := path.stat().st_mtime - 86_400, yesterday))
    monkeypatch.setenv("JAXINFER_CACHE_LIMIT", "1KiB")
    jaxinfer.load(local[2]).close()
    assert listed() == {"gone", "model@v1", "new"} and mine.exists()
    assert len(list((tmp_path / "cache" / "packed").iterdir())) == 1
    monkeypatch.setenv("JAXINFER_CACHE_LIMIT", "much")
    assert "JAXINFER_CACHE_LIMIT is 'much'" in command("run", tiny, "hi")[2]


def test_what_is_outdated_goes_below_the_limit_too(
    tiny, cold_cache, tmp_path, command, monkeypatch
):
    command("convert", tiny, tmp_path / "own")
    jaxinfer.load(tmp_path / "own").close()
    (orphan,) = (cold_cache / "packed").iterdir()
    shutil.rmtree(tmp_path / "own")
    old, recent = sorted((cold_cache / "executables").iterdir(), key=os.path.getsize)[-2:]
    for path in (old, recent):
        shutil.copy(path, path.with_name(str(int(path == old)) * 32))
    os.utime(old := old.with_name("1" * 32), (0, 0))
    monkeypatch.setenv("JAXINFER_CACHE_LIMIT", "10MiB")
    jaxinfer.load(tiny).close()
    assert not orphan.exists() and not old.exists() and recent.with_name("0" * 32).exists()
