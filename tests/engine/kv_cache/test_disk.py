"""Contexts that outlive their model. Expected logprobs are those of transformers and PEFT."""

import errno
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxinfer
from jaxinfer.frontend import blocking
from jaxinfer.platform import file_store
from jaxinfer.platform.file_store import stored_files
from tests.engine.kv_cache.test_prefix_cache import ASKED, ENGINE, MODELS, A, B, P, assert_cold
from tests.frontend.test_updates import Q, arrays_of, trained
from tests.support.adapters import save_adapter
from tests.support.oracle import random_ids
from tests.support.tiny import save_tiny
from tests.support.vision import picture

exhaustive = pytest.mark.exhaustive


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk" / "contexts"


@pytest.fixture
def load(disk):
    def load(model, /, engine=None, **sections):
        cache = {"disk_capacity": "1GiB", "disk_path": disk.parent}
        cache |= sections.pop("context_cache", {})
        return jaxinfer.load(model, engine=ENGINE | (engine or {}), context_cache=cache, **sections)

    return load


def cached(llm, model, prompt=P + A, **options):
    return assert_cold(model, prompt, llm.generate(prompt, **ASKED, **options))


def files_in(disk):
    """From the first page on."""
    return [path for path, _ in sorted(stored_files(disk), key=lambda its: -its[1].st_mtime_ns)]


@exhaustive(when=lambda name: name not in ("llama", "qwen3_5"))
@pytest.mark.parametrize("name", MODELS)
def test_a_context_comes_back_after_a_restart(name, load, tmp_path):
    model = save_tiny(tmp_path / name, MODELS[name][0], **MODELS[name][1])
    with load(model) as llm:
        reply = llm.generate(P + A, **ASKED).token_ids
    for prompt, length in [(P + A, 179), (P + A + reply + B, 191)]:
        with load(model) as llm:
            assert cached(llm, model, prompt) == length
            assert llm._processor.engine.usage.disk_restored


def test_it_is_off_by_default_and_private_when_on(tiny, load, disk, cache):
    with jaxinfer.load(tiny, engine=ENGINE) as llm:
        llm.generate(P, **ASKED)
    assert not (cache / "contexts").exists()
    disk.mkdir(0o755, parents=True)
    with load(tiny) as llm:
        llm.generate(P, **ASKED)
    assert {stat.S_IMODE(p.stat().st_mode) for p in [disk, *disk.rglob("*")]} == {0o700, 0o600}


def test_salts_stay_apart_and_a_sleep_loses_nothing(tiny, load):
    with load(tiny) as llm:
        assert cached(llm, tiny, cache_salt="a") == 0
        llm.sleep()
        llm.wake()
        assert [cached(llm, tiny, cache_salt=salt) for salt in ("b", "", "a")] == [0, 0, 179]


@exhaustive
@pytest.mark.parametrize(
    ("engine", "length"),
    [
        ({"max_context": 400, "context_capacity": "8MiB"}, 179),
        ({"kv_dtype": "bf16"}, 0),
        ({"kernels": "reference"}, 0),
        ({"precision": "fast", "kv_dtype": "float32"}, 0),
    ],
    ids=str,
)
def test_only_settings_that_change_a_page_lose_it(tiny, load, engine, length):
    with load(tiny) as llm:
        llm.generate(P + A, **ASKED)
    with load(tiny, engine) as llm:
        assert llm.generate(P + A, **ASKED).usage.cached_tokens == length


def test_it_goes_by_the_weights(tiny, load, tmp_path):
    moved, other = trained(tiny, later := tmp_path / "later", only=[Q]), tmp_path / "other"
    for length in (0, 179):
        with load(tiny) as llm:
            assert cached(llm, tiny) == length
            llm.update_weights(moved)
            assert cached(llm, later) == length
    with load(tiny) as llm:
        llm.update_weights(trained(tiny, other))
        assert cached(llm, other) == 0
    for model, length in [(later, 0), (other, 0), (later, 179)]:
        with load(tiny, weights=arrays_of(model)) as llm:
            assert cached(llm, model) == length


def test_files_that_were_replaced_are_other_weights(tiny_copy, load, tmp_path):
    with load(tiny_copy) as llm:
        llm.generate(P + A, **ASKED)
    trained(tiny_copy, later := tmp_path / "later")
    shutil.copy(later / "model.safetensors", tiny_copy)
    with load(tiny_copy) as llm:
        assert cached(llm, later) == 0


def test_an_adapter_goes_by_its_weights_and_not_its_name(tiny, load, tmp_path):
    for seed in (0, 1):
        save_adapter(tiny, tmp_path / str(seed), seed).merge_and_unload().save_pretrained(
            tmp_path / f"merged{seed}"
        )
    first, second = tmp_path / "merged0", tmp_path / "merged1"
    with load(tiny, adapters={"a": tmp_path / "0"}) as llm:
        assert cached(llm, first, adapter="a") == 0
        early = llm._prepare(P + A, ASKED | {"adapter": "a", "cache_salt": "early"})
        llm.update_weights(load_file(tmp_path / "1" / "adapter_model.safetensors"), adapter="a")
        assert cached(llm, second, adapter="a") == 0
        assert assert_cold(second, P + A, *blocking.complete(llm._processor, [early])) == 0
    with load(tiny, adapters={"renamed": tmp_path / "0"}) as llm:
        assert cached(llm, first, adapter="renamed") == 179
        assert cached(llm, first, adapter="renamed", cache_salt="early") == 0
        assert cached(llm, tiny) == 0


