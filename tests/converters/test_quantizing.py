"""`convert --bits` and `--calibrate`."""

import re
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxinfer
from jaxinfer.checkpoint.writer import write_checkpoint
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.quantizing.budget import Rung, allocate
from jaxinfer.converters.quantizing.layerwise import Layerwise, Products
from jaxinfer.converters.quantizing.quantizer import Quantizer
from jaxinfer.converters.quantizing.sensitivity import measure_fisher
from jaxinfer.loader.quantizing import Recipe
from tests.support.oracle import kl_divergence, load_oracle, oracle_logits, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, OTHERS, save_tiny

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "saw", "two", "birds", "Zürich"]
FAMILIES = {"llama": ("llama", {}), "gpt2": ("gpt2", {})} | HYBRIDS | FLAGSHIPS
FAMILIES |= {name: OTHERS[name] for name in ("gpt_oss", "deepseek_v3", "nemotron_h")}
del FAMILIES["qwen4_exp"]  # which has n-gram tables


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "text.txt"
    path.write_text(prose(300).replace(" a ", "\r\n"), "utf-8-sig")
    return path


def values_of(folder):
    return {name: tensor.decode() for name, tensor in read_source(str(folder)).read_tensors()}


def printed_kl(out):
    return float(re.search(r"^KL +(\S+) from the source", out, re.MULTILINE)[1])


@pytest.mark.parametrize("bits", [3.3, 4.8, 7])
def test_bits_are_met(tiny, command, tmp_path, bits):
    status, out, _ = command("convert", tiny, tmp_path / "out", "--bits", bits)
    tensors = [tensor for _, tensor in read_source(str(tmp_path / "out")).read_tensors()]
    size = sum(part.nbytes for tensor in tensors for part in tensor.parts.values())
    actual = 8 * size / sum(np.prod(tensor.shape) for tensor in tensors)
    assert status == 0
    assert bits - 0.05 < actual <= bits
    assert f"at {actual:.2f} bits per weight" in out
    assert "KL" not in out


def test_a_matrix_that_hardly_matters_gives_its_bits_to_others(tiny, command, tmp_path):
    weights = load_file(shutil.copytree(tiny, tmp_path / "source") / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e-3
    save_file(weights, tmp_path / "source" / "model.safetensors")
    assert command("convert", tmp_path / "source", tmp_path / "out", "--bits", 5)[0] == 0
    tensors = read_source(str(tmp_path / "out")).tensors
    assert tensors["layers.0.mlp.up_proj.weight"].format.bits == 2
    assert tensors["layers.1.mlp.up_proj.weight"].format.bits >= 4


def test_bytes_that_a_large_step_leaves_go_to_small_ones():
    ladders = {
        "large": [Rung("a", 0, 100), Rung("b", 10, 50), Rung("c", 20, 20)],
        "small": [Rung("a", 0, 2), Rung("b", 2, 1), Rung("c", 4, 0.5)],
    }
    assert allocate(ladders, 13) == {"large": "b", "small": "b"}
    assert allocate(ladders, 20) == {"large": "c", "small": "a"}


@pytest.mark.exhaustive(when=lambda how: "nvfp4" not in how)
@pytest.mark.parametrize("how", ["--bits 4.5", "--quantize nvfp4", "--quantize int3"])
def test_calibrating_loses_less_on_another_text(tiny, command, text, tmp_path, how):
    (other := tmp_path / "other.txt").write_text(prose(200, seed=1)[:512])
    flags = [*how.split(), "--text", other]
    _, plain, _ = command("convert", tiny, tmp_path / "plain", *flags)
    _, calibrated, _ = command("convert", tiny, tmp_path / "out", *flags, "--calibrate", text)
    assert printed_kl(calibrated) < 0.7 * printed_kl(plain)


@pytest.mark.exhaustive
def test_the_printed_kl_is_that_of_the_engine_from_transformers(tiny, command, tmp_path):
    (text := tmp_path / "text.txt").write_text(prose(30))
    _, out, _ = command("convert", tiny, tmp_path / "out", "--bits", 4.5, "--text", text)
    (window,) = Recipe(None, None, 1, text.read_text()).windows(read_source(str(tiny)))[1]
    with jaxinfer.load(tmp_path / "out", engine={"precision": "exact"}) as llm:
        kl = kl_divergence(oracle_logits(load_oracle(tiny), window[:-1]), llm.logits(window[:-1]))
    assert printed_kl(out) == pytest.approx(kl.mean(), rel=0.01)


def test_the_result_is_the_same_twice(tiny, command, text, tmp_path):
    for out in "ab":
        _, printed, _ = command("convert", tiny, tmp_path / out, "--bits=4.5", "--calibrate", text)
    assert f"tokens held out from {text}" in printed
    np.testing.assert_equal(values_of(tmp_path / "a"), values_of(tmp_path / "b"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_windows_come_from_all_of_a_long_text_and_none_is_measured_on(tiny):
    bundle, text = read_source(str(tiny)), "".join(letter * 100_000 for letter in "abcdefgh")
    calibration, measured = Recipe(None, text, 2048, None).windows(bundle)
    assert [len(window) for window in calibration] == [513] * 4
    assert len({window[-1] for window in calibration + measured[:1]}) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bits 1.5", r"--bits must be at least 2\.\d+ for"),
        ("--bits nan", "--bits must be above 0"),
        ("--bits 0", "--bits must be above 0"),
        ("--bits 4 --quantize int4", "cannot go with --quantize"),
        ("--bits 4 --plain", "--plain cannot go with"),
        ("--calibrate short", "--calibrate needs --bits or --quantize"),
        ("--bits 4 --calibration-tokens 99", "needs --calibrate"),
        ("--bits 4 --calibrate absent", "cannot read absent"),
        ("--bits 4 --calibrate binary", "cannot read binary as UTF-8"),
        ("--bits 4 --calibrate short", "--calibrate needs at least 32 tokens, and got 2"),
        ("--bits 4 --text empty", "--text needs at least 32 tokens, and got 0"),
    ],
)
def test_mistakes_are_named(tiny, command, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for name, content in {"short": b"Hi", "empty": b"", "binary": b"\xff\xfe\0"}.items():
        (tmp_path / name).write_bytes(content)
    status, _, error = command("convert", tiny, "out", *flags.split())
    assert status == 2
    assert re.search(message, error)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        ("lm_head.weight", np.nan, "--quantize int4"),
        ("lm_head.weight", np.nan, "--quantize nvfp4"),
        ("lm_head.weight", 1e9, "--quantize int5"),
        ("model.layers.0.self_attn.q_proj.weight", np.inf, "--quantize nvfp4 --calibrate {}"),
    ],
)
def test_a_weight_that_no_scale_holds_is_named(tiny_copy, command, text, name, value, flags):
    weights, out = load_file(tiny_copy / "model.safetensors"), tiny_copy.with_name("out")
    weights[name][-1, 5] = value
    save_file(weights, tiny_copy / "model.safetensors")
    status, _, error = command("convert", tiny_copy, out, *flags.format(text).split())
    assert status == 2
    assert f"{name.removeprefix('model.')} cannot be quantized" in error
    assert f"a value of {value:g}" in error
    assert not out.exists()


