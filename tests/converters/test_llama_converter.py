"""GGUFs that llama.cpp's converter makes of tiny random models."""

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jaxinfer
from tests.models.test_families import CASES, assert_matches
from tests.support.oracle import load_oracle
from tests.support.tiny import as_mxfp4, edit_json, fill_vocabulary, save_tiny
from tests.support.towers import GEMMA3

# What the published configs have and the converter needs, but transformers no longer writes.
PUBLISHED = {
    "deepseek_v3": {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0},
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "phi3": {"original_max_position_embeddings": 512, "partial_rotary_factor": 0.75},
    "gpt2": {"n_ctx": 512},
    "lfm2": {"block_ff_dim": 96},
}
CONVERTED = """llama, llama3 rope, qwen2 yarn, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, phi3, gpt2,
    lfm2, gemma3, gemma4, gemma4 experts, mixtral, ministral3, smollm3, olmo3, granite,
    granitemoehybrid, nemotron_h, gpt_oss, deepseek_v3, glm4_moe_lite, glm4_moe, minimax_m2,
    lfm2_moe, qwen3_next"""
IN_CI = "gemma4", "deepseek_v3", "nemotron_h"


@pytest.mark.exhaustive(when=lambda case: case not in IN_CI)
@pytest.mark.parametrize("case", [case.strip() for case in CONVERTED.split(",")])
def test_logits_and_weights(tmp_path, llama_convert, case):
    family, config = ("gemma3_text", GEMMA3) if case == "gemma3" else CASES[case]
    folder = save_tiny(tmp_path / "model", family, **config)
    oracle, weights = load_oracle(folder), dict(jaxinfer.read_weights(folder))
    edit_json(folder / "config.json", **PUBLISHED.get(family, {}))
    fill_vocabulary(folder)
    flags = ["--no-mtp"] * family.startswith(("qwen3_5", "qwen3_next"))  # transformers saves none
    path = llama_convert(folder, tmp_path / "model.gguf", *flags)
    assert_matches(path, oracle)
    found = dict(jaxinfer.read_weights(path))
    assert found.keys() == weights.keys()
    for name, values in weights.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.exhaustive
def test_nemotron_without_experts(tmp_path, llama_convert):
    """The converter finds experts in any config that transformers has filled with its defaults."""
    config = CASES["nemotron_h"][1] | {"hybrid_override_pattern": "M-*M"}
    folder = save_tiny(tmp_path / "model", "nemotron_h", **config)
    oracle, published = load_oracle(folder), {"hybrid_override_pattern": "M-*M"}
    published |= {"model_type": "its_own_code", "num_hidden_layers": 4}
    removed = "num_experts_per_tok", "n_group", "topk_group", "layers_block_type"
    edit_json(folder / "config.json", *removed, **published)
    assert_matches(llama_convert(folder, tmp_path / "model.gguf"), oracle)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_fused_qkv(tmp_path, llama_convert, family):
    folder = save_tiny(tmp_path / "model", family)
    path = llama_convert(folder, tmp_path / "model.gguf", "--fuse-qkv")
    assert "blk.0.attn_qkv.weight" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    assert_matches(path, load_oracle(folder))


def test_mxfp4_from_both_formats(tmp_path, llama_convert):
    folder = save_tiny(tmp_path / "model", "gpt_oss", **CASES["gpt_oss"][1])
    oracle, tensors = load_oracle(folder), as_mxfp4(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    stacks = {name: its for name, its in oracle.state_dict().items() if its.ndim == 3}
    for name, stack in stacks.items():
        stack.copy_(
            convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
        )
    for source in folder, llama_convert(folder, tmp_path / "model.gguf"):
        assert_matches(source, oracle)
        found = dict(jaxinfer.read_weights(source))
        assert all((found[name] == stack.numpy()).all() for name, stack in stacks.items())
