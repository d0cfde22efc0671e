"""Any source's values, against the safetensors that transformers saved."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import jaxinfer
from jaxinfer.config.schema import Model
from jaxinfer.converters.conversion import convert
from tests.support.gguf_files import Type, llama_quantize, save_gguf
from tests.support.onnx_files import build_onnx
from tests.support.oracle import load_oracle, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, save_tiny

IDS, EXACT = random_ids(20), {"precision": "exact"}
KINDS = HYBRIDS | {name: (name, {}) for name in ("gpt2", "phi3", "qwen2")}
KINDS |= {name: FLAGSHIPS[name] for name in ("gemma4", "glm5_next")}


def assert_same(found, expected):
    found = dict(found)
    assert {n: x.shape for n, x in found.items()} == {n: x.shape for n, x in expected.items()}
    for name, values in found.items():
        assert values.dtype == np.float32
        np.testing.assert_allclose(values, expected[name], rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("family", KINDS)
def test_a_checkpoint_gives_back_the_safetensors(tmp_path, family):
    folder = save_tiny(tmp_path / "model", KINDS[family][0], **KINDS[family][1])
    assert_same(jaxinfer.read_weights(folder), stored := load_file(folder / "model.safetensors"))
    convert(Model(str(folder)), tmp_path / "checkpoint")
    text = {n.replace("language_model.", ""): x for n, x in stored.items() if "visual." not in n}
    text |= {
        n: x.ravel() for n, x in text.items() if n.endswith("_ape")
    }  # a checkpoint has it flat
    assert_same(jaxinfer.read_weights(tmp_path / "checkpoint"), text)


def test_an_onnx_model_gives_them_back(tiny, tmp_path):
    onnx = build_onnx(tiny, tmp_path / "onnx", "fp32")
    assert_same(jaxinfer.read_weights(onnx), load_file(tiny / "model.safetensors"))


@pytest.mark.needs("llama-quantize")
def test_k_quants_go_through_plain_orbax_and_back(tmp_path, command):
    folder = save_tiny(tmp_path / "model", "llama", hidden_size=256, intermediate_size=256)
    llama_quantize(
        save_gguf(folder, tmp_path / "f.gguf", Type.F16), gguf := tmp_path / "k.gguf", "Q4_K_M"
    )
    out = tmp_path / "plain"
    assert command("convert", gguf, out, "--plain")[0] == 0
    weights = ocp.StandardCheckpointer().restore(out)
    assert_same(weights, {n: x.numpy() for n, x in load_oracle(gguf).state_dict().items()})
    status, _, error = command("convert", gguf, out, "--plain")
    assert status == 2 and "already exists" in error
    with jaxinfer.load(gguf, engine=EXACT) as packed:
        with pytest.raises(jaxinfer.Error, match=r"int4-g32x8.*cannot encode"):
            packed.update_weights(weights)
        with jaxinfer.load(gguf, weights=weights, engine=EXACT) as plain:
            plain.update_weights(weights)
            np.testing.assert_allclose(plain.logits(IDS), packed.logits(IDS), atol=1e-3)