def test_calibrating_needs_room_for_two_copies_before_it_begins(
    tiny, command, text, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * 2**10))
    flags = "--quantize", "int4"
    assert command("convert", tiny, tmp_path / "rounded", *flags)[0] == 0
    status, _, error = command("convert", tiny, tmp_path / "out", *flags, "--calibrate", text)
    assert status == 2
    assert "needs 139.3 KiB, and its disk has 100 KiB free" in error


def test_a_model_that_cannot_be_run_is_sized_but_not_calibrated(command, text, tmp_path, caplog):
    source = save_tiny(
        tmp_path / "source", *FLAGSHIPS["qwen4_exp"][:1], **FLAGSHIPS["qwen4_exp"][1]
    )
    status, _, error = command("convert", source, tmp_path / "out", "--bits=6", "--calibrate", text)
    assert status == 2
    assert "cannot be calibrated or measured, as it has n-gram tables" in error
    status, out, _ = command("convert", source, tmp_path / "out", "--bits=6")
    assert re.search(r"at (5\.9\d|6\.00) bits", out)
    assert "is not measured" in caplog.text


@pytest.mark.exhaustive
def test_sensitivity_is_the_squared_gradient_that_torch_finds(tiny):
    ids, oracle = random_ids(50), load_oracle(tiny)
    logits = oracle(torch.tensor([ids])).logits[0]
    drawn = jax.random.categorical(jax.random.key(0), logits.detach().numpy()).tolist()
    torch.nn.functional.cross_entropy(logits, torch.tensor(drawn), reduction="sum").backward()
    found = measure_fisher(read_source(str(tiny)), [ids])
    for name, weight in oracle.named_parameters():
        if "_proj.weight" in name:
            ours, squares = found[name.removeprefix("model.")], weight.grad.numpy() ** 2 / len(ids)
            np.testing.assert_allclose(ours.rows, squares.sum(axis=1), rtol=2e-3)
            np.testing.assert_allclose(ours.columns, squares.sum(axis=0), rtol=2e-3)


def test_memory_does_not_grow_with_depth(tmp_path):
    class Watching(Products):
        def run_layer(self, layer, x):
            held.append(sum(array.nbytes for array in jax.live_arrays()))
            return layer(x)

    held, bundle = [], read_source(str(save_tiny(tmp_path, "llama", num_hidden_layers=5)))
    Layerwise(bundle).hidden(Watching(bundle), [random_ids(50)], lambda _: None)
    assert held[-1] <= held[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_runs_as_in_transformers_and_gains_from_calibration(tmp_path, name):
    folder = save_tiny(tmp_path / "source", FAMILIES[name][0], **FAMILIES[name][1])
    bundle, oracle = read_source(str(folder)), load_oracle(folder)
    *calibration, unseen = (random_ids(100, 12, seed) for seed in range(5))
    expected = oracle_logits(oracle, unseen)

    def logits(bundle):
        windows = [*calibration[:3], unseen]
        return list(Layerwise(bundle).logits(bundle, windows, lambda _: None))[-1]

    def kl(windows):
        write_checkpoint(Quantizer(bundle, windows, tmp_path).to_bits(6), out, lambda _: None)
        found = kl_divergence(expected, logits(read_source(str(out)))).mean()
        shutil.rmtree(out)
        return found

    out = tmp_path / "out"
    np.testing.assert_allclose(logits(bundle), expected, atol=1e-3)
    assert kl(calibration) < kl([])
