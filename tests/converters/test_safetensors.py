import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from tokenizers.processors import TemplateProcessing

import jaxinfer
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters.conversion import convert, read_source
from jaxinfer.converters.safetensors.shards import Stored, list_tensors
from tests.models.test_families import assert_matches
from tests.support.oracle import load_oracle
from tests.support.tiny import (
    BOS,
    EOS,
    FLAGSHIPS,
    HYBRIDS,
    TEMPLATE,
    byte_tokenizer,
    edit_json,
    save_tiny,
)
from tests.support.vision import save_seeing


def test_values_are_unchanged(tmp_path):
    folder = save_tiny(tmp_path / "source", "qwen2", dtype=torch.bfloat16)
    convert(Model(str(folder)), tmp_path / "out")
    converted = dict(read_checkpoint(tmp_path / "out").read_tensors())
    for name, expected in load_file(folder / "model.safetensors").items():
        values = converted.pop(name.removeprefix("model.")).parts["values"]
        assert values.dtype == jnp.bfloat16
        assert values.tobytes() == expected.view(torch.int16).numpy().tobytes()
    assert not converted


def test_generation_defaults_are_read(tiny_copy):
    path = tiny_copy / "generation_config.json"
    edit_json(path, eos_token_id=[EOS, 5], do_sample=True, temperature=0.6, top_p=0.9)
    defaults = read_source(str(tiny_copy)).info.generation
    assert (defaults.eos_token_ids, defaults.temperature, defaults.top_p) == ((EOS, 5), 0.6, 0.9)


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE])
def test_a_prompt_gets_exactly_one_bos(tiny_copy, llm, template):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    (tiny_copy / "chat_template.jinja").write_text(template)
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as with_bos:
        assert with_bos.tokenizer.encode("hi") == llm.tokenizer.encode("hi")
        for chat in (True, False):
            ours, plain = (m.generate("hi", chat=chat, max_tokens=1) for m in (with_bos, llm))
            assert ours.usage.prompt_tokens == plain.usage.prompt_tokens + 1


def test_files_with_a_bom_and_crlf_are_read(tiny, tiny_copy):
    for path in tiny_copy.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_source(str(tiny_copy)).info.config == read_source(str(tiny)).info.config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "xlnet"}, "architecture 'xlnet' is not supported; jaxinfer runs llama"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
        ({"intermediate_size": 128}, r"has shape \(96, 64\), but the config implies \(128, 64\)"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "invented"}}, "invented"),
        ({"num_key_value_heads": 3}, "no multiple of num_key_value_heads"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(tiny_copy)


@pytest.mark.parametrize(
    ("file", "size", "message"),
    [
        ("model.safetensors", 20_000, "model.safetensors is truncated"),
        ("model.safetensors", None, "has no .safetensors weights"),
        ("config.json", 50, "config.json is not valid JSON"),
        ("config.json", None, "cannot read .*config.json"),
        ("tokenizer.json", 50, "tokenizer.json is not valid"),
    ],
)
def test_a_missing_or_truncated_file_is_named(tiny_copy, file, size, message):
    kept = (tiny_copy / file).read_bytes()[:size]
    (tiny_copy / file).unlink()
    if size:
        (tiny_copy / file).write_bytes(kept)
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(tiny_copy)


def test_a_missing_shard_is_named(tmp_path):
    shard = min(save_tiny(tmp_path, "llama", shard_size="100KB").glob("model-*"))
    shard.unlink()
    with pytest.raises(jaxinfer.Error, match=f"shard {shard.name}"):
        jaxinfer.load(tmp_path)


def test_a_named_file_is_the_one_that_is_read(tiny_copy):
    tensors = load_file(tiny_copy / "model.safetensors")
    save_file(
        {name: 2 * tensor for name, tensor in tensors.items()}, tiny_copy / "tuned.safetensors"
    )
    tuned = dict(read_source(str(tiny_copy / "tuned.safetensors")).read_tensors())
    assert (tuned["norm.weight"].decode() == 2 * tensors["model.norm.weight"].numpy()).all()
    (tiny_copy / "model.safetensors").rename(tiny_copy / "base.safetensors")
    with pytest.raises(jaxinfer.Error, match=r"base.safetensors and .*tuned.safetensors both hold"):
        jaxinfer.load(tiny_copy)


def test_a_closing_token_ends_bare_text(tiny_copy, llm):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    expected = llm.generate(tokenizer.encode("hi").ids, max_tokens=4, cache_salt="cold")
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as closed:
        out = closed.generate("hi", chat=False, max_tokens=4)
    assert (out.token_ids, out.usage) == (expected.token_ids, expected.usage)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_tied_model_of_which_save_model_kept_only_the_head(tmp_path, family):
    model = load_oracle(save_tiny(tmp_path, family, tie_word_embeddings=True))
    expected = values_of(tmp_path)
    save_model(model, tmp_path / "model.safetensors")
    assert "lm_head.weight" in load_file(tmp_path / "model.safetensors")
    np.testing.assert_equal(values_of(tmp_path), expected)


def values_of(folder):
    return {name: tensor.decode() for name, tensor in read_source(str(folder)).read_tensors()}


@pytest.mark.parametrize("family", ["gpt2", *HYBRIDS, *FLAGSHIPS, "qwen3_vl", "qwen2_5_vl"])
def test_every_tensor_that_transformers_saves_is_read(tmp_path, monkeypatch, family):
    model_type, sizes = (HYBRIDS | FLAGSHIPS).get(family, (family, {}))
    save_seeing(tmp_path, family) if "vl" in family else save_tiny(tmp_path, model_type, **sizes)
    unread, read = set(list_tensors(tmp_path)), Stored.read
    monkeypatch.setattr(Stored, "read", lambda stored: unread.discard(stored.name) or read(stored))
    values_of(tmp_path)
    assert not {name for name in unread if not (family == "glm5_next" and "visual." in name)}


def export_for_mlx(folder):
    """With the changes that mlx-lm makes when it loads a model, and keeps when it saves one."""
    tensors, exported = load_file(folder / "model.safetensors"), {}
    shifted = "layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight"
    for name, tensor in tensors.items():
        if "conv" in name and tensor.ndim == 3:
            tensor = tensor.movedim(2, 1)
        elif name.endswith(shifted) and any("linear_attn" in n for n in tensors):
            tensor = tensor + 1
        elif ".experts.0." in name:
            tensor = torch.stack([tensors[name.replace("ts.0.", f"ts.{n}.")] for n in range(8)])
        if ".experts." not in (name := name.replace("experts.0", "switch_mlp")):
            exported[f"language_model.{name}"] = tensor.contiguous()
    save_file(exported, folder / "model.safetensors", {"format": "mlx"})


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "lfm2"])
def test_an_mlx_export_gives_the_same_weights(tmp_path, family):
    expected = values_of(save_tiny(tmp_path, HYBRIDS[family][0], **HYBRIDS[family][1]))
    export_for_mlx(tmp_path)
    np.testing.assert_equal(values_of(tmp_path), expected)