@exhaustive
def test_pictures_come_back_and_are_told_apart(seeing, load):
    def ask(llm, image):
        out = llm.generate("Describe it. " * 9, images=image, **ASKED)
        return out.usage.cached_tokens, [step.logprob for step in out.logprobs]

    one, other = picture(120, 150), picture(120, 150).rotate(180)
    with load(seeing["qwen3_vl"], model={"vision": True}) as llm:
        _, cold = ask(llm, one)
    with load(seeing["qwen3_vl"], model={"vision": True}) as llm:
        (missed, _), (hit, warm) = ask(llm, other), ask(llm, one)
    assert missed < 64 < hit
    np.testing.assert_allclose(warm, cold, atol=1e-3)


@exhaustive
@pytest.mark.parametrize("parallel", [{"tp": 2, "pp": 2}, {"adp": 2}, {"dp": 2}], ids=str)
def test_with_several_ranks(load, tmp_path, parallel):
    model = save_tiny(tmp_path / "model", MODELS["qwen3_5"][0], **MODELS["qwen3_5"][1])
    prompts = [random_ids(150, seed=n) for n in (1, 2)]
    for order, length in [(prompts, 0), (prompts[::-1], 149)]:  # so each goes to the other group
        with load(model, distributed={"parallel": parallel}) as llm:
            outs = llm.generate_batch(order, **ASKED)
        assert [assert_cold(model, *pair) for pair in zip(order, outs, strict=True)] == [length] * 2
    with load(model) as llm:
        assert cached(llm, model, prompts[0]) == (149 if "dp" in parallel else 0)


@exhaustive
def test_the_state_after_drafts(load, tmp_path):
    model = save_tiny(tmp_path / "model", MODELS["qwen3_5"][0], **MODELS["qwen3_5"][1])
    drafting = {"backend": "ngram", "draft_tokens": 4}
    with load(model, speculative=drafting) as llm:
        out = llm.generate(A * 4, **ASKED | {"max_tokens": 60})
    with load(model, speculative=drafting) as llm:
        assert cached(llm, model, A * 4 + out.token_ids + B) == 179


def flipped(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flipped,
        lambda path: os.truncate(path, 100),
        lambda path: shutil.copy(files_in(path.parent.parent)[0], path),
        lambda path: path.chmod(0o666),
    ],
    ids=["flipped", "cut", "swapped", "writable"],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(tiny, load, disk, damage, caplog):
    with load(tiny) as llm:
        llm.generate(P + A, **ASKED)
    damage(files_in(disk)[1])
    for length, errors in [(64, 1), (179, 0)]:
        with load(tiny) as llm:
            assert (cached(llm, tiny), llm._processor.engine.usage.disk_errors) == (length, errors)
    assert caplog.text.count("Going without a file") == 1


def test_a_full_disk_costs_only_a_miss(tiny, load, disk, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, load(tiny) as llm:
        patch.setattr(file_store, "write_whole", fail)
        assert [cached(llm, tiny) for _ in range(2)] == [0, 179]
    assert caplog.text.count("No space left") == 1
    with load(tiny) as llm:
        assert cached(llm, tiny) == 0


@exhaustive
def test_a_process_that_exits_keeps_all_and_one_that_is_killed_what_it_wrote(tiny, load, disk):
    cache = {"disk_capacity": "1GiB", "disk_path": str(disk.parent)}
    run = f"import jaxinfer; llm = jaxinfer.load({str(tiny)!r}, engine={ENGINE}, "
    run += f"context_cache={cache}); llm.generate({P + A}, max_tokens=1)"
    kill = "import os, pathlib; real = pathlib.Path.replace; left = iter([1])\n"
    kill += "pathlib.Path.replace = lambda a, b: real(a, b) if 'contexts' not in b.parts "
    kill += "or next(left, 0) else os.kill(os.getpid(), 9)\n"
    for script, status, length in [(kill + run, -9, 64), (run, 0, 179)]:
        shutil.rmtree(disk, ignore_errors=True)
        assert subprocess.run([sys.executable, "-c", script]).returncode == status
        assert len(list(disk.glob("*/.*"))) == bool(status)
        with load(tiny) as llm:
            assert cached(llm, tiny) == length
        assert not list(disk.glob("*/.*"))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"context_cache": {"prefix_reuse": False}}, "needs context_cache.prefix_reuse"),
        ({"context_cache": {"disk_capacity": "1KiB"}}, "disk_capacity must be more than"),
        ({"context_cache": {"disk_path": __file__}}, "disk_path: cannot use .* Not a directory"),
        ({"distributed": {"nodes": [{"id": 0}]}}, "needs all ranks in this process"),
    ],
)
def test_settings_that_cannot_act_are_refused(tiny, load, sections, message):
    with pytest.raises(jaxinfer.Error, match=message):
        load(tiny, **sections)


def test_the_cache_command_lists_and_clears_it(tiny, cache, command):
    with jaxinfer.load(tiny, engine=ENGINE, context_cache={"disk_capacity": "1GiB"}) as llm:
        llm.generate(P, **ASKED)
    (notes := cache / "contexts" / "notes.txt").write_text("not ours")
    assert "3 files" in command("cache", "list")[1]
    assert "Removed 3 files" in command("cache", "prune", "--contexts")[1]
    assert (files_in(cache / "contexts"), notes.exists()) == ([], True)
    shutil.rmtree(cache / "contexts")
