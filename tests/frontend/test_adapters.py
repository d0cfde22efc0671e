"""LoRA adapters against peft."""

import dataclasses
import json
import queue
import random
import threading
import typing

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.converters.lora_config import UNSUPPORTED, LoraConfig, read_lora_config
from tests.support.adapters import save_adapter
from tests.support.gguf_files import Type, save_gguf
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.tiny import HYBRIDS, edit_json, save_tiny

IDS, EXACT = random_ids(150), {"precision": "exact"}
GREEDY = {"max_tokens": 12, "ignore_eos": True}
VARIED = {"use_rslora": True, "rank_pattern": {"v_proj": 24}, "alpha_pattern": {"1.mlp.up_proj": 1}}


def assert_logits(llm, name, oracle):
    expected = oracle_logits(oracle, IDS)
    np.testing.assert_allclose(llm.logits(IDS, adapter=name), expected, rtol=0, atol=1e-3)
    return expected


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "config", "lora", "kernels"),
    [
        ("llama", {}, VARIED, "auto"),
        ("llama", {}, VARIED, "reference"),
        ("phi3", {}, {}, "auto"),
        ("gpt2", {}, {}, "auto"),
        (*HYBRIDS["qwen3_5"], {}, "auto"),
    ],
    ids=["llama", "llama, reference", "phi3", "gpt2", "qwen3_5"],
)
def test_logits(tmp_path, family, config, lora, kernels):
    base = save_tiny(tmp_path / "base", family, **config)
    oracle = save_adapter(base, tmp_path / "a", **lora)
    engine = EXACT | {"kernels": kernels}
    with jaxinfer.load(base, engine=engine, adapters={"a": tmp_path / "a"}) as llm:
        adapted, plain = (
            assert_logits(llm, "a", oracle),
            assert_logits(llm, None, load_oracle(base)),
        )
    assert np.abs(adapted - plain).max() > 1


def test_on_packed_weights(tiny, tmp_path):
    packed = save_gguf(tiny, tmp_path / "q4.gguf", Type.Q4_0)
    save_adapter(tiny, tmp_path / "a")
    oracle = peft.PeftModel.from_pretrained(load_oracle(packed), tmp_path / "a")
    with jaxinfer.load(packed, engine=EXACT, adapters={"a": tmp_path / "a"}) as llm:
        assert_logits(llm, "a", oracle)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """For each name, a folder and the tokens that peft answers with."""
    folder, made = tmp_path_factory.mktemp("adapters"), {}
    for seed, (name, targets) in enumerate({"a": "all-linear", "b": ["q_proj", "v_proj"]}.items()):
        oracle = save_adapter(tiny, folder / name, seed, target_modules=targets, r=3 + seed)
        made[name] = folder / name, oracle_greedy(oracle.base_model, IDS, 12, eos_token_id=None)
    return made | {None: (None, oracle_greedy(load_oracle(tiny), IDS, 12, eos_token_id=None))}


@pytest.fixture
def llm(tiny):
    with jaxinfer.load(tiny, engine=EXACT | {"max_adapters": 2}) as loaded:
        yield loaded


def test_one_batch_mixes_them_and_the_cache_never_does(llm, adapters):
    for name in "ab":
        llm.load_adapter(name, adapters[name][0])
    engine, gate, outs = llm._processor.engine, threading.Event(), queue.SimpleQueue()
    engine._loops[0]._post(gate.wait)
    for name in adapters:
        request_state = llm._processor.prepare(IDS, GREEDY | {"adapter": name})
        request_state.start(engine, lambda update, name=name: outs.put((name, update)))
    gate.set()
    done = {}
    while len(done) < 3:
        name, update = outs.get(timeout=300)
        if isinstance(update, jaxinfer.Completion):
            done[name] = (update.token_ids, update.usage.cached_tokens)
    assert done == {name: (tokens, 0) for name, (_, tokens) in adapters.items()}
    assert engine.counters.rows == 3 * engine.counters.steps
    assert llm.generate(IDS, adapter="b", **GREEDY).usage.cached_tokens == 149


