"""FP8 and NVFP4 checkpoints, and `--quantize`."""

import copy
import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import FP8Linear

import jaxinfer
from jaxinfer.cli import main
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.safetensors.activations import declares_fp8_inputs
from jaxinfer.quant import NVFP4, Affine, Float8, Tensor
from jaxinfer.quant.quantize import quantize
from tests.models.test_families import assert_matches
from tests.support.kv import nearest
from tests.support.matrices import E2M1, E4M3
from tests.support.oracle import load_oracle
from tests.support.tiny import HYBRIDS, OTHERS, edit_json, save_tiny

# compressed-tensors' own presets, mixed in one model. The head and embeddings stay float.
PRESETS = {"NVFP4": "re:.*(gate|up)_proj", "FP8": "re:.*[qk]_proj", "FP8_DYNAMIC": "re:.*[vo]_proj"}
PRESETS["FP8_BLOCK"] = "re:.*down_proj"


@torch.no_grad()
def calibrate(module):
    """Sets a module's scales from its extremes, and gives the weights that they lead to."""
    weight, how, overall = module.weight, module.quantization_scheme.weights, None
    if how.strategy == "block":
        tiles = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    else:
        rows = {"tensor": 1}.get(how.strategy, len(weight))
        tiles = weight.reshape(rows, -1, how.group_size or weight.numel() // rows)
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(tiles.amin(2), tiles.amax(2), how, global_scale=overall)
    module.weight_scale.copy_(scale.reshape(module.weight_scale.shape))
    zero = zero.reshape(module.weight_scale.shape)
    return fake_quantize(weight, module.weight_scale, zero, how, global_scale=overall)


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    """A folder that compressed-tensors wrote, and the same model with its weights decoded."""
    folder = tmp_path_factory.mktemp("compressed")
    save_tiny(folder, "qwen2", hidden_size=256, intermediate_size=384)
    model, oracle = load_oracle(folder), load_oracle(folder)
    groups = {name: preset_name_to_scheme(name, [target]) for name, target in PRESETS.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            oracle.get_submodule(name).weight.data = calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path_factory.getbasetemp() / "weights")
    shutil.move(tmp_path_factory.getbasetemp() / "weights", folder / "model.safetensors")
    compressor.update_config(str(folder))
    return folder, oracle


def formats(folder):
    tensors = read_source(str(folder)).tensors
    return {
        tensors[f"layers.0.{name}_proj.weight"].format.name
        for name in ("mlp.up", "mlp.down", "self_attn.q")
    }


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_compressed_tensors_with_formats_mixed(compressed, kernels):
    folder, oracle = compressed
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    assert formats(folder) == {"nvfp4", "fp8-g128", "fp8"}
    assert_matches(folder, oracle, kernels=kernels)


def with_fp8_inputs(folder):
    tensors = read_source(str(folder)).tensors
    rounding = (n for n, t in tensors.items() if getattr(t.format, "fp8_inputs", False))
    return {name.split(".")[-2] for name in rounding}


ALL_FP8 = {"q_proj", "k_proj", "v_proj", "o_proj", "down_proj"}


def test_fp8_inputs_follow_the_group_that_compressed_tensors_picks(compressed, tmp_path):
    assert with_fp8_inputs(compressed[0]) == ALL_FP8
    folder = shutil.copytree(compressed[0], tmp_path / "mixed")
    targets = ["Linear"], ["re:.*[kv]_proj"], [f"model.layers.{n}.self_attn.k_proj" for n in (0, 1)]
    groups = [preset_name_to_scheme("FP8_DYNAMIC", its) for its in targets]
    groups[1].input_activations = None
    config = QuantizationConfig(config_groups=dict(zip("abc", groups, strict=True)))
    edit_json(folder / "config.json", quantization_config=config.model_dump(mode="json"))
    apply_quantization_config(model := copy.deepcopy(compressed[1]), config)
    schemes = {n: getattr(m, "quantization_scheme", None) for n, m in model.named_modules()}
    theirs = {n.split(".")[-1] for n, its in schemes.items() if its and its.input_activations}
    assert with_fp8_inputs(folder) == theirs & ALL_FP8 == ALL_FP8 - {"v_proj"}


MIXED = {"self_attn.q_proj": "FP8", "mlp.down_proj": "FP8_PB_WO", "mlp.up_proj": "NVFP4"}
MIXED = {f"model.layers.0.{name}": {"quant_algo": its} for name, its in MIXED.items()}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FineGrainedFP8Config().to_dict(), ALL_FP8),
        ({"quant_method": "fp8", "activation_scheme": "static"}, ALL_FP8),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, ALL_FP8),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, set()),
        ({"quant_method": "modelopt", "quantized_layers": MIXED}, {"q_proj"}),
        ({"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}}, ALL_FP8),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": 1, "b": {}}}, set()),
        (None, set()),
    ],
)
def test_other_declarations_of_fp8_inputs(modelopt, config, expected):
    edit_json(modelopt / "config.json", quantization_config=config)
    assert with_fp8_inputs(modelopt) == expected


