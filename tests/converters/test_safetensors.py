import jax.numpy as jnp
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

import jaxinfer
from jaxinfer.checkpoint import read_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters import convert
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.locating import stamp
from tests.support.tiny import BOS, EOS, TEMPLATE, byte_tokenizer, edit_json, save_tiny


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
        ({"model_type": "bert"}, "architecture 'bert' is not supported; jaxinfer runs llama"),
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


def test_notes_beside_a_model_cost_no_conversion(tiny_copy):
    before = stamp(str(tiny_copy))
    (tiny_copy / "serve.toml").write_text("")
    assert stamp(str(tiny_copy)) == before
    edit_json(tiny_copy / "config.json", rms_norm_eps=1.0)
    assert stamp(str(tiny_copy)) != before


def test_a_closing_token_ends_bare_text(tiny_copy, llm):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    expected = llm.generate(tokenizer.encode("hi").ids, max_tokens=4, cache_salt="cold")
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as closed:
        out = closed.generate("hi", chat=False, max_tokens=4)
    assert (out.token_ids, out.usage) == (expected.token_ids, expected.usage)


def test_a_graph_is_stamped_with_the_config_above_it(tiny_copy):
    (graph := tiny_copy / "onnx" / "model.onnx").parent.mkdir()
    graph.write_bytes(b"")
    before = stamp(str(graph))
    edit_json(tiny_copy / "config.json", rms_norm_eps=1.0)
    assert stamp(str(graph)) != before
