"""GPTQ, AWQ and compressed-tensors folders, against transformers on their dequantized weights."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.converters.conversion import read_source
from tests.models.test_families import assert_matches
from tests.support.onnx_files import build_onnx, onnxruntime_logits
from tests.support.oracle import load_oracle, oracle_logits, random_ids
from tests.support.tiny import edit_json, save_tiny

SIZES = {"hidden_size": 128, "intermediate_size": 192}


def words(codes, bits):
    """Along the last axis, lowest bits first."""
    shifted = codes.reshape(len(codes), -1, 32 // bits).astype("u4") << np.arange(0, 32, bits, "u4")
    return np.ascontiguousarray(shifted.sum(axis=2, dtype="u4")).view(np.int32)


def save_packed(folder, family="llama", **config):
    """Packs a tiny model's layers, and gives transformers with the values that they now have."""
    oracle, random = load_oracle(save_tiny(folder, family, **SIZES)), np.random.default_rng(0)
    tensors, bits = load_file(folder / "model.safetensors"), config["bits"]
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors.pop(name).shape
        groups = np.arange(columns) // (config["group_size"] % (columns + 1) or columns)
        groups = random.permutation(groups) if config.get("desc_act") else groups
        codes = random.integers(2**bits, size=(columns, rows))
        zeros = random.integers(-2, 3, size=(groups.max() + 1, rows)) + 2 ** (bits - 1)
        scales = (random.uniform(0.2, 0.5, zeros.shape) / 2**bits).astype(np.float16)
        values = (codes - zeros[groups]) * scales[groups].astype(np.float32)
        oracle.get_parameter(name).data = torch.tensor(values.T, dtype=torch.float32)
        if config["quant_method"] == "awq":
            order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
            parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
        else:
            parts = {
                "qweight": words(codes.T, bits).T.copy(),
                "qzeros": words(zeros - (config.get("checkpoint_format") != "gptq_v2"), bits),
                "g_idx": groups.astype(np.int32),
                "bias": np.zeros(rows, np.float16),
            }
        tensors |= {name.replace("weight", k): v for k, v in (parts | {"scales": scales}).items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return oracle


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
CASES = {
    "gptq, a short last group": GPTQ | {"group_size": 128},
    "gptq in activation order, fused": GPTQ | {"desc_act": True, "family": "phi3"},
    "gptq in activation order": GPTQ | {"desc_act": True},
    "gptq v2, 8 bits, whole rows": GPTQ
    | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "awq": AWQ,
}


@pytest.mark.parametrize("config", CASES.values(), ids=CASES)
def test_gptq_and_awq(tmp_path, config):
    assert_matches(tmp_path, save_packed(tmp_path, **config))


@pytest.mark.parametrize("config", [GPTQ, AWQ], ids=["gptq", "awq"])
def test_onnxruntime_genai_reads_those_files_as_the_same_model(tmp_path, config):
    """Which shows that the files above are laid out as others lay them out."""
    oracle, ids = save_packed(tmp_path / "source", **config), random_ids(50)
    graph = build_onnx(tmp_path / "source", tmp_path / "out", "int4") / "model.onnx"
    with jaxinfer.load(graph, engine={"precision": "exact"}) as llm:
        actual = llm.logits(ids)
    np.testing.assert_allclose(actual, onnxruntime_logits(graph, ids), atol=1e-3)
    ours, theirs = (dict(read_source(str(p)).read_tensors()) for p in (tmp_path / "source", graph))
    for name in (name for name in ours if "proj" in name):
        np.testing.assert_array_equal(ours[name].decode(), theirs[name].decode())
    assert np.corrcoef(actual.ravel(), oracle_logits(oracle, ids).ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("layout", "scheme"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        (
            "pack-quantized",
            {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
        ),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
    ],
)
def test_compressed_tensors(tmp_path, layout, scheme):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model, oracle = (load_oracle(save_tiny(tmp_path, "llama", **SIZES)) for _ in range(2))
    arguments = quantization.QuantizationArgs(**scheme)
    groups = {"all": quantization.QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            by_group = module.weight.data.reshape(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(by_group.amin(-1), by_group.amax(-1), arguments)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
            rounded = fake_quantize(module.weight.data, scale, zero, arguments)
            oracle.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    format = read_source(str(tmp_path)).tensors["layers.0.mlp.up_proj.weight"].format
    assert (format.bits, format.zero_points) == (arguments.num_bits, not arguments.symmetric)
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AWQ | {"version": "gemv"}, "awq's gemv layout"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq's marlin layout"),
        (GPTQ | {"bits": 2}, "has 2-bit weights"),
        (GPTQ | {"group_size": 8}, "in groups of 8"),
    ],
)
def test_other_layouts_are_named(tmp_path, config, message):
    save_packed(tmp_path, **config)
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(tmp_path)