def test_a_name_can_be_loaded_anew_with_no_compiling(llm, adapters, compiler_work):
    llm.load_adapter("mine", adapters["a"][0])
    assert llm.generate(IDS, adapter="mine", **GREEDY).token_ids == adapters["a"][1]
    compiler_work.clear()
    llm.unload_adapter("mine")
    with pytest.raises(jaxinfer.Error, match="'mine' is not loaded"):
        llm.generate(IDS, adapter="mine")
    llm.load_adapter("mine", adapters["b"][0])
    out = llm.generate(IDS, adapter="mine", **GREEDY)
    assert (out.token_ids, out.usage.cached_tokens) == (adapters["b"][1], 0)
    assert llm.adapters == ["mine"]
    assert not compiler_work


def test_mistakes_with_names(llm, adapters):
    for name in "ab":
        llm.load_adapter(name, adapters[name][0])
    for name, message in [("a", "loaded already"), ("c", "engine.max_adapters is 2")]:
        with pytest.raises(jaxinfer.Error, match=message):
            llm.load_adapter(name, adapters["a"][0])

    engine, gate = llm._processor.engine, threading.Event()
    engine._loops[0]._post(gate.wait)
    late = llm._processor.prepare(IDS, {"adapter": "b"})
    llm._processor.prepare(IDS, {"adapter": "a"}).start(engine, lambda _: None)
    with pytest.raises(jaxinfer.Error, match="in use"):
        llm.unload_adapter("a")
    gate.set()
    llm.unload_adapter("b")
    with pytest.raises(jaxinfer.Error, match="has been unloaded"):
        late.start(engine, lambda _: None)


def poison(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    save_file({n: w * np.nan for n, w in weights.items()}, folder / "adapter_model.safetensors")


def pickled(folder):
    (folder / "adapter_model.safetensors").unlink()
    torch.save({}, folder / "adapter_model.bin")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("lora", "damage", "message"),
    [
        ({"use_dora": True}, None, "use_dora is not supported"),
        ({"r": 17}, None, "rank 17, but engine.max_adapter_rank is 16"),
        ({"modules_to_save": ["norm"]}, None, "only LoRA on linear maps"),
        ({"target_modules": ["embed_tokens"]}, None, "only LoRA on linear maps"),
        ({}, poison, "not finite"),
        ({}, pickled, "is a pickle"),
        ({}, lambda f: (f / "adapter_config.json").unlink(), "lacks adapter_config.json"),
        ({}, lambda f: edit_json(f / "adapter_config.json", init_lora_weights="pissa"), "base"),
        ({}, lambda f: edit_json(f / "adapter_config.json", init_lora_weights="astra"), "astra"),
        ({}, lambda f: edit_json(f / "adapter_config.json", target_modules="("), "no regular"),
        ({"kasa_config": {}}, None, "kasa_config is not supported"),
        ({"trainable_token_indices": [1]}, None, "trainable_tokens_delta, and only LoRA"),
        ({}, lambda f: save_adapter(save_tiny(f / "m", "llama", hidden_size=32), f), "another"),
    ],
)
def test_what_cannot_be_applied_is_refused(tiny, llm, tmp_path, lora, damage, message):
    save_adapter(tiny, tmp_path, **lora)
    if damage:
        damage(tmp_path)
    with pytest.raises(jaxinfer.Error, match=message):
        llm.load_adapter("a", tmp_path)
    assert llm.adapters == []


HARMLESS = {
    "they describe": "task_type auto_mapping peft_version base_model_name_or_path revision",
    "the tensors show it": "r rank_pattern fan_in_fan_out",
    "their tensors are refused": "bias modules_to_save trainable_token_indices ensure_weight_tying",
    "they go with a key that is read": """
        loftq_config eva_config corda_config astra_config lora_ga_config qalora_group_size
    """,
    "they steer training": """
        lora_dropout inference_mode megatron_config megatron_core runtime_config velora_config
        monteclora_config
    """,
}