def test_an_older_modelopt_declares_them_in_a_file_of_its_own(modelopt):
    edit_json(modelopt / "config.json", quantization_config=None)
    (modelopt / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert with_fp8_inputs(modelopt) == ALL_FP8


@pytest.mark.parametrize(
    "name", ["DeepSeek-V3", "MiniMax-M2.5", "Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4"]
)
def test_published_configs_declare_fp8_inputs(data, name):
    config = json.loads((data / "configs" / f"{name}.json").read_text())["quantization_config"]
    assert declares_fp8_inputs(config, "model.language_model.layers.3.self_attn.q_proj")


def test_a_checkpoint_keeps_the_declaration_and_opens_without_one(compressed, tmp_path, command):
    out = tmp_path / "out"
    assert command("convert", compressed[0], out)[0] == 0
    assert with_fp8_inputs(out) == ALL_FP8
    with jaxinfer.load(out) as llm:
        declared = llm.logits([*range(40)])
    manifest = out / "manifest.json"
    manifest.write_text(manifest.read_text().replace(',"fp8_inputs":true', ""))
    assert not with_fp8_inputs(out)
    with jaxinfer.load(out) as llm:
        np.testing.assert_array_equal(llm.logits([*range(40)]), declared)


@pytest.fixture
def modelopt(compressed, tmp_path):
    """The same weights under ModelOpt's names, with DeepSeek's name for block scales."""
    folder, tensors = shutil.copytree(compressed[0], tmp_path / "modelopt"), {}
    for name, tensor in load_file(compressed[0] / "model.safetensors").items():
        if name.endswith("weight_global_scale"):
            name, tensor = name.replace("global_scale", "scale_2"), 1 / tensor.reshape(())
        if name.endswith("0.mlp.down_proj.weight_scale"):
            tensor = tensor[:, None, :, None]
        name = name.replace("1.mlp.down_proj.weight_scale", "1.mlp.down_proj.weight_scale_inv")
        tensors[name.replace("_packed", "").replace("input_global", "input")] = tensor
    save_file(
        tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())},
        folder / "model.safetensors",
    )
    edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt"})
    return folder


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_experts_that_each_have_their_own_scales(tmp_path, kind):
    family, config = HYBRIDS["qwen3_moe"]
    plain = save_tiny(tmp_path / "plain", family, **config)
    packed, random = shutil.copytree(plain, tmp_path / "packed"), np.random.default_rng(0)
    values, stored = (load_file(plain / "model.safetensors") for _ in range(2))
    for name in (name for name in values if ".experts." in name):
        (rows, columns), factor = values[name].shape, torch.tensor(random.uniform(0.02, 0.06))
        if kind == "fp8":
            codes = (values[name] / factor).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale": factor.float()}
            values[name] = codes.float() * factor.float()
            continue
        codes = random.integers(16, size=(rows, columns), dtype=np.uint8)
        scales = torch.tensor(random.uniform(0.5, 2, (rows, columns // 16))).to(torch.float8_e4m3fn)
        stored[name] = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4)
        stored |= {f"{name}_scale": scales, f"{name}_scale_2": factor.float()}
        each = scales.float().repeat_interleave(16, 1) * factor
        values[name] = (torch.tensor(E2M1[codes]) * each).float()
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "modelopt"})
    assert_matches(packed, load_oracle(plain))