def test_an_mlx_export_whose_changes_are_unknown_is_refused(tmp_path):
    export_for_mlx(save_tiny(tmp_path, FLAGSHIPS["qwen4_exp"][0], **FLAGSHIPS["qwen4_exp"][1]))
    with pytest.raises(jaxinfer.Error, match=r"conv1d.weight is laid out for MLX"):
        read_source(str(tmp_path))


@pytest.mark.parametrize(
    ("inner", "block"), [(320, (128, 128)), (200, (128, 128)), (320, (32, 96))]
)
def test_fp8_blocks_that_do_not_divide_a_matrix(tmp_path, inner, block):
    plain = save_tiny(tmp_path / "plain", "llama", hidden_size=128, intermediate_size=inner)
    packed = shutil.copytree(plain, tmp_path / "packed")
    values, stored = (load_file(plain / "model.safetensors") for _ in range(2))
    for name in (name for name in values if ".mlp." in name):
        rows, columns = (
            torch.arange(n) // b for n, b in zip(values[name].shape, block, strict=True)
        )
        scales = 0.01 + 0.01 * torch.rand(rows[-1] + 1, columns[-1] + 1)
        codes = (values[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale_inv": scales}
        values[name] = codes.float() * scales[rows][:, columns]
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors")
    stated = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(packed / "config.json", quantization_config=stated)
    np.testing.assert_equal(values_of(packed), values_of(plain))
    if (inner, block) == (320, (128, 128)):
        assert_matches(packed, load_oracle(plain))


def test_an_adapters_folder_says_what_it_is(tmp_path):
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="owner/base")
    save_file({"lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    for source in (tmp_path, tmp_path / "adapter_model.safetensors"):
        with pytest.raises(jaxinfer.Error, match=r"PEFT adapter.*Load owner/base.*load_adapter"):
            jaxinfer.load(source)


@pytest.mark.parametrize(("last", "held"), [(2.0**-20, "bfloat16"), (1 + 2.0**-10, "float16")])
def test_float16_is_held_as_bfloat16_only_if_no_value_changes(tiny_copy, tmp_path, last, held):
    stored = {n: x.bfloat16().half() for n, x in load_file(tiny_copy / "model.safetensors").items()}
    stored["model.layers.1.self_attn.v_proj.weight"][-1, -1] = last
    save_file(stored, tiny_copy / "model.safetensors", {"format": "pt"})
    convert(Model(str(tiny_copy)), tmp_path / "out")
    for name, tensor in read_checkpoint(tmp_path / "out").read_tensors():
        assert np.array_equal(tensor.decode(), stored.get(f"model.{name}", stored.get(name)))
        assert tensor.format.name == held or len(tensor.shape) == 1