def test_every_key_of_pefts_config_is_accounted_for():
    read = [*LoraConfig.__struct_fields__, "peft_type", "init_lora_weights"]
    listed = [*read, *UNSUPPORTED, *" ".join(HARMLESS.values()).split()]
    assert sorted(listed) == sorted(field.name for field in dataclasses.fields(peft.LoraConfig))


@pytest.mark.filterwarnings("ignore:lora with eva")
def test_an_initialization_is_taken_if_it_leaves_the_base_alone(tmp_path):
    named = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1]
    needing_data = {"corda", "astra", "loftq", "lora_ga"}  # each documented to change the base
    for start in {True, False, *typing.get_args(named)} | needing_data:
        start = start.replace("[number of iters]", "2") if isinstance(start, str) else start
        if is_kept := start not in needing_data:
            model = torch.nn.Sequential(base := torch.nn.Linear(8, 8))
            before, extra = base.weight.clone(), {"eva_config": {}} if start == "eva" else {}
            config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=start, **extra)
            peft.get_peft_model(model, config)
            is_kept = torch.equal(base.weight, before)
        (path := tmp_path / "config.json").write_text(json.dumps({"init_lora_weights": start}))
        if is_kept:
            assert read_lora_config(path) == LoraConfig()
        else:
            with pytest.raises(jaxinfer.Error, match=f"init_lora_weights '{start}'"):
                read_lora_config(path)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_random_configs_give_pefts_logits(tiny, llm, tmp_path):
    """The keys that choose modules are changed after saving, so some tensors are left over."""
    trained = {
        "r": [2, 4],
        "lora_alpha": [1, 8, 0.5],
        "use_rslora": [False, True],
        "lora_dropout": [0, 0.5],
        "rank_pattern": [{}, {"v_proj": 6}, {r"^model.layers.1.*": 3}],
        "alpha_pattern": [{}, {"proj": 9, "o_proj": 2}, {r"mlp\..*": 3, "up_proj": 20}],
        "bias": ["none", "lora_only"],
    }
    variants = [{}, {"velora_config": {"num_groups": 2}}, {"monteclora_config": {}}]
    starts = [True, False, "gaussian", "mica", "nora"]
    edits = [
        {},
        {"target_modules": r".*\.(q|down)_proj"},
        {"target_modules": ["self_attn.k_proj", "up_proj"], "layers_to_transform": 0},
        {"target_modules": ["model.layers.0.mlp.up_proj", "v_proj"], "layers_to_transform": [1]},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        {"layers_to_transform": []},
    ]
    exclusions = [None, ["gate_proj", "1.self_attn.q_proj"], r".*0\.mlp\..*"]
    for seed in range(18):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        config = {key: rng.choice(values) for key, values in trained.items()}
        save_adapter(tiny, folder, seed, **config, **variants[seed // 6])
        edit = edits[seed % 6] | {"exclude_modules": rng.choice(exclusions), "a_later_key": 1}
        edit["init_lora_weights"] = rng.choice(starts if seed < 6 else starts[:3])
        edit_json(folder / "adapter_config.json", **edit)
        llm.load_adapter("a", folder)
        assert_logits(llm, "a", peft.PeftModel.from_pretrained(load_oracle(tiny), folder))
        llm.unload_adapter("a")


def test_from_the_command_line(tiny, adapters, command):
    flags = ["--max-tokens=12", "--print-token-ids", "--set=generation.ignore_eos=true"]
    flags += ["--set=engine.precision=exact", f"--prompt-ids={','.join(map(str, IDS))}"]
    status, _, err = command("run", tiny, "--adapter", adapters["a"][0], *flags)
    assert (status, err.split()[-12:]) == (0, list(map(str, adapters["a"][1])))