def test_fp8_as_mistral_publishes_it(tmp_path):
    """Each matrix has one scale, and one for its inputs, by the names of transformers' layer."""
    family, config = OTHERS["ministral3"]
    oracle = load_oracle(save_tiny(tmp_path, family, **config))
    stored = load_file(tmp_path / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in stored if "_proj" in name]:
        weight = oracle.get_submodule(name).weight.data
        layer = FP8Linear(*weight.shape[::-1], block_size=None, activation_scheme="static")
        layer.weight_scale_inv.data.fill_(scale := weight.abs().max() / 448)
        layer.weight.data = (weight / scale).to(torch.float8_e4m3fn)
        stored |= layer.state_dict(prefix=f"{name}.")
        weight.copy_(layer.weight.float() * scale)
    save_file(stored, tmp_path / "model.safetensors")
    stated = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(tmp_path / "config.json", quantization_config=stated)
    assert_matches(tmp_path, oracle)


def test_modelopt(modelopt, compressed):
    assert_matches(modelopt, compressed[1])


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("mlp.up_proj.weight_scale_2", None, "lacks its weight_scale_2"),
        ("mlp.down_proj.weight_scale_inv", torch.ones(5, 7), "not a supported way to scale"),
        ("mlp.up_proj.pre_quant_scale", torch.ones(256), "does not use, such as .*pre_quant_scale"),
    ],
)
def test_scales_that_cannot_be_honoured_are_named(modelopt, name, replacement, message):
    tensors = load_file(modelopt / "model.safetensors") | {f"model.layers.1.{name}": replacement}
    save_file(
        {n: t.clone() for n, t in tensors.items() if t is not None}, modelopt / "model.safetensors"
    )
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(modelopt)


def test_quantizing_loses_no_more_than_other_encoders():
    x = np.random.default_rng(0).standard_normal((300, 4096), np.float32)
    x[3] = 0

    def ours(format):
        return quantize(Tensor.of_floats(x), format).decode()

    scale = torch.tensor(np.abs(x).max(axis=1, keepdims=True) / 448).clamp(min=1e-30)
    np.testing.assert_array_equal(
        ours(Float8()), (torch.tensor(x) / scale).to(torch.float8_e4m3fn).float() * scale
    )

    groups, overall = x.reshape(300, -1, 16).astype(np.float64), np.abs(x).max() / (6 * 448)
    scales = nearest(E4M3, np.abs(groups).max(axis=2, keepdims=True) / 6 / overall) * overall
    expected = (nearest(E2M1, groups / np.where(scales, scales, 1)) * scales).reshape(x.shape)
    searched, plain = (
        np.square(its - x).reshape(-1, 16).sum(axis=1) for its in (ours(NVFP4()), expected)
    )
    assert (searched <= plain * (1 + 1e-5)).all()
    assert searched.sum() < 0.8 * plain.sum()

    for bits in 4, 5, 8:
        kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
        theirs = gguf.dequantize(gguf.quantize(x, kind), kind)
        assert np.linalg.norm(ours(Affine(bits, 32)) - x) <= 0.96 * np.linalg.norm(theirs - x)


@pytest.mark.parametrize(
    ("packing", "bits"),
    [("fp8", 8.6), ("nvfp4", 5.1), ("int8", 8.5), ("int6", 6.5), ("int5", 5.5), ("int4", 4.5)],
)
def test_convert_quantizes(tiny, llm, tmp_path, packing, bits):
    with pytest.raises(SystemExit) as exited:
        main(["convert", str(tiny), str(tmp_path / "out"), "--quantize", packing])
    assert exited.value.code == 0
    weight = dict(read_source(str(tmp_path / "out")).read_tensors())["layers.0.mlp.up_proj.weight"]
    assert 8 * sum(part.nbytes for part in weight.parts.values()) <= bits * np.prod(weight.shape)
    with jaxinfer.load(tmp_path / "out") as packed:
        assert np.corrcoef(packed.logits([1, 2]).ravel(), llm.logits([1, 2]).ravel())[0, 1] > 0.9
    with pytest.raises(jaxinfer.Error, match="quantized already"):
        jaxinfer.load(tmp_path / "out", model={"quantize": "int4"})
